#include "cpu/routine.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "cpu/graph.h"

namespace jaxrnn::cpu {
namespace {

// Gives each value a place. A result is computed straight into its own, unless that holds a value
// that is still needed: it then waits in a slot for the end. An instruction may overwrite its own
// operands, since it reads each vector before it writes it.
class Placer {
 public:
  // That many of the first outputs may be the inputs.
  Placer(const Graph& graph, int in_place)
      : graph_(graph),
        in_place_(in_place),
        end_(static_cast<int>(graph.nodes.size())),
        homes_(end_),
        last_use_(end_),
        routine_{graph.places, {}} {
    for (int n = 0; n < end_; ++n) {
      last_use_[n] = n;
      for (const int operand : graph.nodes[n].operands) last_use_[operand] = n;
    }
  }

  Routine place() {
    for (int n = 0; n < end_;) n += compute(n);
    for (const Result& result : waiting_) store(result);
    return routine_;
  }

 private:
  // Returns how many nodes the instruction gave.
  int compute(int n) {
    const Node& node = graph_.nodes[n];
    const int count = node.op == Op::kComplement || node.op == Op::kTanhSlope ? 2 : 1;
    Instruction instruction{node.op, static_cast<uint16_t>(node.operands.size()), {}, {}};
    for (int i = 0; i < instruction.count; ++i) instruction.in[i] = homes_[node.operands[i]];
    for (const int operand : node.operands) release(operand, n);

    std::vector<Result> ready;
    for (int i = 0; i < count; ++i) {
      int home = node.place;
      for (const Result& result : graph_.results) {
        if (result.node != n + i) continue;
        if (needed_after(n, graph_.places[result.place])) {
          waiting_.push_back(result);
          last_use_[n + i] = end_;
        } else if (home < 0 && result.store == Op::kCopy) {
          home = result.place;
        } else {
          ready.push_back(result);
        }
      }
      instruction.out[i] = homes_[n + i] = home < 0 ? take_slot() : home;
    }
    if (node.op == Op::kMultiply && !ready.empty() && ready.back().store == Op::kCopy) {
      instruction.op = Op::kMultiplyTwice;
      instruction.out[1] = static_cast<uint16_t>(ready.back().place);
      ready.pop_back();
    }
    if (node.place < 0) routine_.instructions.push_back(instruction);
    for (const Result& result : ready) store(result);
    for (int i = n; i < n + count; ++i) release(i, i);
    return count;
  }

  // Whether writing there would destroy a value that is used after node `now`.
  bool needed_after(int now, Place place) const {
    if (place.kind == Place::kOutput && place.a < in_place_) place.kind = Place::kInput;
    for (int n = 0; n < end_; ++n) {
      if (graph_.nodes[n].place < 0 || last_use_[n] <= now) continue;
      const Place& other = graph_.places[graph_.nodes[n].place];
      if (other.kind == place.kind && other.a == place.a && other.b == place.b) return true;
    }
    return false;
  }

  void store(const Result& result) {
    routine_.instructions.push_back(
        {result.store, 1, {static_cast<uint16_t>(result.place)}, {homes_[result.node]}});
  }

  int take_slot() {
    if (free_.empty()) {
      ++routine_.slots;
      routine_.places.push_back({Place::kSlot});
      return static_cast<int>(routine_.places.size()) - 1;
    }
    const int slot = free_.back();
    free_.pop_back();
    return slot;
  }

  void release(int node, int now) {
    const int home = homes_[node];
    if (last_use_[node] != now || routine_.places[home].kind != Place::kSlot) return;
    if (std::find(free_.begin(), free_.end(), home) == free_.end()) free_.push_back(home);
  }

  const Graph& graph_;
  const int in_place_, end_;
  std::vector<uint16_t> homes_;  // for each node
  std::vector<int> last_use_;
  std::vector<int> free_;
  std::vector<Result> waiting_;
  Routine routine_;
};

// Spreads the sequences' prefetches over the routine: all at once, they would stall it.
void add_prefetches(Routine& routine) {
  std::vector<Instruction> fetches, merged;
  for (int i = 0, places = static_cast<int>(routine.places.size()); i < places; ++i) {
    if (routine.places[i].kind != Place::kInput && routine.places[i].kind != Place::kOutput)
      continue;
    fetches.push_back({Op::kPrefetch, 1, {}, {static_cast<uint16_t>(routine.places.size())}});
    routine.places.push_back({Place::kUpcoming, i});
  }
  const auto cost = [](const Instruction& i) {
    return i.op >= Op::kSigmoid && i.op < Op::kCopy ? 8 : 1;
  };
  size_t total = 0, spent = 0, next = 0;
  for (const Instruction& instruction : routine.instructions) total += cost(instruction);
  for (const Instruction& instruction : routine.instructions) {
    spent += cost(instruction);
    while (next * total < spent * fetches.size()) merged.push_back(fetches[next++]);
    merged.push_back(instruction);
  }
  routine.instructions = merged;
}

}  // namespace

const Translation& translation_of(const Program& program, Dtype dtype) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<const Program*, Dtype>, Translation>;
  const std::lock_guard lock(mutex);
  const auto [found, first] = known.try_emplace({&program, dtype});
  if (first) {
    const Schedule schedule(program);
    const Graphs graphs = graphs_of(program, schedule, dtype);
    found->second = {Placer(graphs.before, 0).place(),
                     {},
                     schedule.segments,
                     static_cast<int>(graphs.before.results.size()),
                     graphs.kept};
    for (const Graph& graph : graphs.segments)
      add_prefetches(
          found->second.routines.emplace_back(Placer(graph, program.cell.products).place()));
  }
  return found->second;
}

}  // namespace jaxrnn::cpu
