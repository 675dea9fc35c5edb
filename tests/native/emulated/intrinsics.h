// The functions and types that CUDA gives a kernel, as far as the kernels use them.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "emulated/machine.h"

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace emulation {

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace emulation

// The address of dynamic shared memory starts here, as on Hopper.
constexpr uint32_t kFirstSharedAddress = 1024;
inline size_t __cvta_generic_to_shared(const void*) { return kFirstSharedAddress; }

inline void __trap() { emulation::fail("trap"); }
inline void __syncthreads() { emulation::wait_at_barrier(0, blockDim.x); }
inline float __fdividef(float a, float b) { return a / b; }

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

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= uint32_t(bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

// The kernels name all lanes in every mask.

inline unsigned lane_index() { return threadIdx.x % emulation::lanes; }

inline void __syncwarp() { emulation::exchange("__syncwarp", nullptr, 0); }

template <class T>
T __shfl_sync(uint32_t, T value, unsigned lane) {
  return emulation::offered<T>(
      emulation::exchange("a shuffle", &value, sizeof value)[lane % emulation::lanes]);
}
template <class T>
T __shfl_xor_sync(uint32_t mask, T value, unsigned bits) {
  return __shfl_sync(mask, value, lane_index() ^ bits);
}
template <class T>
T __shfl_down_sync(uint32_t mask, T value, unsigned lanes) {
  return __shfl_sync(mask, value, lane_index() + (lane_index() + lanes < emulation::lanes) * lanes);
}

inline uint32_t largest_offer(const emulation::Offer* offers) {
  uint32_t largest = 0;
  for (unsigned lane = 0; lane < emulation::lanes; ++lane) largest = max(largest, offers[lane][0]);
  return largest;
}
inline uint32_t __reduce_max_sync(uint32_t, uint32_t value) {
  return largest_offer(emulation::exchange("a reduction", &value, sizeof value));
}
inline int __reduce_add_sync(uint32_t, int value) {
  const emulation::Offer* offers = emulation::exchange("a sum", &value, sizeof value);
  int sum = 0;
  for (unsigned lane = 0; lane < emulation::lanes; ++lane) sum += offers[lane][0];
  return sum;
}
inline uint32_t __ballot_sync(uint32_t, uint32_t value) {
  const emulation::Offer* offers = emulation::exchange("a ballot", &value, sizeof value);
  uint32_t votes = 0;
  for (unsigned lane = 0; lane < emulation::lanes; ++lane)
    votes |= uint32_t{offers[lane][0] != 0} << lane;
  return votes;
}
inline bool __any_sync(uint32_t, uint32_t value) {
  return largest_offer(emulation::exchange("a vote", &value, sizeof value, /*in_poll=*/true));
}
