// Which GPU kernel takes a problem, and the workspace that it needs.
#pragma once

#include <variant>

#include "plan/portable_plan.h"
#include "plan/tensor_plan.h"

namespace jaxrnn {

using GpuPlan = std::variant<TensorPlan, PortablePlan>;

// There always is one. All sizes but the steps must be known and positive.
GpuPlan plan_gpu(const Problem& p, const Device& device);

// The problem that `gpu_choice` plans for: a symbolic size stands for a typical one, and an empty
// axis, other than time, for the smallest.
Problem with_typical_sizes(const Problem& p);

Workspace gpu_workspace(const Problem& p);

Choice gpu_choice(const Problem& p, const Device& device);

}  // namespace jaxrnn
