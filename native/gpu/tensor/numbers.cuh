// How each dtype computes on the tensor cores: its operand, its activations and its scales.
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
    return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  } else {
    return __uint_as_float(sizeof(Real) == 2 ? bits << 16 : bits);
  }
}

template <class To, class From>
JAXRNN_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Rounds two numbers into one word.
template <class Operand>
JAXRNN_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<Operand, Half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

JAXRNN_DEVICE Packet pack_floats(float x, float y, float z, float w) {
  return {__float_as_uint(x), __float_as_uint(y), __float_as_uint(z), __float_as_uint(w)};
}

JAXRNN_DEVICE uint32_t word_of(const Packet& p, int i) {
  return i == 0 ? p.x : i == 1 ? p.y : i == 2 ? p.z : p.w;
}

template <bool kPrecise>
struct Activations {
  static JAXRNN_DEVICE float tanh(float x) { return approximate_tanh(x); }

  // A gate's error compounds over every step that it stays open. Only bfloat16's forward pass can
  // afford that of tanh.
  static JAXRNN_DEVICE float sigmoid(float x) {
    if constexpr (!kPrecise) {
      return 0.5f * approximate_tanh(0.5f * x) + 0.5f;
    } else {
      return approximate_reciprocal(1 + approximate_exp2(-1.442695041f * x));
    }
  }
};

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

// x, or 0 if `mask` is. Unlike a product with 0, this drops NaN.
JAXRNN_DEVICE float masked(float x, uint32_t mask) {
  return __uint_as_float(__float_as_uint(x) & mask);
}

// Orders like |x|, with NaN above everything.
JAXRNN_DEVICE uint32_t magnitude(float x) { return __float_as_uint(x) & 0x7fffffff; }

// The power of two that brings a magnitude just under 2^15, and so inside float16.
class Scale {
 public:
  Scale() = default;
  JAXRNN_DEVICE explicit Scale(uint32_t largest) : exponent_(max(largest & kMask, 15u << 23)) {}

  static JAXRNN_DEVICE Scale unit() { return Scale(magnitude(1.f)); }

  JAXRNN_DEVICE Scale at_least_unit() const { return Scale(max(exponent_, magnitude(1.f))); }
  JAXRNN_DEVICE float apply() const { return __uint_as_float((268u << 23) - exponent_); }
  JAXRNN_DEVICE float undo() const { return __uint_as_float(exponent_ - (14u << 23)); }

 private:
  static constexpr uint32_t kMask = 0x7f800000;
  uint32_t exponent_;
};

// The largest value among each aligned run of kLanes lanes.
template <int kLanes>
JAXRNN_DEVICE uint32_t largest_of_lanes(uint32_t value) {
  if constexpr (kLanes == 32) {
    return __reduce_max_sync(kAllLanes, value);
  } else if constexpr (kLanes == 8) {
    for_each<3>([&](int i) { value = max(value, __shfl_xor_sync(kAllLanes, value, 1 << i)); });
    return value;
  } else {
    static_assert(kLanes == 16);
    const bool upper = threadIdx.x & 16;
    const uint32_t low = __reduce_max_sync(kAllLanes, upper ? 0 : value);
    const uint32_t high = __reduce_max_sync(kAllLanes, upper ? value : 0);
    return upper ? high : low;
  }
}

}  // namespace jaxrnn::gpu
