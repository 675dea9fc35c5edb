// Spreads a problem over a device, for the portable kernels.
#pragma once

#include "plan/choice.h"
#include "plan/device.h"
#include "plan/portable_launch.h"

namespace jaxrnn {

PortablePlan plan_portable(const Problem& p, const Device& device);

Workspace portable_workspace(const Problem& p);

Choice describe(const PortablePlan& plan, const Problem& p);

}  // namespace jaxrnn
