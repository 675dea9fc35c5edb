// sigmoid and tanh for vectors, good to a few units in the last place at every size of argument.
// They keep NaN, and reach 0 and ±1 exactly.
#pragma once

#include "cpu/kernels/simd.h"

namespace jaxrnn::cpu::JAXRNN_ISA {

template <class T>
struct ExpLimits;

// exp(kLargest) is finite, and its reciprocal is subnormal, which the time loops flush to zero.
template <>
struct ExpLimits<float> {
  using Bits = Words;
  static constexpr int kMantissa = 23, kBias = 127, kTerms = 7;
  static constexpr float kLargest = 88;
};

template <>
struct ExpLimits<double> {
  using Bits = LongWords;
  static constexpr int kMantissa = 52, kBias = 1023, kTerms = 13;
  static constexpr double kLargest = 709;
};

template <class Acc>
class Activations {
  using T = typename Acc::Scalar;
  using V = typename Acc::Vector;
  using Limits = ExpLimits<T>;

 public:
  static JAXRNN_INLINE V sigmoid(V x) { return 1 / exp_plus(-x, 1); }

  static JAXRNN_INLINE V tanh(V x) {
    const V e = exp_plus(x + x, -1, Limits::kLargest / 2);
    return e / (e + 2);
  }

 private:
  // The terms of (exp(r) - 1) / r from r^kFrom on, over r^kFrom: at most kCount, a power of two.
  // Halving the sum makes a shorter chain of dependent operations than Horner's rule.
  template <int kFrom, int kCount>
  static JAXRNN_INLINE V series(V r) {
    constexpr int kHalf = kCount / 2;
    if constexpr (kCount == 1) {
      constexpr T kCoefficient = 1 / factorial(kFrom + 1);
      return splat<V>(kCoefficient);
    } else if constexpr (kFrom + kHalf >= Limits::kTerms) {
      return series<kFrom, kHalf>(r);
    } else {
      V power = r;
      JAXRNN_UNROLL for (int n = 1; n < kHalf; n *= 2) power *= power;
      return series<kFrom + kHalf, kHalf>(r) * power + series<kFrom, kHalf>(r);
    }
  }

  static constexpr double factorial(int n) { return n > 1 ? n * factorial(n - 1) : 1; }

  // exp(x) + offset, as 2^n·(exp(r) - 1) + (2^n + offset). With an offset of -1 the second term
  // vanishes for small x, so nothing cancels.
  static JAXRNN_INLINE V exp_plus(V x, T offset, T limit = Limits::kLargest) {
    constexpr T kLn2 = 0.693147180559945309, kLog2E = 1.442695040888963407;
    // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
    constexpr T kShift = T(3ull << (Limits::kMantissa - 1)) + Limits::kBias;
    const V high = opaque(splat<V>(limit)), low = opaque(splat<V>(-limit));
    x = high < x ? high : x;
    x = low > x ? low : x;
    const V shifted = x * kLog2E + kShift;
    const V r = x - (shifted - kShift) * kLn2;
    const V power = V(typename Limits::Bits(shifted) << Limits::kMantissa);
    return (power * r) * series<0, 16>(r) + (power + offset);
  }
};

}  // namespace jaxrnn::cpu::JAXRNN_ISA
