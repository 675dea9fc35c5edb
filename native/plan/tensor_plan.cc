#include "plan/tensor_plan.h"

#include <limits>
#include <string>

#include "plan/portable_plan.h"
#include "plan/tensor_cost.h"
#include "program/program.h"

namespace jaxrnn {
namespace {

// The blocks of a team, or 0 if the shape cannot take the problem on any device.
template <class Layout>
int team_blocks(const Problem& p, const Layout& layout) {
  if (p.dtype == Dtype::kFloat64 || (layout.scaled && p.exact)) return 0;
  if (!layout.exists() || p.hidden > layout.largest_hidden()) return 0;
  if (!layout.suits(p.hidden) || p.program->operations.size() > Layout::kMostOperations) return 0;
  if (p.features && !(Layout::kFormsGates && p.program->reads(0) && p.directions <= 2)) return 0;
  const int blocks = layout.team_blocks(static_cast<int>(p.hidden));
  return layout.holds_weights(blocks) ? blocks : 0;
}

template <class Layout>
bool takes_tiles(const Problem& p, const Layout& layout, int tiles) {
  const bool useful =
      !Layout::kNeedsFullTiles || p.batch == kUnknown || tiles <= ceil_div(p.batch, layout.rows());
  return useful && (layout.tiles ? tiles == layout.tiles : tiles <= layout.most_tiles());
}

// How many teams of that many blocks run at once: 0 if the device lacks what the family needs.
template <class Layout>
int resident_teams(const Device& device, const Layout& layout, int blocks) {
  if (Layout::kNeedsWarpgroups && !device.warpgroups) return 0;
  if (Layout::kNeedsRolesApart && !device.roles_apart) return 0;
  if (layout.cluster()) return device.clusters[blocks];
  if (!layout.grid()) return device.multiprocessors;
  return device.cooperative ? std::min(device.multiprocessors, kLargestGrid) / blocks : 0;
}

template <class Layout>
int64_t teams_with_room(Problem p, const Layout& layout, int blocks, int tiles) {
  p.ragged = false;
  Workspace room = tensor_workspace(p);
  room.per_row = 0;  // a hand-over keeps its words there
  const int64_t left = room.bytes(p) / kPacketBytes - p.groups * weight_packets(layout, blocks);
  const int64_t ring = layout.ring_packets(blocks, tiles);
  return left < 0 ? 0 : ring ? left / ring : std::numeric_limits<int32_t>::max();
}

template <class Layout>
std::optional<TensorPlan> fit_layout(const Problem& p, const Device& device, const Layout& layout,
                                     int shape, int tiles) {
  if (device.barred.count(shape)) return {};
  const int blocks = team_blocks(p, layout);
  if (!device.tensor_cores || blocks == 0 || p.steps == 0 || !takes_tiles(p, layout, tiles))
    return {};
  const int shared_bytes = layout.shared_bytes(blocks, tiles, device.shared_bytes);
  if (shared_bytes > device.shared_bytes) return {};
  // The kernels count positions and blocks in 32 bits. Offsets into arrays have 64.
  constexpr double kLargest = std::numeric_limits<int32_t>::max();
  if (static_cast<double>(p.groups) * p.batch *
          std::max<int64_t>(p.all_times() * p.cell.gates, blocks * kWarps) >
      kLargest) {
    return {};
  }
  int64_t resident = resident_teams(device, layout, blocks);
  if (layout.borrows_room(p.hidden))
    resident = std::min(resident, teams_with_room(p, layout, blocks, tiles));
  if (resident <= 0) return {};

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
                  shared_bytes,
                  0,
                  device.roles_apart};
  plan.together = std::min(plan.waves, layout.blocks_together(device.shared_bytes));
  plan.microseconds = tensor_microseconds(p, plan, device.rates);
  return plan;
}

template <class Layout>
void make_room(Workspace& workspace, const Problem& p, const Layout& layout) {
  const int blocks = team_blocks(p, layout);
  if (blocks == 0 || layout.borrows_room(p.hidden)) return;
  for (int tiles = 1; tiles <= layout.most_tiles(); ++tiles) {
    if (!takes_tiles(p, layout, tiles)) continue;
    int64_t teams = kLargestGrid / blocks;
    if (p.groups != kUnknown && p.batch != kUnknown)
      teams = std::min(teams, p.groups * ceil_div(p.batch, tiles));
    workspace.fixed =
        std::max(workspace.fixed, teams * layout.ring_packets(blocks, tiles) * kPacketBytes);
  }
  workspace.per_group =
      std::max(workspace.per_group, weight_packets(layout, blocks) * kPacketBytes);
}

}  // namespace

