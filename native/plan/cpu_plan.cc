#include "plan/cpu_plan.h"

#include <algorithm>
#include <numeric>

#include "program/program.h"

namespace jaxrnn {
namespace {

int64_t count_weights(const Problem& p) {
  int64_t count = p.features * p.cell.gates * p.hidden;
  for (const ProductShape& shape : p.program->products)
    count += shape.rows(p.hidden) * shape.columns(p.hidden);
  return count;
}

}  // namespace

CpuWeights cpu_weights(const Problem& p) {
  if (p.batch == kUnknown || p.steps == kUnknown || p.features) return CpuWeights::kPacked;
  // With so few rows the product waits for the weights, however they are laid out. Packing them
  // saves a little on each step, and costs as much as several.
  const bool few_rows = p.batch <= 2 && p.steps <= 32;
  if (few_rows && !p.backward) return CpuWeights::kInPlace;
  return p.steps == 1 ? CpuWeights::kStreamed : CpuWeights::kPacked;
}

CpuLayout::CpuLayout(const Problem& p) {
  const int64_t size = size_of_acc(p.dtype);
  const auto in_panels = [&](int64_t values) { return round_up(values * size, kWidestPanel); };
  narrow = round_up(p.hidden * size, kCacheLine), paneled = in_panels(p.hidden);
  operand = (p.cell.states - 1) * narrow;
  int64_t end = received(p.backward ? p.cell.phases() : 1);
  for (int k = 0; k < p.cell.products; ++k) {
    const ProductShape& shape = p.program->products[k];
    const int gates = shape.units(p.hidden) < p.hidden ? 1 : shape.gates;
    const int64_t rows = shape.rows(p.hidden), columns = gates * shape.units(p.hidden);
    for (int gate = 0; gate < shape.gates; gate += gates) {
      blocks.push_back({k, shape.first_gate + gate, gates, packed, end});
      end += in_panels(gates * p.hidden);
      if (cpu_weights(p) == CpuWeights::kPacked)
        packed += p.backward ? columns * in_panels(rows) : rows * in_panels(columns);
    }
  }
  if (p.features) {
    blocks.push_back({kInput, 0, p.cell.gates, packed, end});
    packed += p.features * in_panels(p.cell.gates * p.hidden);
    end += in_panels(p.cell.gates * p.hidden);
  }
  x = end, end += round_up(p.features * size, kCacheLine);
  rounded = totals = end;
  kept = end + (p.backward ? p.cell.totals : size_of(p.dtype) < size ? 1 : 0) * narrow;
}

int64_t cpu_tasks_per_group(const Problem& p, int64_t threads) {
  // Every task streams all of its group's weights at each step, so tasks are as few as will keep
  // the threads evenly busy.
  const int64_t even = threads / std::gcd(threads, p.groups);
  const int64_t fewest = ceil_div(p.batch, kTaskRows);
  const bool plenty = p.groups * fewest >= 4 * threads;
  return plenty ? fewest : std::min(round_up(fewest, even), p.batch);
}

bool cpu_has_helpers(const Problem& p, int64_t threads) {
  // A smaller product takes little longer than a message to a distant core and back.
  constexpr int64_t kFewestBytes = 128 << 10;
  return 2 * p.groups * p.batch <= threads && !p.features &&
         cpu_weights(p) == CpuWeights::kPacked && CpuLayout(p).packed >= kFewestBytes;
}

double cpu_nanoseconds(const Problem& p) {
  constexpr double kPerWeight = 0.025, kPerGate = 0.5;
  const int gates = std::max(p.cell.gates, 1) * p.cell.segments();
  return (kPerWeight * count_weights(p) + kPerGate * gates * p.hidden) * p.groups * p.batch *
         p.steps;
}

Workspace cpu_workspace(const Problem& p) {
  const int64_t packed = CpuLayout(p).packed;
  return {packed ? kCacheLine : 0, packed, 0};  // the fixed part is room to align the rest
}

Choice cpu_choice(const Problem& p) {
  constexpr const char* kDetails[] = {"packed weights", "streamed weights", "weights in place"};
  const CpuWeights weights = cpu_weights(p);
  const auto choice = [&](const std::string& against) {
    return Choice{"cpu",
                  kDetails[static_cast<int>(weights)],
                  against.empty(),
                  against,
                  {{"packed", weights == CpuWeights::kPacked},
                   {"streamed", weights == CpuWeights::kStreamed},
                   {"features", p.features},
                   {"task_rows", kTaskRows},
                   {"row_bytes", CpuLayout(p).kept}}};
  };
  const int64_t rows = p.groups == kUnknown || p.batch == kUnknown ? INT64_MAX : p.groups * p.batch;
  // XLA would first convert 16-bit weights.
  if (p.steps == 1 && rows <= (p.backward ? 1 : 8) && size_of(p.dtype) >= 4) {
    return choice("one step of a few rows has no loop to save");
  }
  constexpr int64_t kFewUnits = 64;
  if (!p.cell.products && rows < kFewUnits && rows * p.hidden < kFewUnits) {
    return choice("with no product and so few units, XLA's compiled loop is faster");
  }
  constexpr int64_t kBeyondCaches = 32 << 20;
  const int64_t bytes = count_weights(p) * size_of_acc(p.dtype);
  if (rows == 1 && bytes >= kBeyondCaches) {
    return choice("one row runs on at most two threads, and XLA reads large weights on all");
  }
  return choice("");
}

}  // namespace jaxrnn
