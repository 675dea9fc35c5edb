#include "cpu/graph.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

namespace jaxrnn::cpu {
namespace {

using Wanted = std::vector<std::pair<int, Place>>;  // values of the program, and where they go

bool is_leaf(Code code) { return info(code).operands == 0; }
bool is_activation(Code code) { return code >= Code::kSigmoid && code <= Code::kTanhSlope; }
bool is_slope(Code code) { return code == Code::kComplement || code == Code::kTanhSlope; }

// The activation's slope, or the slope itself.
Code slope_of(Code code) {
  return code == Code::kSigmoid || code == Code::kComplement ? Code::kComplement : Code::kTanhSlope;
}

class Builder {
 public:
  // `given` values are not computed, but read from where `find` says.
  Builder(const Program& program, Dtype dtype, std::vector<bool> given,
          std::function<Place(int)> find)
      : program_(program),
        ops_(program.operations),
        dtype_(dtype),
        find_(std::move(find)),
        given_(std::move(given)),
        uses_(ops_.size()),
        fused_(ops_.size()),
        nodes_(ops_.size(), -1) {}

  Graph build(const Wanted& wanted) {
    for (const auto& [value, place] : wanted) ++uses_[value];
    count_uses();
    // What is stored as it was found goes first, so that its place is soon free for a new value.
    for (const auto& [value, place] : wanted) {
      if (!computed(value)) store(value, place);
    }
    std::vector<Node> chains(ops_.size());
    for (int v = static_cast<int>(ops_.size()) - 1; v >= 0; --v) {
      if (uses_[v] && computed(v) && !fused_[v]) chains[v] = fuse(ops_[v]);
    }
    for (size_t v = 0; v < ops_.size(); ++v) {
      if (!chains[v].operands.empty()) nodes_[v] = compute(ops_[v], chains[v]);
    }
    for (const auto& [value, place] : wanted) {
      if (computed(value)) store(value, place);
    }
    return graph_;
  }

 private:
  bool computed(int value) const { return !given_[value] && !is_leaf(ops_[value].code); }

  // An activation and its slope come from one instruction, so they use their argument once.
  void count_uses() {
    for (int v = static_cast<int>(ops_.size()) - 1; v >= 0; --v) {
      const Operation& op = ops_[v];
      if (!uses_[v] || !computed(v)) continue;
      if (is_activation(op.code)) {
        const auto [found, first] = activations_.try_emplace({slope_of(op.code), op.a});
        found->second.sloped |= is_slope(op.code);
        if (!first) continue;
      }
      for (int i = 0; i < info(op.code).operands; ++i) ++uses_[op.operand(i)];
    }
  }

  // Whether the value's only user can compute it on the way.
  bool fuses(int value, Code code) const {
    return computed(value) && uses_[value] == 1 && ops_[value].code == code;
  }

  // At most `most` values which, added or multiplied from left to right, round as `terms` do.
  std::vector<int> chain(Code code, std::vector<int> terms, size_t most) {
    while (terms.size() < most) {
      if (terms.size() > 1 && !fuses(terms[0], code)) std::swap(terms[0], terms[1]);
      if (!fuses(terms[0], code)) break;
      const Operation& inner = ops_[terms[0]];
      fused_[terms[0]] = true;
      terms[0] = inner.b;
      terms.insert(terms.begin(), inner.a);
    }
    return terms;
  }

  // The instruction for an operation. Its operands are still values of the program.
  Node fuse(const Operation& op) {
    const Op plain = static_cast<Op>(op.code);
    if (is_activation(op.code)) return {plain, chain(Code::kAdd, {op.a}, 3)};
    if (op.code == Code::kMultiply) return {plain, chain(op.code, {op.a, op.b}, 4)};
    if (op.code == Code::kAdd) {
      for (const auto& [product, rest] : {std::pair{op.a, op.b}, std::pair{op.b, op.a}}) {
        if (!fuses(product, Code::kMultiply)) continue;
        fused_[product] = true;
        std::vector<int> terms = chain(Code::kMultiply, {ops_[product].a, ops_[product].b}, 3);
        terms.push_back(rest);
        return {Op::kMultiplyAdd, terms};
      }
      return {plain, chain(op.code, {op.a, op.b}, 3)};
    }
    std::vector<int> operands{op.a, op.b, op.c};
    operands.resize(info(op.code).operands);
    return {plain, operands};
  }

  int compute(const Operation& op, Node node) {
    for (int& operand : node.operands) operand = node_of(operand);
    if (!is_activation(op.code)) return add(node);
    Activation& shared = activations_[{slope_of(op.code), op.a}];
    if (shared.node < 0) {
      if (shared.sloped) node.op = static_cast<Op>(slope_of(op.code));
      shared.node = add(node);
      if (shared.sloped) add({Op::kCopy});
    }
    return shared.node + is_slope(op.code);
  }

  int node_of(int value) {
    if (nodes_[value] >= 0) return nodes_[value];
    const Operation& op = ops_[value];
    const Place::Kind product = program_.backward ? Place::kReceived : Place::kProduct;
    const Place place = op.code == Code::kConstant  ? Place{Place::kConstant, 0, 0, op.number}
                        : op.code == Code::kInput   ? Place{Place::kInput, op.a, op.b}
                        : op.code == Code::kVector  ? Place{Place::kVector, op.a}
                        : op.code == Code::kState   ? Place{Place::kState, op.a}
                        : op.code == Code::kProduct ? Place{product, op.a}
                                                    : find_(value);
    int node = read(place);
    const Storage storage = op.code == Code::kInput ? program_.inputs[op.a].storage : Storage::kAcc;
    if (storage == Storage::kByte) node = add({Op::kFromByte, {node}});
    if (is_narrow(storage)) node = add({Op::kWiden, {node}});
    return nodes_[value] = node;
  }

