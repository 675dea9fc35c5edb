// Which GPU kernel takes a problem, and the workspace that it needs.
#pragma once

#include "plan/choice.h"
#include "plan/device.h"
#include "plan/problem.h"

namespace jaxrnn {

Workspace gpu_workspace(const Problem& p);

Choice gpu_choice(const Problem& p, const Device& device);

}  // namespace jaxrnn
