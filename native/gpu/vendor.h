// The only switch between CUDA and HIP. `GPU(Name)` is the runtime's cudaName or hipName.
#pragma once

#include <string>

#if defined(JAXRNN_ROCM)
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#endif

#include "plan/problem.h"

namespace jaxrnn::gpu {

using Stream = GPU(Stream_t);

inline Failure check(GPU(Error_t) status, const char* doing) {
  if (status == GPU(Success)) return {};
  return std::string(doing) + ": " + GPU(GetErrorString)(status);
}

}  // namespace jaxrnn::gpu
