// The bound on every wait for another block.
#pragma once

#include "gpu/vendor.h"

namespace jaxrnn::gpu {

// A wait that could never end would hang the GPU, so it traps instead. Polls are counted, because
// a clock runs on while the kernel is preempted. This many take well over ten seconds.
__device__ __forceinline__ void count_poll(uint32_t& polls) {
  if (++polls == 1u << 30) abort_launch();
}

}  // namespace jaxrnn::gpu
