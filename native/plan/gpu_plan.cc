#include "plan/gpu_plan.h"

namespace jaxrnn {

Workspace gpu_workspace(const Problem&) { return {}; }

Choice gpu_choice(const Problem&, const Device&) { return {"portable", "", true, ""}; }

}  // namespace jaxrnn
