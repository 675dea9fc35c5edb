#include "program/print.h"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "program/schedule.h"

namespace jaxrnn {
namespace {

// # stands for the next operand. Any other operation is a function of its name.
const char* infix_form(Code code) {
  switch (code) {
    case Code::kLess:
      return "# < #";
    case Code::kLessEqual:
      return "# <= #";
    case Code::kEqual:
      return "# == #";
    case Code::kNot:
      return "# == 0";
    case Code::kAnd:
      return "(# != 0) & (# != 0)";
    case Code::kOr:
      return "(# != 0) | (# != 0)";
    case Code::kAdd:
      return "# + #";
    case Code::kSubtract:
      return "# - #";
    case Code::kNegate:
      return "-#";
    case Code::kSelect:
      return "# != 0 ? # : #";
    default:
      return nullptr;
  }
}

// Whether no operation can blow up the small absolute error of a cheap sigmoid.
bool is_forgiving(const Program& p) {
  return !p.backward && std::none_of(p.operations.begin(), p.operations.end(), [](const auto& op) {
    return is_library(op.code) || op.code == Code::kDivide || op.code == Code::kSqrt ||
           op.code == Code::kExp || is_reduction(op.code);
  });
}

// The longest chain of operations that leads to each value.
std::vector<int> depths_of(const Program& p) {
  std::vector<int> depths;
  for (const Operation& op : p.operations) {
    int depth = 0;
    for (int i = 0; i < info(op.code).operands; ++i)
      depth = std::max(depth, depths[op.operand(i)] + 1);
    depths.push_back(depth);
  }
  return depths;
}

class Printer {
 public:
  Printer(const Program& p, Dtype dtype)
      : p_(p),
        wide_(dtype == Dtype::kFloat64),
        stages_(stages_of(p)),
        depths_(depths_of(p)),
        prepared_(prepared_values(p)),
        schedule_(p),
        carried_(schedule_.carry(schedule_.in_registers())) {
    out_.imbue(std::locale::classic());
    out_ << std::boolalpha;
  }

  std::string print() {
    const CellSizes& c = p_.cell;
    out_ << "struct Cell {\n  using V = " << (wide_ ? "double" : "float") << ";\n";
    constant("bool", "kBackward", p_.backward);
    constant("bool", "kForgiving", is_forgiving(p_));
    constant("unsigned", "kBounding", p_.bounding);
    constant("int", "kOperations", p_.operations.size());
    constant("int", "kPrepared", std::max<size_t>(prepared_.size(), 1));
    out_ << "  static constexpr ProductShape kProducts[] = {";
    for (const ProductShape& s : p_.products)
      out_ << "{" << s.first_gate << ", " << s.gates << ", " << s.depth << ", " << s.width << "}, ";
    out_ << "{}};\n  static constexpr CellSizes sizes() { return {" << c.gates << ", " << c.states
         << ", " << c.vectors << ", " << c.totals << ", " << c.burden << ", " << c.bounded << ", "
         << c.products << ", " << c.reductions << ", " << c.carried << ", kProducts, " << c.slots
         << ", " << c.prepared << ", " << c.stores << "}; }\n"
         << "  static __device__ __forceinline__ V bound() { return " << literal(p_.bound)
         << "; }\n";
    out_ << "  static constexpr ProductShape product(int i) { return kProducts[i < 0 ? 0 : i]; }\n";
    table("Segment", "segment", schedule_.segments, [](const Segment& s) {
      std::vector fields{s.phase, s.sums, s.maxima};
      if (s.of_few) fields.push_back(s.of_few);
      return fields;
    });
    inputs();
    outputs();
    prepare();
    step();
    out_ << "};\n";
    return out_.str();
  }

 private:
  template <class Value>
  void constant(const char* type, const char* name, Value value) {
    out_ << "  static constexpr " << type << " " << name << " = " << value << ";\n";
  }

