// Which CPU kernel takes a problem, and the workspace that it needs.
#pragma once

#include "plan/choice.h"

#include "plan/problem.h"

namespace jaxrnn {

Workspace cpu_workspace(const Problem& p);

Choice cpu_choice(const Problem& p);

}  // namespace jaxrnn
