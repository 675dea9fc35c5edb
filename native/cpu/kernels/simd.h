// Vectors as wide as this compilation's instruction set, and moving each dtype in and out of them.
//
// This directory is compiled once for each instruction set, into the namespace JAXRNN_ISA. It must
// call nothing from outside that is not always inlined, the standard library included: the linker
// keeps one copy of a shared inline function, and might keep the one with the widest instructions.
#pragma once

#include <cstdint>

#include "plan/problem.h"

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define JAXRNN_UNROLL _Pragma("GCC unroll 16")

namespace jaxrnn::cpu::JAXRNN_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using SignedWords = int32_t __attribute__((vector_size(kVectorBytes)));
using LongWords = uint64_t __attribute__((vector_size(kVectorBytes)));
using HalfWords = uint16_t __attribute__((vector_size(kVectorBytes / 2)));

JAXRNN_INLINE Words bits_of(Floats value) { return Words(value); }
JAXRNN_INLINE LongWords bits_of(Doubles value) { return LongWords(value); }

template <class V, class T>
JAXRNN_INLINE V splat(T value) {
  return value - V{};  // subtracting zero changes no value, so it compiles to nothing
}

// GCC turns `a < b ? a : b` into x86's one-instruction minimum only if neither is a constant.
template <class V>
JAXRNN_INLINE V opaque(V value) {
#if defined(__x86_64__) && !defined(__clang__)
  asm("" : "+v"(value));
#endif
  return value;
}

template <class V>
JAXRNN_INLINE V magnitude(V value) {
  return V(Words(value) & ~Words(-V{}));
}

// `size` must not be negative.
template <class V>
JAXRNN_INLINE V with_sign(V size, V sign) {
  return V(Words(size) | (Words(sign) & Words(-V{})));
}

JAXRNN_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// A dtype. `Stored` is one value in memory, and `Raw` as many as there are lanes in a `Vector`.
template <class T, class V>
struct Native {
  using Stored = T;
  using Raw = V;
  using Scalar = T;
  using Vector = V;
  using Acc = Native;
  static constexpr int kLanes = kVectorBytes / sizeof(T);

  static JAXRNN_INLINE V widen(V raw) { return raw; }
  static JAXRNN_INLINE V narrow(V value) { return value; }
};

using Float32 = Native<float, Floats>;
using Float64 = Native<double, Doubles>;

// Both 16-bit types round to nearest even, and keep infinities and NaN.
struct Bfloat16 : Float32 {
  using Stored = uint16_t;
  using Raw = HalfWords;

  static JAXRNN_INLINE Floats widen(Raw raw) {
    return Floats(__builtin_convertvector(raw, Words) << 16);
  }
  static JAXRNN_INLINE Raw narrow(Floats value) {
    const Words bits = Words(value);
    const Words rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
    return __builtin_convertvector(rounded >> 16, Raw);
  }
};

struct Float16 : Float32 {
  using Stored = uint16_t;
  using Raw = HalfWords;
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  // A subnormal counts steps of 2^-24, and so does the mantissa of a float just above one half.
  static JAXRNN_INLINE Floats widen(Raw raw) {
    const Words bits = __builtin_convertvector(raw, Words), size = bits & 0x7fff;
    const Words subnormal = Words(Floats(size | Words(splat<Floats>(0.5f))) - 0.5f);
    const Words normal = (size << 13) + kRebias;
    const Words finite = SignedWords(size) < 0x400 ? subnormal : normal;
    return Floats((SignedWords(size) < 0x7c00 ? finite : normal + kRebias) | (bits ^ size) << 16);
  }
  static JAXRNN_INLINE Raw narrow(Floats value) {
    const Words bits = Words(value) & 0x7fffffff;
    const Floats size = Floats(bits);
    const Words subnormal = Words(size + 0.5f) & 0x7ff;
    const Words normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
    const Words finite = size < 0x1p-14f ? subnormal : normal;
    const Words beyond = size == size ? splat<Words>(0x7c00u) : splat<Words>(0x7e00u);
    const Words sign = (Words(value) ^ bits) >> 16;
    return __builtin_convertvector((size < 0x1p16f ? finite : beyond) | sign, Raw);
  }
};

// Bytes, read as 1 or 0.
template <class Acc>
struct Truth : Acc {
  using Stored = uint8_t;
  struct Raw {
    Stored lanes[Acc::kLanes];
  };

  static JAXRNN_INLINE typename Acc::Vector widen(Raw raw) {
    typename Acc::Scalar values[Acc::kLanes];
    for (int i = 0; i < Acc::kLanes; ++i) values[i] = raw.lanes[i] != 0;
    typename Acc::Vector vector;
    __builtin_memcpy(&vector, values, sizeof vector);
    return vector;
  }
};

// Only the first `count` lanes touch memory. The others load as zeros.
template <class Real>
JAXRNN_INLINE typename Real::Vector load(const void* array, int64_t index,
                                         int64_t count = Real::kLanes) {
  using Stored = typename Real::Stored;
  typename Real::Raw raw{};
  __builtin_memcpy(&raw, static_cast<const Stored*>(array) + index, count * sizeof(Stored));
  return Real::widen(raw);
}

template <class Real>
JAXRNN_INLINE void store(void* array, int64_t index, typename Real::Vector value,
                         int64_t count = Real::kLanes) {
  using Stored = typename Real::Stored;
  const typename Real::Raw raw = Real::narrow(value);
  __builtin_memcpy(static_cast<Stored*>(array) + index, &raw, count * sizeof(Stored));
}

// The index may lie past the end of the array, where arithmetic on pointers is undefined.
template <class Real>
JAXRNN_INLINE void prefetch(const void* array, int64_t index) {
  const auto address = reinterpret_cast<uintptr_t>(array) + index * sizeof(typename Real::Stored);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// Calls `body(index, count)` for each vector of `size` values. `count` is a constant in all but a
// last, partial one.
template <class Real, class Body>
JAXRNN_INLINE void for_each_vector(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + Real::kLanes <= size; index += Real::kLanes) body(index, Real::kLanes);
  if (index < size) body(index, size % Real::kLanes);
}

#define JAXRNN_INLINE_LAMBDA __attribute__((always_inline))

}  // namespace jaxrnn::cpu::JAXRNN_ISA
