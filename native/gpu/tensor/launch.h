// The tensor-core kernels, as plain C++ sees them. They exist for CUDA only.
#pragma once

#include "gpu/vendor.h"
#include "plan/tensor_plan.h"

namespace jaxrnn::gpu {

// Fills in `tensor_cores`, `clusters` and `warpgroups` for the current device, as far as this build
// has code.
Failure query_tensor_cores(Device& device);

template <class Arrays>
Failure launch_tensor(const Problem& p, const TensorPlan& plan, const Arrays& arrays,
                      Stream stream);

}  // namespace jaxrnn::gpu
