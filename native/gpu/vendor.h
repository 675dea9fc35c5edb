// The only switch between CUDA and HIP. `GPU(Name)` is the runtime's cudaName or hipName.
#pragma once

#include <string>
#include <type_traits>

#if defined(JAXRNN_ROCM)
#include <hip/hip_runtime.h>
// The runtime's header must come first.
#include <hip/hip_bfloat16.h>
#include <hip/hip_fp16.h>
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

using Half = __half;
#if defined(JAXRNN_ROCM)
using Bfloat16 = hip_bfloat16;
#else
using Bfloat16 = __nv_bfloat16;
#endif

inline Failure check(GPU(Error_t) status, const char* doing) {
  if (status == GPU(Success)) return {};
  return std::string(doing) + ": " + GPU(GetErrorString)(status);
}

#if defined(__CUDACC__) || defined(__HIPCC__)

// Widens a 16-bit number. float and double stay as they are.
template <class T>
__device__ __forceinline__ auto to_float(T x) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half2float(x);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return static_cast<float>(x);
  } else {
    return x;
  }
}

// Rounds to the nearest T, ties to even.
template <class T, class Wide>
__device__ __forceinline__ T from_float(Wide x) {
  if constexpr (std::is_same_v<T, Half>) {
    return __float2half_rn(x);
  } else {
    return T(x);
  }
}

#endif

}  // namespace jaxrnn::gpu
