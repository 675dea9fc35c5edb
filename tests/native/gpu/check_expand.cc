#include "expansion.h"
#include "gpu/checks.h"
#include "gpu/expand/expand.h"

namespace jaxrnn {

void add_expand_jobs(Jobs& jobs) {
  const auto run = [](const Expansion& e, bool gradient) {
    const gpu::Module* module = nullptr;
    require(gpu::load_module(0, gpu::expand_source(e.dtype, gradient), module));
    require((gradient ? gpu::launch_sum_copies : gpu::launch_expand)(*module, e, nullptr));
  };
  for (Dtype dtype : kExpandedTypes) {
    jobs.push_back({"sequence_expand float" + std::to_string(8 * size_of(dtype)), "both passes",
                    [=] { return check_expansions(dtype, card_memory(), run); }});
  }
}

}  // namespace jaxrnn
