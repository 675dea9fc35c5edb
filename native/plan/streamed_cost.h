// The time of one step of a streamed shape, in microseconds.
#pragma once

#include "plan/tensor_cost.h"

namespace jaxrnn {

inline double streamed_step(const StreamedLayout& l, const TensorPlan& plan, const StepCosts& c) {
  const int stages = l.slab_stages(), slots = l.slots(plan.shared_bytes);
  const double stage = 2e-6 * StreamedLayout::kStageDepth;  // the megabytes of a column or a line
  const double weights = std::max(stages - slots, 0) * l.live_columns() * stage;
  const double loaded = weights + stages * plan.tiles * plan.rows * stage;

  // A block multiplies as fast as its stages come, and a short ring has few of them in flight.
  const double mmas = stages * l.columns() * l.lines() / 4096.0;
  const double block = std::max(c.streamed_mma * mmas + c.streamed_block_megabyte * loaded,
                                c.streamed_copy * stages / (slots - 1));
  // All blocks share L2, and memory for the weights that L2 does not keep. Teams of one group
  // share those.
  const int groups = ceil_div(plan.teams, plan.shares);
  const double missed = std::max(groups * plan.blocks * weights - c.streamed_l2_megabytes, 0.0);
  const double card =
      c.streamed_l2_megabyte * plan.teams * plan.blocks * loaded + c.streamed_megabyte * missed;

  const double cells =
      (l.backward ? c.streamed_cells_back : c.streamed_cells) * l.tiles * l.width * l.gates / 4;
  const double trips =
      (l.backward ? c.streamed_trip_back : c.streamed_trip) + c.streamed_scales * l.row_scales();
  return trips + cells + smooth_max(block, card);
}

}  // namespace jaxrnn
