// Spreads a problem over a device, for the portable kernels.
#pragma once

#include "plan/choice.h"
#include "plan/device.h"
#include "plan/portable_launch.h"

namespace jaxrnn {

constexpr double kClocksPerMicrosecond = 1750;  // for `PortablePlan::step_clocks`

// Whether the workspace has room for a plan that keeps its weights on chip.
bool can_reside(const Problem& p);

PortablePlan plan_portable(const Problem& p, const Device& device);

Workspace portable_workspace(const Problem& p);

Choice describe(const PortablePlan& plan, const Problem& p);

}  // namespace jaxrnn
