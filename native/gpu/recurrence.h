// The recurrence on a GPU: the source text of a plan's kernels, and their launch.
#pragma once

#include "gpu/compile/module.h"
#include "plan/gpu_plan.h"
#include "plan/kernel_source.h"

namespace jaxrnn::gpu {

// `module` is that of `kernel_source(p, plan, device)`.
Failure launch_recurrence(const Module& module, const Problem& p, const GpuPlan& plan,
                          const Device& device, const Arrays& arrays, Stream stream);

}  // namespace jaxrnn::gpu
