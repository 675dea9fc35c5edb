// How each dtype computes on the tensor cores: its operand, its functions and its scales.
#pragma once

#include "gpu/tensor/ptx.cuh"

namespace jaxrnn::gpu {

template <class Real>
constexpr Dtype kDtypeOf = std::is_same_v<Real, Half>       ? Dtype::kFloat16
                           : std::is_same_v<Real, Bfloat16> ? Dtype::kBfloat16
                                                            : Dtype::kFloat32;

template <class Real>
using OperandOf = std::conditional_t<std::is_same_v<Real, Bfloat16>, Bfloat16, Half>;

template <class Real>
JAXRNN_DEVICE float from_bits(uint32_t bits) {
  if constexpr (std::is_same_v<Real, Half>) {
    return to_float(Half{static_cast<uint16_t>(bits)});
  } else {
    return __uint_as_float(sizeof(Real) == 2 ? bits << 16 : bits);
  }
}

JAXRNN_DEVICE Packet pack_floats(float x, float y, float z, float w) {
  return {__float_as_uint(x), __float_as_uint(y), __float_as_uint(z), __float_as_uint(w)};
}

JAXRNN_DEVICE uint32_t word_of(const Packet& p, int i) {
  return i == 0 ? p.x : i == 1 ? p.y : i == 2 ? p.z : p.w;
}

// A gate's error compounds over every step that it stays open. Only bfloat16's forward pass can
// afford that of a kRough sigmoid, which goes by way of tanh.
template <bool kRough>
struct FastMath : CommonMath {
  static JAXRNN_DEVICE float tanh(float x) { return approximate_tanh(x); }
  static JAXRNN_DEVICE float exp(float x) { return approximate_exp2(1.442695041f * x); }
  static JAXRNN_DEVICE float sqrt(float x) { return approximate_sqrt(x); }
  static JAXRNN_DEVICE float divide(float a, float b) { return approximate_quotient(a, b); }

  static JAXRNN_DEVICE float sigmoid(float x) {
    return kRough ? 0.5f * tanh(0.5f * x) + 0.5f : approximate_reciprocal(1 + decay(x));
  }
  static JAXRNN_DEVICE float complement(float x) {
    return !kRough && x > 0 ? multiply(decay(x), sigmoid(x)) : 1 - sigmoid(x);
  }
  static JAXRNN_DEVICE float tanh_slope(float x) {
    const float e = approximate_exp2(-2.885390082f * abs(x)),
                r = approximate_reciprocal(0.5f * e + 0.5f);
    return e * r * r;
  }

 private:
  static JAXRNN_DEVICE float decay(float x) { return approximate_exp2(-1.442695041f * x); }
};

template <class T>
using MathOf = FastMath<std::is_same_v<typename T::Real, Bfloat16> && T::Cell::kForgiving>;

// term(kFirst) + ... over kCount terms, as a balanced tree: a fixed order and a short chain.
template <int kCount, int kFirst = 0, class Term>
JAXRNN_DEVICE float tree_sum(Term term) {
  if constexpr (kCount == 1) {
    return term(kFirst);
  } else {
    return tree_sum<kCount / 2, kFirst>(term) +
           tree_sum<kCount - kCount / 2, kFirst + kCount / 2>(term);
  }
}

// Orders like |x|, with NaN above everything.
JAXRNN_DEVICE uint32_t magnitude(float x) { return __float_as_uint(x) & 0x7fffffff; }

constexpr uint32_t kInfinite = 0x7f800000;  // the magnitude of infinity

// The power of two that brings a magnitude just under 2^15, and so inside float16.
class Scale {
 public:
  Scale() = default;
  JAXRNN_DEVICE explicit Scale(uint32_t largest) : exponent_(max(largest & kInfinite, 15u << 23)) {}

  JAXRNN_DEVICE Scale at_least(Scale other) const { return Scale(max(exponent_, other.exponent_)); }
  JAXRNN_DEVICE uint32_t exponent() const { return exponent_ >> 23; }  // of that magnitude
  JAXRNN_DEVICE float apply() const { return __uint_as_float((268u << 23) - exponent_); }
  JAXRNN_DEVICE float undo() const { return __uint_as_float(exponent_ - (14u << 23)); }

 private:
  uint32_t exponent_;
};

// The largest value among the lanes that are on the same `side`.
JAXRNN_DEVICE uint32_t largest_of_half(uint32_t value, bool side) {
  const uint32_t low = __reduce_max_sync(kAllLanes, side ? 0 : value);
  const uint32_t high = __reduce_max_sync(kAllLanes, side ? value : 0);
  return side ? high : low;
}

// Among every fourth lane, as those that share a column of an MMA's sums.
JAXRNN_DEVICE uint32_t largest_of_column(uint32_t value) {
  for_each<3>([&](int i) { value = max(value, __shfl_xor_sync(kAllLanes, value, 4 << i)); });
  return value;
}

// Among each aligned run of kLanes lanes.
template <int kLanes>
JAXRNN_DEVICE uint32_t largest_of_lanes(uint32_t value) {
  if constexpr (kLanes == 32) {
    return __reduce_max_sync(kAllLanes, value);
  } else if constexpr (kLanes == 8) {
    for_each<3>([&](int i) { value = max(value, __shfl_xor_sync(kAllLanes, value, 1 << i)); });
    return value;
  } else {
    static_assert(kLanes == 16);
    return largest_of_half(value, threadIdx.x & 16);
  }
}

}  // namespace jaxrnn::gpu
