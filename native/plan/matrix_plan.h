// Plans the portable kernel's products on matrix cores.
#pragma once

#include <vector>

#include "plan/device.h"
#include "plan/portable_launch.h"
#include "plan/tensor_cost.h"

namespace jaxrnn {

// For each count of units and of slices, the fastest plan that fits the device and the workspace.
// There is none if the device has no matrix cores for the problem's type. All sizes but the steps
// must be positive.
std::vector<PortablePlan> matrix_plans(const Problem& p, const Device& device,
                                       const StepCosts& costs = {});

}  // namespace jaxrnn