  // A function from an index to one of the `entries`.
  template <class Entry, class Fields>
  void table(const char* type, const char* name, const std::vector<Entry>& entries, Fields fields) {
    out_ << "  static constexpr " << type << " " << name << "([[maybe_unused]] int i) {\n";
    for (size_t i = 0; i < entries.size(); ++i) {
      out_ << "    if (i == " << i << ") return {";
      for (const int field : fields(entries[i])) out_ << field << ", ";
      out_ << "};\n";
    }
    out_ << "    return {};\n  }\n";
  }

  void begin_function(const char* parameter, const char* signature) {
    out_ << "  template <" << parameter << ">\n  static __device__ __forceinline__ " << signature
         << " {\n";
  }

  void port(size_t array, const Sequence& s, int first, unsigned passed_on = 0) {
    out_ << "    visit(Port<" << array << ", Storage(" << static_cast<int>(s.storage) << "), "
         << s.blocks << ", " << first << ", " << passed_on << ">{});\n";
  }

  // An input that no operation reads gets no port.
  void inputs() {
    begin_function("class Visit", "void for_inputs(Visit visit)");
    int slots = 0;
    for (size_t i = 0; i < p_.inputs.size(); ++i) {
      unsigned passed_on = 0;
      for (size_t v = 0; v < stages_.size(); ++v) {
        const Operation& op = p_.operations[v];
        if (op.code != Code::kInput || op.a != static_cast<int>(i)) continue;
        if (std::count(prepared_.begin(), prepared_.end(), static_cast<int>(v)))
          passed_on |= 1u << op.b;
      }
      first_slots_.push_back(slots);
      if (!p_.reads(i)) continue;
      port(i, p_.inputs[i], slots, passed_on);
      slots += p_.inputs[i].slots();
    }
    out_ << "  }\n";
    constant("int", "kSlots", std::max(slots, 1));
  }

  void outputs() {
    begin_function("class Visit", "void for_outputs(Visit visit)");
    int stores = 0;
    for (size_t i = 0; i < p_.outputs.size(); stores += p_.outputs[i++].slots())
      port(i, p_.outputs[i], stores);
    out_ << "  }\n";
    constant("int", "kStores", std::max(stores, 1));
  }

  // Each function has the fixed values too, and the compiler drops those that it does not use.
  void prepare() {
    begin_function("class M", "void prepare(const V* inputs, const V* vectors, V* prepared)");
    for (size_t v = 0; v < stages_.size(); ++v) {
      if (stages_[v] != Stage::kLate) define(v, expression(v));
    }
    if (prepared_.empty()) out_ << "    prepared[0] = 0;\n";
    assign("prepared", prepared_);
    out_ << "  }\n";
  }

  void step() {
    begin_function("int kSegment, class M",
                   "void step(const V* prepared, const V* vectors, V* states, Work<Cell>& work)");
    for (size_t i = 0; i < prepared_.size(); ++i) define(prepared_[i], at("prepared", i));
    for (size_t v = 0; v < stages_.size(); ++v) {
      if (stages_[v] == Stage::kFixed || is_state(v)) define(v, expression(v));
    }
    for (int s = 0; s < p_.cell.segments(); ++s) {
      out_ << "    if constexpr (kSegment == " << s << ") {\n";
      segment(s);
      if (s + 1 == p_.cell.segments()) results();
      out_ << "    }\n";
    }
    out_ << "  }\n";
  }

  void segment(int s) {
    for (size_t v = 0; v < stages_.size(); ++v) {
      if (stages_[v] != Stage::kLate || is_state(v) || schedule_.segment_of[v] > s) continue;
      if (schedule_.segment_of[v] == s) {
        define(v, expression(v));
        if (carried_.slots[v] >= 0)
          assign("work.carried", {static_cast<int>(v)}, carried_.slots[v]);
      } else if (schedule_.last_use[v] >= s) {
        define(v, at("work.carried", carried_.slots[v]));
      }
    }
    const Segment& own = schedule_.segments[s];
    if (!p_.backward || own.reduced() || p_.products.empty())
      return assign("work.passed", schedule_.given[s]);
    assign("work.product", schedule_.given[s], p_.products[p_.product_in(own.phase)].first_gate);
  }

