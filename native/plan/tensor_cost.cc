#include "plan/tensor_cost.h"

namespace jaxrnn {

double tensor_microseconds(const Problem& p, const TensorPlan& plan) {
  const Layout l = layout_of(p, plan.shape);
  const double hidden = plan.blocks * l.units;
  const double multiply = 0.053 * l.gates * l.row_blocks() * hidden / l.slab_hidden();
  const double tile = multiply + 0.13 + 0.07 * ceil_div(l.rows * l.units, kThreads);
  const double bytes = 2 * hidden * plan.rows;
  const double flight = l.exchange == Exchange::kBlock ? 0 : l.grid() ? 0.6 + bytes / 45e3 : 0.12 + bytes / 30e3;
  return 6 + plan.waves * (2 + p.steps * std::max(l.tiles * tile, tile + flight));
}

double scan_microseconds(const Problem& p) {
  const double elements = static_cast<double>(p.groups) * p.batch * p.hidden;
  const double size = size_of(p.dtype);
  return p.steps * (6 + elements * p.cell.gates * (p.hidden * size / 6e8 + (4 * size + 8) / 2.5e6));
}

}  // namespace jaxrnn
