#include "plan/matrix_plan.h"

#include <algorithm>
#include <optional>

#include "plan/portable_plan.h"
#include "plan/row_spread.h"
#include "program/program.h"

namespace jaxrnn {
namespace {

// The product's code is unrolled, so this bounds its length.
constexpr int kMostPackedBytes = 448 << 10;  // of a block
constexpr int kMostUnitsPerThread = 2;

bool multiplies(MatrixCores cores, Dtype dtype) {
  if (cores == MatrixCores::kNone) return false;
  return dtype == Dtype::kFloat16 || (dtype == Dtype::kBfloat16 && has_bfloat16(cores));
}

// The fragments that fit what the cell leaves of the device's registers for weights. The counts
// come from compiling the named cells for every architecture.
int held_fragments(const Problem& p, const Device& device, const MatrixLayout& layout,
                   bool streams) {
  constexpr int kSetAside = 96;  // for a thread's units, by `Device::weight_registers`
  constexpr int kInFlight = 48;  // for streamed fragments on their way
  const int per_unit =
      40 + 2 * p.cell.burden + 4 * std::max(p.cell.gates - 4, 0) + 16 * (p.cell.phases() > 1);
  const int taken =
      std::max(layout.units_per_thread() * per_unit - kSetAside, 0) + streams * kInFlight;
  return std::clamp((device.weight_registers - taken) / fragment_registers(layout.cores), 0,
                    layout.fragments());
}

// One step of one tile, on the rated card.
double step_microseconds(const Problem& p, const MatrixLayout& l, const StepCosts& c) {
  // A block's kilobytes of weights, and its reads of the operand, in hundreds.
  const double waves = l.waves() / 100.0, reads = waves * ceil_div(l.wide(), 4) * l.deep();
  const double product = c.matrix_base + c.matrix_product * waves * l.fragments() +
                         c.matrix_operand * reads +
                         waves * (c.matrix_shared * l.cached + c.matrix_streamed * l.streamed()) +
                         c.matrix_sums * l.sums_bytes() / 1e4;
  const double numbers = l.rows * l.span() / 1e3;  // that a block receives, in thousands
  const double exchange = l.backward ? c.matrix_trip_back + c.matrix_numbers_back * numbers
                                     : c.matrix_trip + c.matrix_numbers * numbers;
  const double cells = c.matrix_cells * p.program->operations.size() / 100 * l.units_per_thread();
  const double reduction = c.matrix_reduction * (1 + p.hidden * l.units_per_thread() / 100.0) +
                           (l.team() > 1) * c.grid_reduction;
  return p.cell.phases() * (product + (l.team() > 1) * exchange) + cells +
         p.cell.reductions * reduction;
}

// Completes a layout whose units and slices are chosen, with at most `most_rows` rows to a tile.
std::optional<PortablePlan> fit(const Problem& p, const Device& device, MatrixLayout layout,
                                int most_rows, const StepCosts& costs) {
  const int at_once = device.multiprocessors / layout.team();
  if (at_once < 1 || most_rows < 1 || (layout.team() > 1 && !device.cooperative)) return {};
  if (layout.packed_bytes() > kMostPackedBytes || (layout.scatters() && layout.slices > 1))
    return {};

  const RowSpread spread = spread_rows(p, at_once, most_rows, layout.team());
  layout.rows = spread.rows;
  const int spare_bytes = device.shared_bytes - layout.shared_bytes();
  if (spare_bytes < 0) return {};
  const int room = spare_bytes / (layout.waves() * kFragmentBytes);
  layout.held = held_fragments(p, device, layout, false);
  if (layout.held + room < layout.fragments())
    layout.held = held_fragments(p, device, layout, true);
  layout.cached = std::min(layout.fragments() - layout.held, room);

  PortablePlan plan{};
  plan.kind = PortableKind::kMatrix, plan.matrix = layout;
  plan.rows = layout.rows, plan.units = layout.units;
  plan.team = layout.team(), plan.teams = spread.teams;
  plan.shared_bytes = layout.shared_bytes();
  plan.packed_bytes = p.groups * plan.team * layout.packed_bytes();
  plan.mailbox_bytes = int64_t{plan.teams} * layout.mailbox_words() * sizeof(uint64_t);
  plan.step_clocks = spread.waves * step_microseconds(p, layout, costs) * device.rates.slowness() *
                     kClocksPerMicrosecond;
  return plan;
}

}  // namespace

std::vector<PortablePlan> matrix_plans(const Problem& p, const Device& device,
                                       const StepCosts& costs) {
  if (!multiplies(device.matrix_cores, p.dtype) || !can_reside(p)) return {};
  const int hidden = static_cast<int>(p.hidden);
  MatrixLayout layout{};
  layout.cores = device.matrix_cores;
  layout.backward = p.backward, layout.reduces = p.cell.reductions > 0;
  layout.hidden = hidden, layout.gates = p.cell.gates;
  const int64_t workspace_bytes = portable_workspace(p).bytes(p);
  std::vector<PortablePlan> plans;
  for (int team = 1; team <= ceil_div(hidden, 8); ++team) {
    layout.units = round_up(ceil_div(hidden, team), team == 1 ? 2 : 8);
    if (layout.team() != team) continue;
    for (layout.slices = 1; layout.slices <= layout.waves(); layout.slices *= 2) {
      if (const auto& only = device.only) {
        if ((*only)[0] != layout.units || ((*only)[1] != layout.slices && !layout.scatters()))
          continue;
      }
      std::optional<PortablePlan> best;
      for (int per_thread = 1; per_thread <= kMostUnitsPerThread; ++per_thread) {
        const int rows =
            std::min(rows_of(layout.cores), per_thread * kPortableThreads / layout.units);
        const auto plan = fit(p, device, layout, rows, costs);
        if (!plan || plan->packed_bytes + plan->mailbox_bytes > workspace_bytes) continue;
        if (!best || plan->step_clocks < best->step_clocks) best = plan;
      }
      if (best) plans.push_back(*best);
    }
  }
  return plans;
}

}  // namespace jaxrnn
