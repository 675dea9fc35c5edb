// log and log1p for vectors, good to a few units in the last place.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/simd.h"

namespace jaxrnn::cpu::JAXRNN_ISA {

template <class Acc>
class Logarithm {
  using T = typename Acc::Scalar;
  using V = typename Acc::Vector;
  using Limits = ExpLimits<T>;
  using Bits = typename Limits::Bits;
  static constexpr T kInfinity = __builtin_inf(), kNan = __builtin_nan("");

 public:
  static JAXRNN_INLINE V log(V x) { return checked(x, log_of_positive(x)); }

  // The second term restores what rounding 1 + x lost.
  static JAXRNN_INLINE V log1p(V x) {
    const V sum = 1 + x;
    return checked(sum, log_of_positive(sum) + (x - (sum - 1)) / sum);
  }

 private:
  static JAXRNN_INLINE V checked(V x, V logarithm) {
    const V positive = x < kInfinity ? logarithm : x;
    return x > 0 ? positive : x == 0 ? splat<V>(-kInfinity) : splat<V>(kNan);
  }

  // x = 2^n·m with m between √½ and √2, and log m = 2·atanh((m - 1) / (m + 1)).
  static JAXRNN_INLINE V log_of_positive(V x) {
    constexpr int kTerms = sizeof(T) == 4 ? 5 : 11;
    constexpr T kIntegers = T(1ull << Limits::kMantissa);  // its low bits count in ones
    const Bits one = Bits(splat<V>(T(1))), least = Bits(splat<V>(T(0.70710678118654752)));
    const Bits exponent = (Bits(x) + one - least) >> Limits::kMantissa;
    const V m = V(Bits(x) + one - (exponent << Limits::kMantissa));
    const V n = V(exponent | Bits(splat<V>(kIntegers))) - (kIntegers + Limits::kBias);
    const V s = (m - 1) / (m + 1), square = s * s;
    V sum{};
    JAXRNN_UNROLL for (int i = kTerms - 1; i >= 0; --i) sum = sum * square + T(2) / (2 * i + 1);
    return s * sum + n * T(kLn2);
  }
};

}  // namespace jaxrnn::cpu::JAXRNN_ISA