  void store(int value, const Place& place) {
    int node = node_of(value);
    const int to = index_of(place), from = graph_.nodes[node].place;
    if (from == to) return;
    if (place.kind == Place::kTotal) node = add({Op::kAdd, {read(place), node}});
    if (may_change(place) && from >= 0 && may_change(graph_.places[from]))
      node = add({Op::kCopy, {node}});
    const bool narrow =
        place.kind == Place::kOutput && is_narrow(program_.outputs[place.a].storage);
    graph_.places[to].written = true;
    graph_.results.push_back({node, to, narrow ? Op::kNarrow : Op::kCopy});
  }

  // States may trade places, and a product's gates may be an input and an output at once.
  bool may_change(const Place& place) const {
    const bool sequence = place.kind == Place::kInput || place.kind == Place::kOutput;
    return place.kind == Place::kState || (sequence && place.a < program_.cell.products);
  }
  bool is_narrow(Storage storage) const {
    return storage == Storage::kReal && size_of(dtype_) == 2;
  }

  int read(const Place& place) {
    const int index = index_of(place);
    graph_.places[index].read = true;
    return add({Op::kCopy, {}, index});
  }

  int index_of(const Place& place) {
    std::vector<Place>& places = graph_.places;
    for (size_t i = 0; place.kind != Place::kConstant && i < places.size(); ++i) {
      if (places[i].kind == place.kind && places[i].a == place.a && places[i].b == place.b)
        return static_cast<int>(i);
    }
    places.push_back(place);
    return static_cast<int>(places.size()) - 1;
  }

  int add(const Node& node) {
    graph_.nodes.push_back(node);
    return static_cast<int>(graph_.nodes.size()) - 1;
  }

  struct Activation {
    bool sloped = false;
    int node = -1;
  };

  const Program& program_;
  const std::vector<Operation>& ops_;
  Dtype dtype_;
  std::function<Place(int)> find_;
  // For each value of the program.
  std::vector<bool> given_;
  std::vector<int> uses_;
  std::vector<bool> fused_;
  std::vector<int> nodes_;

  std::map<std::pair<Code, int>, Activation> activations_;  // by their slope and their argument
  Graph graph_;
};

void want(Wanted& wanted, const std::vector<int>& values, Place::Kind kind, int first = 0) {
  for (size_t i = 0; i < values.size(); ++i) wanted.push_back({values[i], {kind, first + int(i)}});
}

// What a segment gives to the exchange after it, and the last one, to the step.
Wanted results_of(const Program& p, const Schedule& schedule, int s) {
  Wanted wanted;
  const Segment& segment = schedule.segments[s];
  if (s + 1 == p.cell.segments()) want(wanted, p.states, Place::kState);
  if (p.backward && p.cell.products && !segment.reduced()) {
    want(wanted, schedule.given[s], Place::kProduct,
         p.products[p.product_in(segment.phase)].first_gate);
  } else {
    want(wanted, schedule.given[s], Place::kKept);
  }
  if (s + 1 < p.cell.segments()) return wanted;
  want(wanted, p.totals, Place::kTotal);
  for (size_t i = 0; i < p.stores.size(); ++i) {
    for (size_t b = 0; b < p.stores[i].size(); ++b)
      wanted.push_back({p.stores[i][b], {Place::kOutput, int(i), int(b)}});
  }
  return wanted;
}

}  // namespace

Graphs graphs_of(const Program& p, const Schedule& schedule, Dtype dtype) {
  const std::vector<Stage> stages = stages_of(p);
  std::vector<bool> computed;  // in one of the segments
  for (const Operation& op : p.operations)
    computed.push_back(stages[computed.size()] != Stage::kFixed && !is_leaf(op.code) &&
                       !is_reduction(op.code));
  const Carried carried = schedule.carry(computed);

  std::vector<int> fixed;
  const auto index_in = [](const std::vector<int>& values, int value) {
    return static_cast<int>(std::find(values.begin(), values.end(), value) - values.begin());
  };
  const auto find = [&](int value) -> Place {
    if (computed[value]) return {Place::kKept, kMostReduced + carried.slots[value]};
    if (const int s = schedule.segment_of[value] - 1; is_reduction(p.operations[value].code))
      return {Place::kReduced, kMostReduced * s + index_in(schedule.reduced[s], value)};
    if (!std::count(fixed.begin(), fixed.end(), value)) fixed.push_back(value);
    return {Place::kFixed, index_in(fixed, value)};
  };

  Graphs graphs{{}, {}, p.cell.segments() > 1 ? kMostReduced + carried.count : 0};
  for (int s = 0; s < p.cell.segments(); ++s) {
    Wanted wanted = results_of(p, schedule, s);
    std::vector<bool> given;
    for (int v = 0; v < static_cast<int>(computed.size()); ++v) {
      given.push_back(!computed[v] || schedule.segment_of[v] != s);
      if (!given[v] && carried.slots[v] >= 0) wanted.push_back({v, find(v)});
    }
    graphs.segments.push_back(Builder(p, dtype, given, find).build(wanted));
  }
  Wanted wanted;
  want(wanted, fixed, Place::kFixed);
  graphs.before = Builder(p, dtype, std::vector<bool>(computed.size()), nullptr).build(wanted);
  return graphs;
}

}  // namespace jaxrnn::cpu
