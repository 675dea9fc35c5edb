// The portable kernel as the backup of a tensor-core kernel in float32.
//
// The tensor cores multiply float32 as scaled float16, which cannot hold every operand
// (gpu/tensor/mixing.cuh and watch.cuh). So each row ends by storing its states, and how many of
// its steps are left. The backup is launched next, with no word to the host. It runs those steps in
// true float32, from those states, and returns at once if there are none.
#pragma once

#include <optional>

#include "plan/gpu_plan.h"

namespace jaxrnn {

struct HandOver {
  PortablePlan plan;      // the backup's
  int64_t unfinished_at;  // the 32-bit word of the workspace where `Arrays::unfinished` begins
};

// None if the plan's kernel takes every operand.
std::optional<HandOver> plan_hand_over(const Problem& p, const Device& device, const GpuPlan& plan);

}  // namespace jaxrnn
