// The recurrence on a GPU: the source text of a plan's kernels, and their launch.
#pragma once

#include "gpu/alignment.h"
#include "gpu/compile/module.h"
#include "plan/hand_over.h"
#include "plan/kernel_source.h"
#include "plan/ragged_plan.h"

namespace jaxrnn::gpu {

// What `plan_spare` gave, with its kernels.
struct Spare {
  TensorPlan plan;
  const Module* module;
};

// What `plan_hand_over` gave, with its kernels.
struct Backup : HandOver {
  const Module* module;
};

// All that a call launches.
struct Kernels {
  GpuPlan plan;
  const Module* module;
  std::optional<Spare> spare;
  std::optional<Backup> backup;
};

// The plans of those kernels.
struct Plans {
  GpuPlan first;
  std::optional<TensorPlan> spare;
  std::optional<HandOver> hand_over;
};

Plans plans_of(const Problem& p, const Device& device);

// Starts to compile the kernels of a call, in the variants for aligned arrays.
void prefetch_kernels(int ordinal, const Problem& p, const Device& device, const Plans& plans);

Failure load_kernels(int ordinal, const Problem& p, const Device& device, const Plans& plans,
                     Misaligned misaligned, Kernels& kernels);

Failure launch_recurrence(const Kernels& kernels, const Problem& p, const Device& device,
                          Arrays arrays, Stream stream);

}  // namespace jaxrnn::gpu
