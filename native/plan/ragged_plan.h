// The plans of a call with lengths, which are known only on the device. See row_order.h.
#pragma once

#include "plan/gpu_plan.h"

namespace jaxrnn {

// The spare plan, if there is one that is clearly faster for short rows. T takes no part in that.
std::optional<TensorPlan> plan_spare(const Problem& p, const Device& device, const GpuPlan& first);

// Whether a plan's kernels can take the rows in order. Other kernels have no code for it.
inline bool orders_rows(const Problem& p, const TensorPlan& plan, bool has_spare) {
  const bool can = with_layout(p, plan.shape, [](const auto& l) { return l.kOrdersRows; });
  return p.ragged && can && (plan.waves > 1 || has_spare);
}

// Whether the call is long enough that the launches which order its rows cost it little.
bool pays_for_ordering(const GpuPlan& plan);

inline Pace pace_of(const TensorPlan& plan) {
  return {static_cast<float>(plan.microseconds), plan.waves};
}

}  // namespace jaxrnn
