#include "plan/cpu_plan.h"

namespace jaxrnn {

Workspace cpu_workspace(const Problem&) { return {}; }

Choice cpu_choice(const Problem&) { return {"cpu", "", true, ""}; }

}  // namespace jaxrnn
