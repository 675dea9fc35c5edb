#include "plan/cpu_plan.h"

#include <algorithm>
#include <numeric>

namespace jaxrnn {
namespace {

// Packing costs as much as several products with one row, so a few of those do without it.
bool packs_weights(const Problem& p) {
  constexpr int64_t kFewProducts = 4;
  return p.backward || p.batch == kUnknown || p.steps == kUnknown ||
         p.batch * p.steps > kFewProducts;
}

}  // namespace

CpuLayout::CpuLayout(const Problem& p) {
  const int64_t size = size_of_acc(p.dtype), columns = p.cell.gates * p.hidden;
  const int64_t wide = round_up(columns * size, kWidestPanel);
  narrow = round_up(p.hidden * size, kWidestPanel);
  packed = !packs_weights(p) ? 0 : p.backward ? columns * narrow : p.hidden * wide;
  h = 0;
  c = h + narrow;
  product = c + (p.cell.has_c ? narrow : 0);
  rounded = vectors = product + wide;
  const int64_t rest = p.backward ? p.cell.vectors : size_of(p.dtype) < size ? 1 : 0;
  // An odd number of lines, so that the rows of a tile fall in different cache sets.
  record = product + wide + rest * narrow + kCacheLine;
}

int64_t cpu_tasks_per_group(const Problem& p, int64_t threads) {
  // Every task streams all of its group's weights at each step, so tasks are as few as will keep
  // the threads evenly busy.
  const int64_t even = threads / std::gcd(threads, p.groups);
  const int64_t fewest = ceil_div(p.batch, kTaskRows);
  const bool plenty = p.groups * fewest >= 4 * threads;
  return plenty ? fewest : std::min(round_up(fewest, even), p.batch);
}

double cpu_nanoseconds(const Problem& p) {
  constexpr double kPerWeight = 0.025, kPerGate = 0.5;
  return (kPerWeight * p.hidden + kPerGate) * p.cell.gates * p.hidden * p.groups * p.batch *
         p.steps;
}

Workspace cpu_workspace(const Problem& p) {
  const CpuLayout layout(p);
  return {kCacheLine, layout.packed, layout.record};  // the fixed part is room to align the rest
}

Choice cpu_choice(const Problem& p) {
  return {"cpu", packs_weights(p) ? "packed weights" : "weights in place", true, ""};
}

}  // namespace jaxrnn
