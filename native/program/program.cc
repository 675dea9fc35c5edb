#include "program/program.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "program/schedule.h"

namespace jaxrnn {
namespace {

// Hands out the words in order, and remembers the first that is missing or out of range.
class Reader {
 public:
  Reader(const int64_t* words, size_t count) : words_(words), count_(count) {}

  int integer(const char* what, int64_t least, int64_t most) {
    const int64_t word = next(what);
    if (word >= least && word <= most) return static_cast<int>(word);
    fail(std::string(what) + " is " + std::to_string(word) + ", but must be from " +
         std::to_string(least) + " to " + std::to_string(most));
    return static_cast<int>(least);
  }
  int index(const char* what, size_t count) {
    return integer(what, 0, static_cast<int64_t>(count) - 1);
  }
  std::vector<int> indices(const char* what, int wanted, size_t count) {
    std::vector<int> found(wanted);
    for (int& i : found) i = index(what, count);
    return found;
  }
  double number(const char* what) {
    const int64_t word = next(what);
    double value;
    std::memcpy(&value, &word, sizeof value);
    return value;
  }

  void fail(const std::string& why) {
    if (!failure) failure = "the cell's program is malformed: " + why;
  }
  bool exhausted() const { return at_ == count_; }

  Failure failure;

 private:
  int64_t next(const char* what) {
    if (!exhausted()) return words_[at_++];
    fail(std::string("it ends before ") + what);
    return 0;
  }

  const int64_t* words_;
  size_t count_, at_ = 0;
};

std::vector<Sequence> read_sequences(Reader& in, bool outputs) {
  std::vector<Sequence> sequences(in.integer("the count of sequences", !outputs, kMostSequences));
  for (Sequence& s : sequences) {
    s.storage = static_cast<Storage>(in.integer("a sequence's storage", 0, outputs ? 1 : 2));
    s.blocks = in.integer("a sequence's blocks", 0, kMostProductGates);
  }
  return sequences;
}

void read_products(Reader& in, Program& p) {
  p.products.resize(p.cell.products = in.integer("the count of products", 0, kMostProducts));
  for (ProductShape& shape : p.products) {
    shape.first_gate = p.cell.gates;
    const int most = std::min(kMostProductGates, kMostGates - p.cell.gates);
    p.cell.gates += shape.gates = in.integer("a product's gates", 1, most);
    shape.depth = in.integer("a product's depth", 0, INT32_MAX);
    shape.width = in.integer("a product's width", 0, INT32_MAX);
  }
}

Operation read_operation(Reader& in, const Program& p) {
  Operation op{static_cast<Code>(in.index("an operation's code", std::size(kCodes))), 0, 0, 0, 0};
  if (op.code == Code::kConstant) op.number = in.number("a constant");
  if (op.code == Code::kVector) op.a = in.index("a vector's index", p.cell.vectors);
  if (op.code == Code::kState) op.a = in.index("a state's index", p.cell.states);
  if (op.code == Code::kProduct)
    op.a = in.integer("a product's index", p.backward,
                      (p.backward ? p.cell.products : p.cell.gates) - 1);
  if (op.code == Code::kInput) {
    op.a = in.index("an input's index", p.inputs.size());
    op.b = in.index("an input's block", p.inputs[op.a].slots());
  }
  int* const operands[] = {&op.a, &op.b, &op.c};
  for (int i = 0; i < info(op.code).operands; ++i)
    *operands[i] = in.index("an operand's slot", p.operations.size());
  return op;
}

// In units of a vector: the registers that a cell thread needs, less those that it would need for
// the states, inputs and prepared values of an LSTM with resets.
int burden_of(const CellSizes& c, bool backward) {
  const int beyond = 2 * c.states + c.slots + c.prepared + c.carried - (backward ? 19 : 14);
  return std::max(c.vectors, c.totals) + std::max(beyond, 0);
}

Failure read_program(Reader in, Program& p) {
  in.integer("its format", kProgramFormat, kProgramFormat);
  p.backward = in.integer("its pass", 0, 1);
  read_products(in, p);
  p.cell.states = in.integer("the count of states", 1, kMostStates);
  p.cell.vectors = in.integer("the count of vectors", 0, kMostVectors);
  p.cell.totals = in.integer("the count of totals", 0, p.backward ? kMostVectors + kMostStates : 0);
  p.inputs = read_sequences(in, false);
  p.outputs = read_sequences(in, true);
  for (size_t i = 0; i < p.products.size(); ++i) {
    if (i >= p.inputs.size() || p.inputs[i].storage != Storage::kReal ||
        p.inputs[i].blocks != p.products[i].gates)
      in.fail("its first inputs are not the gates");
  }
  const size_t values = in.integer("the count of operations", 1, kMostOperations);
  while (p.operations.size() < values) p.operations.push_back(read_operation(in, p));

  p.states = in.indices("a state's slot", p.cell.states, values);
  for (const Sequence& s : p.outputs)
    p.stores.push_back(in.indices("an output's slot", s.slots(), values));
  if (p.backward) {
    p.gradient = in.indices("a gradient's slot", p.cell.gates, values);
    p.totals = in.indices("a total's slot", p.cell.totals, values);
  } else {
    p.operands = in.indices("an operand's slot", p.cell.phases() - 1, values);
    p.bounding = in.index("the set of bounding states", size_t{1} << p.cell.states);
    p.cell.bounded = p.bounding & 1 && p.cell.products == 1;
    p.bound = in.number("the bound");
    if (!(p.bound >= 0 && p.bound <= 1e30)) in.fail("its bound is not a magnitude");
    p.restart = in.index("the restart's slot", values);
  }
  if (!in.exhausted()) in.fail("words follow its end");
  if (in.failure) return in.failure;
  const Schedule schedule(p);
  if (!schedule.causal) in.fail("a product waits for its own result");
  p.cell.reductions = static_cast<int>(schedule.segments.size()) - p.cell.phases();
  p.cell.carried = schedule.carry(schedule.in_registers()).count;
  p.cell.slots = p.cell.stores = 0;
  for (const Operation& op : p.operations) p.cell.slots += op.code == Code::kInput;
  for (const Sequence& s : p.outputs) p.cell.stores += s.slots();
  p.cell.prepared = static_cast<int>(prepared_values(p).size());
  p.cell.burden = burden_of(p.cell, p.backward);
  return in.failure;
}

}  // namespace

bool Program::fits(int64_t hidden) const {
  return std::all_of(products.begin(), products.end(), [&](const ProductShape& shape) {
    return shape.depth <= hidden && shape.width <= hidden;
  });
}

bool Program::reads(size_t input) const {
  return std::any_of(operations.begin(), operations.end(), [&](const Operation& op) {
    return op.code == Code::kInput && op.a == static_cast<int>(input);
  });
}

Failure intern_program(const int64_t* words, size_t count, const Program*& program) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::string, Program, std::less<>>;  // outlives every thread
  const std::string_view bytes(reinterpret_cast<const char*>(words), count * sizeof(int64_t));
  const std::lock_guard lock(mutex);
  auto found = known.find(bytes);
  if (found == known.end()) {
    Program read{};
    if (Failure failure = read_program({words, count}, read)) return failure;
    found = known.emplace(bytes, std::move(read)).first;
    found->second.cell.shapes = found->second.products.data();
  }
  program = &found->second;
  return {};
}

}  // namespace jaxrnn
