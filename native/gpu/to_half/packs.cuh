// Numbers that a thread moves in one access, and their rounding to float16.
#pragma once

#include "gpu/to_half/exponents.cuh"

namespace jaxrnn::gpu {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Adjacent {
  T at[kCount];
};

// Stores pack `at` of a float16 array. `scaled` is x times powers of two, and is rounded to zero
// only where x is zero.
template <int kCount>
JAXRNN_DEVICE void store_halves(void* array, int64_t at, const float (&x)[kCount],
                                const float (&scaled)[kCount]) {
  const auto kept = [&](int i) {
    return x[i] != 0 && fabsf(scaled[i]) < kLeastHalf ? copysignf(kLeastHalf, x[i]) : scaled[i];
  };
  if constexpr (kCount == 1) {
    static_cast<Half*>(array)[at] = from_float<Half>(kept(0));
  } else {
    static_cast<uint2*>(array)[at] = {pack_pair<Half>(kept(0), kept(1)),
                                      pack_pair<Half>(kept(2), kept(3))};
  }
}

}  // namespace jaxrnn::gpu
