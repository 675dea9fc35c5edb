// What native/gpu/vendor.h takes from the vendor's compiler, on the emulated GPU.
#pragma once

#include "emulated/intrinsics.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes)
#define __grid_constant__
// Within a function this means static, which serves blocks that run one at a time.
#define __shared__ thread_local

namespace jaxrnn::gpu {

// The tensor-core kernels use only its address.
extern "C" {
inline thread_local uint4 shared[1];
}

inline void* shared_memory() { return emulation::own_shared; }

inline uint64_t load_word(const uint64_t* address) {
  emulation::look_at(address, sizeof *address);
  return *address;
}

inline void store_word(uint64_t* address, uint64_t word) {
  *address = word;
  emulation::announce(address);
  emulation::give_way();
}

inline void store_half_word(uint32_t* address, uint32_t half) {
  *address = half;
  emulation::announce(address - reinterpret_cast<uintptr_t>(address) / 4 % 2);
  emulation::give_way();
}

inline float approximate_exp2(float x) { return std::exp2(x); }
inline float approximate_reciprocal(float x) { return 1 / x; }

inline void abort_launch() { __trap(); }

}  // namespace jaxrnn::gpu
