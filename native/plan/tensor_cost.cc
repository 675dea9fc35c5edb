// The constants are microseconds, fitted to sweeps of every shape on an H200. Other cards differ in
// scale more than in rank.
#include "plan/tensor_cost.h"

namespace jaxrnn {
namespace {

// A step lasts as long as one tile takes to go round, or as all tiles keep a role busy.
struct Step {
  double latency, turn;
};

// How full the block's slabs are, in units of an LSTM's.
struct Load {
  double registers, shared;
};

Step on_chip_step(const PacketLayout& l, const TensorPlan& plan, Load load) {
  const double warps = plan.rows * l.units / 32.0, fill = load.registers;
  if (l.exchange == Exchange::kBlock) return {0.24 + 0.17 * fill + 0.022 * warps, 0};
  return {0.34 + 0.28 * fill + 0.4 * load.shared + (0.012 + 0.028 * fill) * warps, 0.4 + 0.1 * fill + 0.02 * warps};
}

Step grid_step(const PacketLayout& l, const TensorPlan& plan, Load load) {
  const double crowding = plan.tiles > 1 ? 0.15 : 0, fill = load.registers, rows = plan.rows / 8.0;
  if (!l.backward) {
    const double latency = 0.7 + 0.22 * fill + 0.15 * rows + 1.1 * load.shared + crowding;
    return {latency + (l.tiles ? 0 : 0.18),
            0.42 + 0.25 * fill + (l.tiles ? 1.0 : 0.75) * load.shared};
  }
  const double width = l.paired ? 1 : 2;  // of a partial sum
  if (l.squad > 1) {
    return {1.2 + 0.3 * width + 0.35 * fill + 1.4 * load.shared + 2 * crowding,
            0.42 + 0.3 * width * fill + (0.4 + 0.45 * width) * load.shared};
  }
  const double traffic = (fill + 1.6 * load.shared) * width * rows;
  const int batches = ceil_div(plan.blocks, l.senders_at_once());
  return {0.6 + 0.37 * batches + 0.3 * fill + 0.3 * traffic + 0.5 * load.shared,
          0.45 + 0.7 * traffic};
}

Step step_of(const PacketLayout& l, const TensorPlan& plan) {
  const double slabs = static_cast<double>(plan.blocks) * l.units / l.slab_hidden();
  // A warp's first chunk of the second slab costs the block as much as every warp's would.
  const double second = slabs > 1 ? std::min(1.0, slabs - 0.75) : 0;
  const Load load{std::min(slabs, 1.0) * l.gates / 4, second * l.gates / 4};
  return l.grid() ? grid_step(l, plan, load) : on_chip_step(l, plan, load);
}

Step step_of(const BulkLayout& l, const TensorPlan& plan) {
  const double product = l.depth_steps(plan.blocks) / 64.0;
  return {2.3 + product + (l.backward ? 0.7 : 0), std::max(0.6, product)};
}

}  // namespace

double tensor_microseconds(const Problem& p, const TensorPlan& plan) {
  const Tiling l = tiling_of(p, plan.shape);
  const Step step = with_layout(p, plan.shape, [&](const auto& layout) { return step_of(layout, plan); });
  const double weights = static_cast<double>(p.groups) * p.hidden * p.hidden * l.gates;
  const double packing = 3 + weights * (size_of(p.dtype) + 2) / 1.2e6;
  const double start = 3 + 2.5 * ceil_div(plan.blocks * l.units * l.units, kSlabWeights) + (l.grid() ? 4 : 0);
  return packing + plan.waves * (start + p.steps * std::max(step.latency, plan.tiles * step.turn));
}

double scan_microseconds(const Problem& p) {
  const double size = size_of(p.dtype), gates = p.cell.gates;
  const double elements = static_cast<double>(p.groups) * p.batch * p.hidden;
  const double weights = static_cast<double>(p.groups) * p.hidden * p.hidden * gates;
  const double product = std::max(weights * p.batch * size / 5e8, weights * size / 3e6);
  const double bytes = elements * (gates * (3 * size + 8) + 24) * (p.inference ? 0.63 : 1);
  return p.steps * (7 + product + bytes / 2.5e6);
}

}  // namespace jaxrnn
