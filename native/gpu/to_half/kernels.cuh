// A row waits in its threads' registers while they agree on its scale, so it is read only once.
#pragma once

#include "gpu/to_half/call.h"
#include "gpu/vendor.h"

namespace jaxrnn::gpu {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Adjacent {
  T at[kCount];
};

// The bits of its exponent; 0 for what is not finite, which stays so under any scale.
__device__ __forceinline__ uint32_t finite_exponent(float x) {
  constexpr uint32_t kAll = 0x7f800000;
  const uint32_t exponent = bits_as<uint32_t>(x) & kAll;
  return exponent == kAll ? 0 : exponent;
}

// Over each `threads` adjacent ones. The whole block calls this, once.
__device__ __forceinline__ uint32_t largest_among(int threads, uint32_t value) {
  for (int step = 1; step < min(threads, 32); step *= 2)
    value = max(value, __shfl_xor_sync(~0u, value, step));
  if (threads <= 32) return value;
  auto* of_warps = static_cast<uint32_t*>(shared_memory());
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  const int first = (threadIdx.x & -threads) / 32;
  for (int warp = 0; warp < threads / 32; ++warp) value = max(value, of_warps[first + warp]);
  return value;
}

template <int kCount>
__device__ __forceinline__ void rows_to_half(const ToHalf& a, int threads) {
  using Wide = Adjacent<float, kCount>;
  using Narrow = Adjacent<Half, kCount>;
  const int64_t row = int64_t{blockIdx.x} * (blockDim.x / threads) + threadIdx.x / threads;
  const bool exists = row < a.sets * a.rows;
  const int lane = threadIdx.x % threads, packs = exists ? a.width / kCount : 0;
  const int64_t own = exists ? row : 0;
  const Wide* input = reinterpret_cast<const Wide*>(a.input) + own * packs;
  const Wide* factors = reinterpret_cast<const Wide*>(a.factors);
  if (factors && a.sets > 1) factors += own / a.rows * packs;
  Narrow* output = static_cast<Narrow*>(a.output) + own * packs;

  Wide held[kHeldPacks];
  const auto load = [&](int first) {
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      held[k] = Wide{};
      if (first + k * threads < packs) held[k] = input[first + k * threads];
    }
    if (!factors) return;
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      if (first + k * threads >= packs) continue;
      const Wide by = factors[first + k * threads];
      for (int i = 0; i < kCount; ++i) held[k].at[i] *= by.at[i];
    }
  };

  // A longer row than the registers hold goes in pieces, and all but the last are read again.
  constexpr uint32_t kOne = 127 << 23, kTop = 14 << 23;
  const int piece = kHeldPacks * threads;
  uint32_t exponent = kTop + (1 << 23);
  int first = lane;
  for (;; first += piece) {
    load(first);
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      for (int i = 0; i < kCount; ++i) exponent = max(exponent, finite_exponent(held[k].at[i]));
    }
    if (first + piece >= packs) break;
  }
  const uint32_t scale = largest_among(threads, exponent) - kTop;
  if (exists && lane == 0) a.scales[row] = bits_as<float>(scale);
  const float inverse = bits_as<float>(2 * kOne - scale);
  for (;; load(first)) {
#pragma unroll
    for (int k = 0; k < kHeldPacks; ++k) {
      Narrow narrow;
      for (int i = 0; i < kCount; ++i) narrow.at[i] = from_float<Half>(held[k].at[i] * inverse);
      if (first + k * threads < packs) output[first + k * threads] = narrow;
    }
    if ((first -= piece) < 0) break;
  }
}

#define JAXRNN_TO_HALF_KERNEL(count)                               \
  extern "C" __global__ void __launch_bounds__(kMostRowThreads, 3) \
      to_half_##count(const ToHalfCall call) {                     \
    rows_to_half<count>(call.arrays, call.row_threads);            \
  }
JAXRNN_TO_HALF_KERNEL(1)
JAXRNN_TO_HALF_KERNEL(4)

}  // namespace jaxrnn::gpu
