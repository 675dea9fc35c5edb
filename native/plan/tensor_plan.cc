#include "plan/tensor_plan.h"

#include <limits>
#include <string>

#include "plan/tensor_cost.h"

namespace jaxrnn {
namespace {

// The workspace is sized before the device is known, so no grid is larger than this.
constexpr int kLargestGrid = 192;

// The blocks of a team, or 0 if the shape cannot take the problem on any device.
int team_blocks(const Problem& p, const Layout& layout) {
  if (!tensor_cores_take(p.cell.range, p.dtype) || (layout.scaled && p.exact)) return 0;
  if (!layout.exists() || p.hidden > layout.largest_hidden()) return 0;
  const int blocks = ceil_div(static_cast<int>(p.hidden), layout.units);
  switch (layout.exchange) {
    case Exchange::kBlock:
      return 1;
    case Exchange::kCluster:
      return std::max(blocks, 2);  // st.async is undefined in a cluster of one
    case Exchange::kGrid:
      // What fits one block never gains from a trip through L2.
      if (p.hidden <= kShapes[1].units) return 0;
      return round_up(blocks, std::max(layout.squad, kChunk / layout.units));
  }
  return 0;
}

// More tiles than the batch fills never help.
bool takes_tiles(const Problem& p, const Layout& layout, int tiles) {
  const bool useful = p.batch == kUnknown || tiles <= ceil_div(p.batch, layout.rows());
  return useful && (layout.tiles == 0 || layout.tiles == tiles);
}

int resident_teams(const Device& device, Exchange exchange, int blocks) {
  switch (exchange) {
    case Exchange::kBlock:
      return device.multiprocessors;
    case Exchange::kCluster:
      return device.clusters[blocks];
    case Exchange::kGrid:
      return device.cooperative ? std::min(device.multiprocessors, kLargestGrid) / blocks : 0;
  }
  return 0;
}

}  // namespace

std::optional<TensorPlan> fit_shape(const Problem& p, const Device& device, int shape, int tiles) {
  const Layout layout = layout_of(p, shape);
  const int blocks = team_blocks(p, layout);
  if (!device.tensor_cores || blocks == 0 || p.steps == 0 || !takes_tiles(p, layout, tiles))
    return {};
  if (layout.shared_bytes(blocks, tiles) > device.shared_bytes) return {};
  // The kernels count positions and blocks in 32 bits. Offsets into arrays have 64.
  constexpr double kLargest = std::numeric_limits<int32_t>::max();
  if (static_cast<double>(p.groups) * p.batch *
          std::max<int64_t>(p.steps * p.cell.gates, blocks * kWarps) >
      kLargest) {
    return {};
  }
  const int64_t resident = resident_teams(device, layout.exchange, blocks);
  if (resident == 0) return {};

  // Take the fewest waves, then thin the tiles until those waves fill the device.
  const int64_t waves = ceil_div(p.groups * ceil_div(p.batch, layout.rows() * tiles), resident);
  const int64_t rows = ceil_div(p.batch, waves * resident / p.groups * tiles);
  const int64_t shares = ceil_div(p.batch, rows * tiles), items = p.groups * shares;
  TensorPlan plan{shape,
                  blocks,
                  static_cast<int>(rows),
                  tiles,
                  static_cast<int>(shares),
                  static_cast<int>(layout.grid() ? std::min(items, resident) : items),
                  static_cast<int>(waves),
                  0};
  plan.microseconds = tensor_microseconds(p, plan);
  return plan;
}

std::optional<TensorPlan> plan_tensor(const Problem& p, const Device& device) {
  std::optional<TensorPlan> best;
  for (int shape = 0; shape < kShapeCount; ++shape) {
    for (int tiles = 1; tiles <= layout_of(p, shape).most_tiles(); ++tiles) {
      const auto plan = fit_shape(p, device, shape, tiles);
      if (plan && (!best || plan->microseconds < best->microseconds)) best = plan;
    }
  }
  return best;
}

Workspace tensor_workspace(const Problem& p) {
  Workspace workspace;
  for (int shape = 0; shape < kShapeCount; ++shape) {
    const Layout layout = layout_of(p, shape);
    const int blocks = team_blocks(p, layout);
    if (blocks == 0) continue;
    for (int tiles = 1; tiles <= layout.most_tiles(); ++tiles) {
      if (!takes_tiles(p, layout, tiles)) continue;
      int64_t teams = kLargestGrid / blocks;
      if (p.groups != kUnknown && p.batch != kUnknown)
        teams = std::min(teams, p.groups * ceil_div(p.batch, tiles));
      workspace.fixed =
          std::max(workspace.fixed, teams * layout.ring_packets(blocks, tiles) * kPacketBytes);
    }
    workspace.per_group =
        std::max(workspace.per_group, layout.weight_packets(blocks) * kPacketBytes);
  }
  return workspace;
}

Choice describe(const TensorPlan& plan, const Problem& p) {
  const Layout layout = layout_of(p, plan.shape);
  const char* names[] = {"block", "cluster", "grid"};
  const auto count = [](int n, const char* noun) {
    return std::to_string(n) + " " + noun + (n == 1 ? "" : "s");
  };
  const bool preferred = plan.microseconds <= scan_microseconds(p);
  return {names[static_cast<int>(layout.exchange)],
          count(plan.teams, "team") + " of " + count(plan.blocks, "block") + " of " +
              count(layout.units, "unit") + ", " + count(plan.tiles, "tile") + " of " +
              count(plan.rows, "row") + ", " + count(plan.waves, "wave"),
          preferred,
          preferred ? "the recurrent weights stay on the tensor cores for all steps"
                    : "one matrix product a step is faster for so few steps or so many rows"};
}

}  // namespace jaxrnn
