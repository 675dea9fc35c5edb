// The recurrence without tensor cores: any cell, type and size, on any CUDA or HIP device.
#pragma once

#include "gpu/vendor.h"
#include "plan/portable_plan.h"

namespace jaxrnn::gpu {

// Groups, batch and hidden must all be positive.
Failure launch_portable(const Problem& p, const PortablePlan& plan, const ForwardArrays& arrays,
                        Stream stream);
Failure launch_portable(const Problem& p, const PortablePlan& plan, const BackwardArrays& arrays,
                        Stream stream);

// The cell's kernel, which takes (Problem, PortablePlan, arrays). Each has a unit of its own.
template <class Cell>
const void* portable_kernel(const Problem& p, const PortablePlan& plan);

}  // namespace jaxrnn::gpu
