// The functions of a cell in the portable kernels, at two accuracies.
#pragma once

#include "gpu/cell.cuh"

namespace jaxrnn::gpu::portable {

// Good to a few units in the last place.
struct ExactMath : CommonMath {
  static __device__ __forceinline__ float tanh(float x) { return ::tanhf(x); }
  static __device__ __forceinline__ double tanh(double x) { return ::tanh(x); }
  static __device__ __forceinline__ float exp(float x) { return ::expf(x); }
  static __device__ __forceinline__ double exp(double x) { return ::exp(x); }
  static __device__ __forceinline__ float sqrt(float x) { return ::sqrtf(x); }
  static __device__ __forceinline__ double sqrt(double x) { return ::sqrt(x); }
  template <class V>
  static __device__ __forceinline__ V divide(V a, V b) {
    return a / b;
  }

  // A sigmoid and its complement share one exponential.
  template <class V>
  static __device__ __forceinline__ V sigmoid(V x) {
    const V e = exp(-abs(x));
    return multiply<V>(x < 0 ? e : 1, reciprocal(1 + e));
  }
  template <class V>
  static __device__ __forceinline__ V complement(V x) {
    const V e = exp(-abs(x));
    return multiply<V>(x > 0 ? e : 1, reciprocal(1 + e));
  }
  template <class V>
  static __device__ __forceinline__ V tanh_slope(V x) {
    return 4 * sigmoid(x + x) * complement(x + x);
  }

 private:
  // One Newton step removes the fast reciprocal's bias, which a forget gate would compound over
  // the steps. A true division would do too, but its branch keeps the gates from overlapping.
  static __device__ __forceinline__ float reciprocal(float x) {
    const float guess = __fdividef(1, x);
    return ::fmaf(guess, ::fmaf(-x, guess, 1), guess);
  }
  static __device__ __forceinline__ double reciprocal(double x) { return 1 / x; }
};

// For 16-bit types: good to a few parts in a million, with no branch. Results that would be
// subnormal are zeros.
struct QuickMath : ExactMath {
  static __device__ __forceinline__ float exp(float x) {
    return approximate_exp2(1.442695041f * x);
  }
  static __device__ __forceinline__ float sigmoid(float x) {
    return approximate_reciprocal(1 + exp(-x));
  }
  static __device__ __forceinline__ float complement(float x) { return sigmoid(-x); }

  // Near zero, 1 - e would cancel, so the series takes over.
  static __device__ __forceinline__ float tanh(float x) {
    const float e = decay(x), large = multiply(1 - e, approximate_reciprocal(1 + e));
    const float small = multiply(x, multiply_add(multiply(x, x), -1.0f / 3, 1.0f));
    return abs(x) < 0.0625f ? small : ::copysignf(large, x);
  }
  static __device__ __forceinline__ float tanh_slope(float x) {
    const float e = decay(x), r = approximate_reciprocal(0.5f * e + 0.5f);
    return multiply(e * r, r);
  }

 private:
  static __device__ __forceinline__ float decay(float x) {  // exp(-2 |x|)
    return approximate_exp2(-2.885390082f * abs(x));
  }
};

}  // namespace jaxrnn::gpu::portable
