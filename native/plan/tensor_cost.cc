// The constants are microseconds, fitted to sweeps of every shape on an H200. Other cards differ in
// scale more than in rank.
#include "plan/tensor_cost.h"

namespace jaxrnn {
namespace {

// A step lasts as long as one tile takes to go round, or as all tiles keep a role busy.
struct Step {
  double latency, turn;
};

// How full the block's panels are, in units of an LSTM's.
struct Load {
  double registers, shared;
};

Step on_chip_step(const PacketLayout& l, const TensorPlan& plan, Load load) {
  const double cells = static_cast<double>(plan.rows) * l.units / kThreads, fill = load.registers;
  if (l.exchange == Exchange::kBlock) {
    const double gradient = l.backward ? (l.scaled ? 0.11 : 0.06) : 0;
    return {0.18 + 0.2 * fill + 0.12 * cells + 0.07 * cells / l.width + 0.02 * l.width + gradient,
            0};
  }
  const double gradient = l.backward ? 0.02 + (l.scaled ? 0.14 * fill : 0) : 0;
  return {0.38 + 0.26 * fill + 0.69 * load.shared + 0.17 * cells + gradient,
          0.27 + 0.26 * fill + 0.1 * cells + gradient};
}

Step grid_step(const PacketLayout& l, const TensorPlan& plan, Load load) {
  const double crowding = plan.tiles > 1 ? 0.16 : 0, fill = load.registers, rows = plan.rows / 8.0;
  if (!l.backward) {
    const double latency = 0.56 + 0.41 * fill + 0.19 * rows + 0.76 * load.shared + crowding;
    return {latency + (l.tiles ? 0 : 0.08),
            0.43 + 0.16 * fill + (l.tiles ? 0.95 : 0.75) * load.shared};
  }
  const double width = l.paired ? 1 : 2;  // of a partial sum
  if (l.squad > 1) {
    return {
        1.11 + 0.25 * width + (0.22 + 0.42 * rows * width) * fill + 0.73 * load.shared + crowding,
        0.42 + 0.27 * width * fill + (0.52 + 0.36 * width) * load.shared};
  }
  const double traffic = (fill + 1.1 * load.shared) * 4 / l.gates * width * rows;
  const int batches = ceil_div(plan.blocks, l.senders_at_once());
  return {0.58 + 0.35 * batches + 0.26 * fill + 0.28 * traffic + crowding, 0.5 + 0.5 * traffic};
}

Step step_of(const PacketLayout& l, const TensorPlan& plan) {
  const double panels = static_cast<double>(plan.blocks) * l.units / l.panel_hidden();
  // A warp's first chunk of the second panel costs the block as much as every warp's would.
  const double second = panels > 1 ? std::min(1.0, panels - 0.75) : 0;
  const Load load{std::min(panels, 1.0) * l.gates / 4, second * l.gates / 4};
  return l.grid() ? grid_step(l, plan, load) : on_chip_step(l, plan, load);
}

Step step_of(const BulkLayout& l, const TensorPlan& plan) {
  const double rows = round_up(plan.rows, 8) / 32.0, crowding = plan.tiles > 1 ? 0.3 : 0;
  const double step = l.self_scaled ? 0.06 : l.part_scales() ? 0.03 : 0.018;  // of the MMA
  // A short ring of stages cannot keep enough copies in flight.
  const int copies = l.stages(plan.blocks, plan.tiles, plan.shared_bytes) - 1;
  const double product =
      std::max(l.depth_steps(plan.blocks) * step, l.operand_stages(plan.blocks) * 0.42 / copies);
  const double cells = (l.backward ? 1.38 : 0.85) + (l.scaled ? 0.22 : 0);
  const double trips = l.backward ? 1.35 + 0.96 * rows : 0.9 + 0.75 * rows;
  return {trips + product + crowding + (l.aligned ? 0 : 0.3),
          std::max((l.backward ? 0.35 : 0.17) + product, cells * (0.4 + 0.6 * rows))};
}

}  // namespace

double tensor_microseconds(const Problem& p, const TensorPlan& plan) {
  const Tiling l = tiling_of(p, plan.shape);
  const Step step =
      with_layout(p, plan.shape, [&](const auto& layout) { return step_of(layout, plan); });
  const double weights = static_cast<double>(p.groups) * p.hidden * p.hidden * l.gates;
  const double packing = 3 + weights * (size_of(p.dtype) + 2) / 1.8e6;
  const double panels = static_cast<double>(plan.blocks) * l.units * l.units / kPanelWeights;
  const double start = 3 + 2 * panels + (l.grid() ? 3 : 0) + (l.bulk() ? 4 : 0);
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