Areas areas_of(const Problem& p) {
  const int features = static_cast<int>(std::min<int64_t>(p.features, 2 * kLargestBlock));
  Areas areas{0, 0, features, 0, true};
  const auto add = [&](int& bytes, const Sequence& s) {
    bytes +=
        kWideRows * area_pitch(s.blocks, s.item_bytes(p.dtype), WideLayout::warps_for(p.hidden));
    areas.numbers += s.slots();
  };
  if (features) {
    areas.input_bytes = kWideRows * features_pitch(features * size_of(p.dtype));
    areas.numbers = p.cell.gates;
  }
  for (size_t i = features ? 1 : 0; i < p.program->inputs.size(); ++i) {
    if (p.program->reads(i)) add(areas.input_bytes, p.program->inputs[i]);
  }
  for (const Sequence& s : p.program->outputs) {
    add(areas.output_bytes, s);
    areas.per_unit &= s.blocks > 0;
  }
  return areas;
}

std::optional<TensorPlan> fit_shape(const Problem& p, const Device& device, int shape, int tiles) {
  return with_layout(
      p, shape, [&](const auto& layout) { return fit_layout(p, device, layout, shape, tiles); });
}

std::vector<TensorPlan> tensor_plans(const Problem& p, const Device& device) {
  std::vector<TensorPlan> plans;
  for (int shape = 0; shape < kShapeCount; ++shape) {
    for (int tiles = 1; tiles <= tiling_of(p, shape).most_tiles(); ++tiles) {
      if (device.only && *device.only != std::array{shape, tiles}) continue;
      if (const auto plan = fit_shape(p, device, shape, tiles)) plans.push_back(*plan);
    }
  }
  return plans;
}

std::optional<TensorPlan> plan_tensor(const Problem& p, const Device& device) {
  Problem typical = p;
  typical.steps = kTypicalSteps;
  std::optional<TensorPlan> best;
  double least = 0;
  for (const TensorPlan& plan : tensor_plans(p, device)) {
    const double time = tensor_microseconds(typical, plan, device.rates);
    if (!best || time < least) best = plan, least = time;
  }
  return best;
}

bool gains_by_features(const Problem& p, const Device& device) {
  Problem inside = p;
  inside.steps = kTypicalSteps;
  Problem apart = inside;
  apart.features = 0;
  const auto with = plan_tensor(inside, device), without = plan_tensor(apart, device);
  return plan_tensor(p, device) && with && without &&
         with->microseconds < without->microseconds + gates_microseconds(inside, device.rates);
}

Workspace tensor_workspace(const Problem& p) {
  Workspace workspace = is_deep(p.cell) ? portable_workspace(p) : Workspace{};
  for (int shape = 0; shape < kShapeCount; ++shape)
    with_layout(p, shape, [&](const auto& layout) { make_room(workspace, p, layout); });
  if (p.ragged)
    workspace.fixed += RowOrder::room().fixed, workspace.per_row += RowOrder::room().per_row;
  return workspace;
}

Choice describe(const TensorPlan& plan, const Problem& p) {
  const Tiling layout = tiling_of(p, plan.shape);
  const auto count = [](int n, const char* noun) {
    return std::to_string(n) + " " + noun + (n == 1 ? "" : "s");
  };
  const auto [reason, note] = with_layout(
      p, plan.shape, [](const auto& family) { return std::pair(family.kReason, family.kNote); });
  return {layout.grid()      ? "grid"
          : layout.cluster() ? "cluster"
                             : "block",
          count(plan.teams, "team") + " of " + count(plan.blocks, "block") + " of " +
              count(layout.units, "unit") + ", " + count(plan.tiles, "tile") + " of " +
              count(plan.rows, "row") + ", " + count(plan.waves, "wave") +
              (p.features ? ", x·W inside" : "") + note,
          true,
          reason,
          {{"teams", plan.teams},
           {"blocks", plan.blocks},
           {"units", layout.units},
           {"tiles", plan.tiles},
           {"rows", plan.rows},
           {"waves", plan.waves},
           {"shape", plan.shape},
           {"features", p.features},
           {"shared_bytes", plan.shared_bytes}},
          plan.microseconds};
}

}  // namespace jaxrnn
