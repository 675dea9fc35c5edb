// The functions and types that CUDA gives a kernel, as far as the tensor-core kernels use them.
#pragma once

#include <algorithm>
#include <type_traits>

#include "language.h"

#define __align__(bytes)
#define __grid_constant__
// Within a function this means static, which serves blocks that run one at a time.
#define __shared__ thread_local

// Dynamic shared memory is reached only through its address, which starts here as on Hopper.
namespace jaxrnn::gpu {
inline thread_local uint4 shared[1];
}
constexpr uint32_t kFirstSharedAddress = 1024;
inline size_t __cvta_generic_to_shared(const void*) { return kFirstSharedAddress; }

inline void __trap() { emulation::fail("trap"); }

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

inline float __uint_as_float(uint32_t bits) { return emulation::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return emulation::bit_cast<uint32_t>(x); }
inline __half __ushort_as_half(uint16_t bits) { return emulation::bit_cast<__half>(bits); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= uint32_t(bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

using __nv_bfloat16 = emulation::Bfloat16;

struct alignas(4) __half2 {
  __half x, y;
};
struct alignas(4) __nv_bfloat162 {
  __nv_bfloat16 x, y;
};
inline __half2 __floats2half2_rn(float x, float y) { return {__half(x), __half(y)}; }
inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {__nv_bfloat16(x), __nv_bfloat16(y)};
}

// The kernels name all lanes in every mask.

inline unsigned lane_index() { return threadIdx.x % emulation::kLanes; }

inline void __syncwarp() { emulation::exchange("__syncwarp", nullptr, 0); }

template <class T>
T __shfl_sync(uint32_t, T value, unsigned lane) {
  return emulation::offered<T>(
      emulation::exchange("a shuffle", &value, sizeof value)[lane % emulation::kLanes]);
}
template <class T>
T __shfl_xor_sync(uint32_t mask, T value, unsigned bits) {
  return __shfl_sync(mask, value, lane_index() ^ bits);
}
template <class T>
T __shfl_down_sync(uint32_t mask, T value, unsigned lanes) {
  return __shfl_sync(mask, value,
                     lane_index() + (lane_index() + lanes < emulation::kLanes) * lanes);
}

inline uint32_t largest_offer(const emulation::Offer* offers) {
  uint32_t largest = 0;
  for (unsigned lane = 0; lane < emulation::kLanes; ++lane) largest = max(largest, offers[lane][0]);
  return largest;
}
inline uint32_t __reduce_max_sync(uint32_t, uint32_t value) {
  return largest_offer(emulation::exchange("a reduction", &value, sizeof value));
}
inline bool __any_sync(uint32_t, uint32_t value) {
  return largest_offer(emulation::exchange("a vote", &value, sizeof value, /*in_poll=*/true));
}
