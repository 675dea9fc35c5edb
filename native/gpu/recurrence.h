// The recurrence on a GPU: the source text of a plan's kernels, and their launch.
#pragma once

#include "gpu/compile/module.h"
#include "plan/kernel_source.h"
#include "plan/ragged_plan.h"

namespace jaxrnn::gpu {

// What `plan_spare` gave, with its kernels.
struct Spare {
  TensorPlan plan;
  const Module* module;
};

// `module` is that of `variant_source` for this plan and these arrays.
Failure launch_recurrence(const Module& module, const Problem& p, const GpuPlan& plan,
                          const Device& device, const Arrays& arrays, Stream stream,
                          const std::optional<Spare>& spare = {});

}  // namespace jaxrnn::gpu
