// The only switch between CUDA and HIP. `GPU(Name)` is the runtime's cudaName or hipName.
#pragma once

#include <cstdint>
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

#if defined(JAXRNN_ROCM)
constexpr bool kCapturesCooperativeLaunches = false;
constexpr auto kMultiprocessorsAttribute = hipDeviceAttributeMultiprocessorCount;
constexpr auto kSharedBytesAttribute = hipDeviceAttributeMaxSharedMemoryPerBlock;
constexpr auto kCooperativeAttribute = hipDeviceAttributeCooperativeLaunch;
#else
constexpr bool kCapturesCooperativeLaunches = true;
constexpr auto kMultiprocessorsAttribute = cudaDevAttrMultiProcessorCount;
constexpr auto kSharedBytesAttribute = cudaDevAttrMaxSharedMemoryPerBlockOptin;
constexpr auto kCooperativeAttribute = cudaDevAttrCooperativeLaunch;
#endif

inline Failure check(GPU(Error_t) status, const char* doing) {
  if (status == GPU(Success)) return {};
  return std::string(doing) + ": " + GPU(GetErrorString)(status);
}

// Lets `kernel` be launched with `bytes` of dynamic shared memory. Only NVIDIA has to be asked.
inline Failure allow_shared([[maybe_unused]] const void* kernel, [[maybe_unused]] int bytes) {
#if !defined(JAXRNN_ROCM)
  if (bytes > 48 * 1024) {
    // Always the device's limit, so that two threads with different needs cannot undo each other.
    int device = 0, limit = 0;
    cudaError_t status = cudaGetDevice(&device);
    if (!status) {
      status = cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
    }
    if (!status) {
      status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit);
    }
    return check(status, "raising a kernel's shared memory limit");
  }
#endif
  return {};
}

// Launches a kernel that has no static shared memory. `arguments` must have exactly the types of
// its parameters. `together` demands that all the blocks run at once.
template <class... Arguments>
Failure launch_kernel(const void* kernel, int64_t blocks, int threads, int shared_bytes,
                      bool together, Stream stream, Arguments... arguments) {
  if (Failure failure = allow_shared(kernel, shared_bytes)) return failure;
  void* pointers[] = {&arguments...};
  const dim3 grid(static_cast<unsigned>(blocks)), block(threads);
  return check(
      together ? GPU(LaunchCooperativeKernel)(kernel, grid, block, pointers, shared_bytes, stream)
               : GPU(LaunchKernel)(kernel, grid, block, pointers, shared_bytes, stream),
      "launching a kernel");
}

#if defined(__CUDACC__) || defined(__HIPCC__)

// The block's dynamic shared memory, aligned to 16 bytes.
__device__ __forceinline__ void* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return dynamic_shared;
}

// One indivisible word, read or written where every block of the device sees it.
__device__ __forceinline__ uint64_t load_word(const uint64_t* address) {
#if defined(JAXRNN_ROCM)
  return __hip_atomic_load(address, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#else
  uint64_t word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
#endif
}

__device__ __forceinline__ void store_word(uint64_t* address, uint64_t word) {
#if defined(JAXRNN_ROCM)
  __hip_atomic_store(address, word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#else
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" : : "l"(address), "l"(word) : "memory");
#endif
}

// Ends the launch with an error.
__device__ __forceinline__ void abort_launch() {
#if defined(JAXRNN_ROCM)
  __builtin_trap();
#else
  __trap();
#endif
}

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
