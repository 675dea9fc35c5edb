// What comes from an exponential, for vectors, good to a few units in the last place at every size
// of argument. All keep NaN, and reach their limits exactly.
#pragma once

#include "cpu/kernels/simd.h"

namespace jaxrnn::cpu::JAXRNN_ISA {

constexpr double kLn2 = 0.693147180559945309;

template <class V>
struct Sloped {
  V value, slope;
};

template <class T>
struct ExpLimits;

// exp(kLargest) is finite, and its reciprocal is subnormal.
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
  // A closed gate is exactly zero, also where subnormal numbers are not flushed.
  static JAXRNN_INLINE V sigmoid(V x) {
    return (x < -Limits::kLargest ? V{} : splat<V>(T(1))) / exp_plus(-x, 1);
  }

  static JAXRNN_INLINE V tanh(V x) {
    const V e = exp_plus(x + x, -1, Limits::kLargest / 2);
    return e / (e + 2);
  }

  static JAXRNN_INLINE Sloped<V> sigmoid_and_complement(V x) {
    const V e = split(at_least(-magnitude(x), -Limits::kLargest)).exp();
    const V large = 1 / (1 + e), small = e * large;
    return {x < 0 ? small : large, x < 0 ? large : small};
  }

  static JAXRNN_INLINE Sloped<V> tanh_and_slope(V x) {
    const Split s = split(at_least(-2 * magnitude(x), -Limits::kLargest));
    const V e = s.exp(), share = 1 / (1 + e);
    return {with_sign(((1 - s.power) - s.power * s.rest) * share, x), 4 * e * (share * share)};
  }

  // The largest results are computed at half their size, since their power of two is not finite.
  static JAXRNN_INLINE V exp(V x) { return split_any(x).exp() * scale(x); }

  static JAXRNN_INLINE V expm1(V x) {
    const Split s = split_any(x);
    return (s.power * s.rest + (s.power - (x > 1 ? splat<V>(T(0.5)) : splat<V>(T(1))))) * scale(x);
  }

 private:
  static constexpr T kLog2E = 1.442695040888963407;
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  static constexpr T kShift = T(3ull << (Limits::kMantissa - 1)) + Limits::kBias;

  struct Split {
    V power, rest;  // 2^n, and exp(r) - 1

    JAXRNN_INLINE V exp() const { return power * (1 + rest); }
  };

  // ln 2 comes in two parts. The first is short, so its product with n is exact.
  static JAXRNN_INLINE Split split(V x, V halvings = V{}) {
    constexpr T kHigh = 0.693359375, kLow = -2.121944400546905828e-4;
    const V shifted = x * kLog2E + kShift, n = shifted - kShift;
    const V r = (x - n * kHigh) - n * kLow;
    return {power_of(shifted - halvings), r * series<0, 16>(r)};
  }

  static JAXRNN_INLINE Split split_any(V x) {
    return split(at_least(at_most(x, Limits::kLargest + 1), -Limits::kLargest), scale(x) - 1);
  }
  static JAXRNN_INLINE V scale(V x) { return x > 1 ? splat<V>(T(2)) : splat<V>(T(1)); }

  static JAXRNN_INLINE V power_of(V shifted) {
    return V(typename Limits::Bits(shifted) << Limits::kMantissa);
  }

  static JAXRNN_INLINE V at_most(V x, T limit) {
    const V high = opaque(splat<V>(limit));
    return high < x ? high : x;
  }
  static JAXRNN_INLINE V at_least(V x, T limit) {
    const V low = opaque(splat<V>(limit));
    return low > x ? low : x;
  }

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
    x = at_least(at_most(x, limit), -limit);
    const V shifted = x * kLog2E + kShift;
    const V r = x - (shifted - kShift) * T(kLn2), power = power_of(shifted);
    return (power * r) * series<0, 16>(r) + (power + offset);
  }
};

// erf(x) = -expm1(-x·P(x)), where P is the minimax fit for erf's relative error from 0 to 4.
JAXRNN_INLINE Floats erf(Floats x) {
  constexpr float kFit[] = {1.12837923f,     0.636616468f,   0.102814414f,     -0.0193217173f,
                            0.000205718359f, 0.00125174504f, -0.000381000078f, 4.07078514e-05f};
  const Floats size = magnitude(x) > 4 ? splat<Floats>(4.f) : magnitude(x);
  Floats sum{};
  JAXRNN_UNROLL for (int i = sizeof kFit / sizeof(float) - 1; i >= 0; --i) sum =
      sum * size + kFit[i];
  return with_sign(magnitude(Activations<Float32>::expm1(-size * sum)), x);
}

}  // namespace jaxrnn::cpu::JAXRNN_ISA
