// As much of HIP as the portable kernels use, on the emulated GPU.
#pragma once

#include "language.h"

// Turns the declaration of the dynamic shared array into that of a function that finds it.
#define __shared__
#define dynamic_shared (&running_shared())
namespace jaxrnn::gpu {
inline uint4 (&running_shared()) [] { return *reinterpret_cast<uint4(*)[]>(emulation::own_shared); }
}  // namespace jaxrnn::gpu

using hip_bfloat16 = emulation::Bfloat16;

using hipStream_t = void*;
enum hipError_t { hipSuccess, hipErrorInvalidConfiguration };
enum {
  hipDeviceAttributeMultiprocessorCount,
  hipDeviceAttributeMaxSharedMemoryPerBlock,
  hipDeviceAttributeCooperativeLaunch,
};
inline const char* hipGetErrorString(hipError_t) { return "invalid configuration"; }

enum hipMemcpyKind { hipMemcpyDefault };
inline hipError_t hipMalloc(void** to, size_t bytes) { return *to = new char[bytes], hipSuccess; }
inline hipError_t hipFree(void* pointer) {
  return delete[] static_cast<char*>(pointer), hipSuccess;
}
inline hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind) {
  return std::memcpy(to, from, bytes), hipSuccess;
}

inline uint64_t __hip_atomic_load(const uint64_t* address) {
  emulation::look_at(address, sizeof *address);
  return *address;
}
inline void __hip_atomic_store(uint64_t* address, uint64_t word) {
  *address = word;
  emulation::announce(address);
  emulation::give_way();
}
#define __hip_atomic_load(address, order, scope) __hip_atomic_load(address)
#define __hip_atomic_store(address, word, order, scope) __hip_atomic_store(address, word)

// Blocks that are not launched together run one after another, as on the smallest of devices.
template <class... Arguments>
hipError_t launch_within_limits(const emulation::Grid& grid, const void* kernel, void**,
                                hipStream_t, const Arguments&... arguments) {
  if (grid.shared_bytes > 64 << 10) return hipErrorInvalidConfiguration;
  emulation::launch(grid, kernel, arguments...);
  return hipSuccess;
}

// These expand inside `launch_kernel`, whose arguments they take.
#define hipLaunchKernel(kernel, grid, block, pointers, bytes, stream) \
  launch_within_limits({grid.x, block.x, unsigned(bytes)}, kernel, pointers, stream, arguments...)
#define hipLaunchCooperativeKernel(kernel, grid, block, pointers, bytes, stream)             \
  launch_within_limits({grid.x, block.x, unsigned(bytes), grid.x}, kernel, pointers, stream, \
                       arguments...)
