// Arithmetic on powers of two that may lie far outside float32's range.
#pragma once

#include "gpu/tensor/basics.cuh"
#include "gpu/to_half/call.h"

namespace jaxrnn::gpu {

constexpr int kTopExponent = 14;  // of the largest float16 in a row
constexpr float kLeastSharp = 0x1p-14f, kLeastHalf = 0x1p-24f, kLargestFloat = 0x1.fffffep127f;

JAXRNN_DEVICE float two_to(int n) { return bits_as<float>((n + 127) << 23); }

// x · 2^n. It is exact unless the result is no normal number.
JAXRNN_DEVICE float times_two_to(float x, int n) {
  const int clamped = min(max(n, -252), 252), half = clamped >> 1;
  return x * two_to(half) * two_to(clamped - half);
}

// The e with 2^e <= |x| < 2^(e + 1), for a normal x. It is -127 below those, and 128 above.
JAXRNN_DEVICE int exponent_of(float x) { return (bits_as<int>(x) >> 23 & 255) - 127; }

// Whether a sum of exponents had no kNoExponent among its terms.
JAXRNN_DEVICE bool is_exponent(int sum) { return sum > kNoExponent / 2; }

}  // namespace jaxrnn::gpu