  void results() {
    std::vector<int> stores;
    for (const auto& blocks : p_.stores) stores.insert(stores.end(), blocks.begin(), blocks.end());
    assign("states", p_.states);
    assign("work.stores", stores);
    assign("work.totals", p_.totals);
    if (!p_.backward) out_ << "    work.restart = " << name(p_.restart) << " != 0;\n";
  }

  void define(size_t value, const std::string& as) {
    out_ << "    [[maybe_unused]] const V v" << value << " = " << as << ";\n";
  }

  void assign(const char* array, const std::vector<int>& values, int first = 0) {
    for (size_t i = 0; i < values.size(); ++i)
      out_ << "    " << at(array, first + i) << " = " << name(values[i]) << ";\n";
  }

  bool is_state(size_t value) const { return p_.operations[value].code == Code::kState; }
  static std::string at(const char* array, size_t i) {
    return array + ("[" + std::to_string(i) + "]");
  }
  static std::string name(int value) { return "v" + std::to_string(value); }

  // The term of a sum that is a product, and rounds only with the sum; -1 if none. Left to choose,
  // a compiler goes by what else a program stores, and inference gets other bits than training.
  int fused_term(size_t v) const {
    const Operation& op = p_.operations[v];
    if (op.code != Code::kAdd && op.code != Code::kSubtract) return -1;
    const auto depth = [&](int term) {
      const int of = op.operand(term);
      const bool near =
          stages_[of] == stages_[v] &&
          (stages_[v] != Stage::kLate || schedule_.segment_of[of] == schedule_.segment_of[v]);
      return p_.operations[of].code == Code::kMultiply && near ? depths_[of] : 0;
    };
    return depth(1) > depth(0) ? 1 : depth(0) ? 0 : -1;
  }

  std::string expression(size_t v) const {
    const Operation& op = p_.operations[v];
    if (const int term = fused_term(v); term >= 0) {
      const Operation& product = p_.operations[op.operand(term)];
      const auto sign = [&](int of) { return op.code == Code::kSubtract && of == 1 ? "-" : ""; };
      return "M::multiply_add(" + (sign(term) + name(product.a)) + ", " + name(product.b) + ", " +
             sign(1 - term) + name(op.operand(1 - term)) + ")";
    }
    if (op.code == Code::kConstant) return literal(op.number);
    if (op.code == Code::kInput) return at("inputs", first_slots_[op.a] + op.b);
    if (op.code == Code::kVector) return at("vectors", op.a);
    if (op.code == Code::kState) return at("states", op.a);
    if (op.code == Code::kProduct) return p_.backward ? "work.passed[0]" : at("work.product", op.a);
    if (is_reduction(op.code)) {
      const std::vector<int>& all = schedule_.reduced[schedule_.segment_of[v] - 1];
      return at("work.passed",
                std::find(all.begin(), all.end(), static_cast<int>(v)) - all.begin());
    }
    const std::string function = info(op.code).name,
                      call = info(op.code).operands > 1 ? "(#, #)" : "(#)";
    const std::string form = infix_form(op.code)   ? infix_form(op.code)
                             : is_library(op.code) ? "::" + function + (wide_ ? "" : "f") + call
                                                   : "M::" + function + call;
    std::string text;
    int operand = 0;
    for (const char c : form) text += c == '#' ? name(op.operand(operand++)) : std::string(1, c);
    return text;
  }

  // By its bits, which serves for infinity, NaN and -0 too.
  std::string literal(double number) const {
    const auto single = static_cast<float>(number);
    uint64_t bits64;
    uint32_t bits32;
    std::memcpy(&bits64, &number, sizeof bits64);
    std::memcpy(&bits32, &single, sizeof bits32);
    return "bits_as<V>(" + (wide_ ? std::to_string(bits64) + "ull" : std::to_string(bits32) + "u") +
           ")";
  }

  const Program& p_;
  const bool wide_;
  const std::vector<Stage> stages_;
  const std::vector<int> depths_, prepared_;
  const Schedule schedule_;
  const Carried carried_;
  std::vector<int> first_slots_;  // of each input
  std::ostringstream out_;
};

}  // namespace

std::string print_cell(const Program& program, Dtype dtype) {
  return Printer(program, dtype).print();
}

}  // namespace jaxrnn
