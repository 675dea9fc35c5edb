// What the text of a row kernel is made of: `op_x` does to single numbers what JAX's primitive `x`
// does. Numbers of 16 bits are held as float, and the text rounds them.
//
// The text may compute one value in two places and compare the two, as the gradient of a maximum
// does. So the compiler may not fuse a product into a sum by itself: the text says where to.
#pragma once

#include "gpu/vendor.h"

#define JAXRNN_INLINE __device__ __forceinline__

namespace jaxrnn::gpu::rows {

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;
};

template <class T>
constexpr bool kIsFloat = std::is_same_v<T, float> || std::is_same_v<T, double>;
template <class T>
constexpr bool kIsComplex = std::is_same_v<T, Complex<float>> || std::is_same_v<T, Complex<double>>;
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
// Integers wrap, so their arithmetic is done in this type.
template <class T>
using Unsigned = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// Functions of <math.h>.

#define JAXRNN_UNARY(name, function)                                  \
  JAXRNN_INLINE float op_##name(float x) { return ::function##f(x); } \
  JAXRNN_INLINE double op_##name(double x) { return ::function(x); }
#define JAXRNN_BINARY(name, function)                                             \
  JAXRNN_INLINE float op_##name(float a, float b) { return ::function##f(a, b); } \
  JAXRNN_INLINE double op_##name(double a, double b) { return ::function(a, b); }
#define JAXRNN_SAME(name) JAXRNN_UNARY(name, name)
// clang-format off
JAXRNN_SAME(acos) JAXRNN_SAME(acosh) JAXRNN_SAME(asin) JAXRNN_SAME(asinh) JAXRNN_SAME(atan)
JAXRNN_SAME(atanh) JAXRNN_SAME(cbrt) JAXRNN_SAME(ceil) JAXRNN_SAME(cos) JAXRNN_SAME(cosh)
JAXRNN_SAME(erf) JAXRNN_SAME(erfc) JAXRNN_SAME(exp) JAXRNN_SAME(exp2) JAXRNN_SAME(expm1)
JAXRNN_SAME(floor) JAXRNN_SAME(lgamma) JAXRNN_SAME(log) JAXRNN_SAME(log1p) JAXRNN_SAME(log2)
JAXRNN_SAME(rint) JAXRNN_SAME(round) JAXRNN_SAME(sin) JAXRNN_SAME(sinh) JAXRNN_SAME(sqrt)
JAXRNN_SAME(tan) JAXRNN_SAME(tanh) JAXRNN_UNARY(abs, fabs)
JAXRNN_BINARY(atan2, atan2) JAXRNN_BINARY(hypot, hypot) JAXRNN_BINARY(pow, pow)
JAXRNN_BINARY(rem, fmod)
#undef JAXRNN_SAME
#undef JAXRNN_BINARY
#undef JAXRNN_UNARY

JAXRNN_INLINE float op_fma(float a, float b, float c) { return ::fmaf(a, b, c); }
// clang-format on
JAXRNN_INLINE double op_fma(double a, double b, double c) { return ::fma(a, b, c); }

// Arithmetic on real numbers and integers.

template <class T>
JAXRNN_INLINE T op_add(T a, T b) {
  if constexpr (kIsFloat<T>)
    return a + b;
  else
    return T(Unsigned<T>(a) + Unsigned<T>(b));
}
template <class T>
JAXRNN_INLINE T op_sub(T a, T b) {
  if constexpr (kIsFloat<T>)
    return a - b;
  else
    return T(Unsigned<T>(a) - Unsigned<T>(b));
}
template <class T>
JAXRNN_INLINE T op_neg(T x) {
  if constexpr (kIsFloat<T>)
    return -x;
  else
    return op_sub(T(0), x);
}
template <class T>
JAXRNN_INLINE T op_mul(T a, T b) {
  if constexpr (kIsFloat<T>)
    return rounded_product(a, b);
  else
    return T(Unsigned<T>(a) * Unsigned<T>(b));
}

// As in XLA, an integer divided by zero has all bits set, and leaves itself as the remainder.
template <class T>
JAXRNN_INLINE T op_div(T a, T b) {
  if constexpr (kIsFloat<T>)
    return a / b;
  else
    return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? op_neg(a) : T(a / b);
}
template <class T>
JAXRNN_INLINE T op_rem(T a, T b) {
  return b == 0 ? a : kIsSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

// NaN if either is.
template <class T>
JAXRNN_INLINE T op_max(T a, T b) {
  return (a > b) | (a != a) ? a : b;
}
template <class T>
JAXRNN_INLINE T op_min(T a, T b) {
  return (a < b) | (a != a) ? a : b;
}

#if JAXRNN_PTX_ARCH
// Nor may it fuse the last product of a library's function.
JAXRNN_INLINE float op_add(float a, float b) { return __fadd_rn(a, b); }
JAXRNN_INLINE float op_sub(float a, float b) { return __fsub_rn(a, b); }
JAXRNN_INLINE double op_add(double a, double b) { return __dadd_rn(a, b); }
JAXRNN_INLINE double op_sub(double a, double b) { return __dsub_rn(a, b); }

// XLA's own division: within two units in the last place over the whole range, with no branch.
JAXRNN_INLINE float op_div(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}
#endif
#if JAXRNN_PTX_ARCH >= 800
JAXRNN_INLINE float op_max(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}
JAXRNN_INLINE float op_min(float a, float b) {
  float smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
  return smaller;
}
#endif

// For each element of a matrix, where `op_exp` would be most of a step. The product's rounding
// gives a relative error of |x| units in the last place, and a subnormal result becomes zero.
JAXRNN_INLINE float op_quick_exp(float x) {
#if JAXRNN_PTX_ARCH
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(op_mul(x, 1.442695041f)));
  return power;
#else
  return op_exp(x);
#endif
}

template <class T>
JAXRNN_INLINE T op_abs(T x) {
  return x < T(0) ? op_neg(x) : x;
}
template <class T>
JAXRNN_INLINE T op_sign(T x) {
  return x > T(0) ? T(1) : x < T(0) ? T(-1) : x;
}
template <class T>
JAXRNN_INLINE T op_rsqrt(T x) {
  return op_div(T(1), op_sqrt(x));
}
template <class T>
JAXRNN_INLINE T op_logistic(T x) {
  return op_div(T(1), T(1) + op_exp(-x));
}
template <class T>
JAXRNN_INLINE bool op_is_finite(T x) {
  return op_abs(x) < T(bits_as<float>(0x7f800000u));
}

#define JAXRNN_OPERATOR(Result, name, symbol) \
  template <class T>                          \
  JAXRNN_INLINE Result op_##name(T a, T b) {  \
    return Result(a symbol b);                \
  }
// clang-format off
JAXRNN_OPERATOR(bool, eq, ==) JAXRNN_OPERATOR(bool, ne, !=) JAXRNN_OPERATOR(bool, lt, <)
JAXRNN_OPERATOR(bool, le, <=) JAXRNN_OPERATOR(bool, gt, >) JAXRNN_OPERATOR(bool, ge, >=)
JAXRNN_OPERATOR(T, and, &) JAXRNN_OPERATOR(T, or, |) JAXRNN_OPERATOR(T, xor, ^)
#undef JAXRNN_OPERATOR

JAXRNN_INLINE bool op_not(bool x) { return !x; }
// clang-format on
template <class T>
JAXRNN_INLINE T op_not(T x) {
  return T(~x);
}

// A shift by the type's width or more moves every bit out.
template <class T>
JAXRNN_INLINE T op_shift_left(T x, T by) {
  return Unsigned<T>(by) < 8 * sizeof(T) ? T(Unsigned<T>(x) << by) : T(0);
}
template <class T>
JAXRNN_INLINE T op_shift_right_logical(T x, T by) {
  constexpr Unsigned<T> kOwnBits = ~Unsigned<T>(0) >> 8 * (sizeof(Unsigned<T>) - sizeof(T));
  return Unsigned<T>(by) < 8 * sizeof(T) ? T((Unsigned<T>(x) & kOwnBits) >> by) : T(0);
}
template <class T>
JAXRNN_INLINE T op_shift_right_arithmetic(T x, T by) {
  const bool negative = Unsigned<T>(x) >> (8 * sizeof(T) - 1) & 1;
  return negative ? op_not(op_shift_right_logical(op_not(x), by)) : op_shift_right_logical(x, by);
}

// Complex numbers.

#define JAXRNN_COMPLEX(Result) \
  template <class T>           \
  JAXRNN_INLINE Result
// clang-format off
JAXRNN_COMPLEX(Complex<T>) op_complex(T re, T im) { return {re, im}; }
JAXRNN_COMPLEX(T) op_real(Complex<T> z) { return z.re; }
JAXRNN_COMPLEX(T) op_imag(Complex<T> z) { return z.im; }
JAXRNN_COMPLEX(T) op_abs(Complex<T> z) { return op_hypot(z.re, z.im); }
JAXRNN_COMPLEX(Complex<T>) op_conj(Complex<T> z) { return {z.re, -z.im}; }
JAXRNN_COMPLEX(Complex<T>) op_neg(Complex<T> z) { return {-z.re, -z.im}; }
JAXRNN_COMPLEX(Complex<T>) op_add(Complex<T> a, Complex<T> b) { return {a.re + b.re, a.im + b.im}; }
JAXRNN_COMPLEX(Complex<T>) op_sub(Complex<T> a, Complex<T> b) { return {a.re - b.re, a.im - b.im}; }
JAXRNN_COMPLEX(bool) op_eq(Complex<T> a, Complex<T> b) { return (a.re == b.re) & (a.im == b.im); }
JAXRNN_COMPLEX(bool) op_ne(Complex<T> a, Complex<T> b) { return !op_eq(a, b); }
JAXRNN_COMPLEX(Complex<T>) op_log(Complex<T> z) { return {op_log(op_abs(z)), op_atan2(z.im, z.re)}; }
JAXRNN_COMPLEX(Complex<T>) op_mul(Complex<T> a, Complex<T> b) {
  return {op_fma(a.re, b.re, -op_mul(a.im, b.im)), op_fma(a.re, b.im, op_mul(a.im, b.re))};
}
// Smith's method, which squares no part of the divisor.
JAXRNN_COMPLEX(Complex<T>) op_div(Complex<T> a, Complex<T> b) {
  if (op_abs(b.re) < op_abs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
  const T ratio = op_div(b.im, b.re), scale = op_fma(b.im, ratio, b.re);
  return {op_div(op_fma(a.im, ratio, a.re), scale), op_div(op_fma(-a.re, ratio, a.im), scale)};
}
// Where e^re overflows, its product with a small cosine or sine may not.
JAXRNN_COMPLEX(Complex<T>) op_exp(Complex<T> z) {
  const bool is_large = z.re > T(80);
  const T first = op_exp(is_large ? z.re / 2 : z.re), second = is_large ? first : T(1);
  return {op_mul(op_mul(first, op_cos(z.im)), second),
          z.im == 0 ? z.im : op_mul(op_mul(first, op_sin(z.im)), second)};
}
#undef JAXRNN_COMPLEX

// Conversions.

// A float that an integer cannot hold becomes the nearest that it can, and NaN becomes 0.
template <class To, class From>
// clang-format on
JAXRNN_INLINE To convert(From x) {
  if constexpr (kIsComplex<To> && kIsComplex<From>) {
    return {decltype(To::re)(x.re), decltype(To::re)(x.im)};
  } else if constexpr (kIsComplex<To>) {
    return {decltype(To::re)(x), 0};
  } else if constexpr (kIsComplex<From>) {
    return std::is_same_v<To, bool> ? To(x.re != 0 || x.im != 0) : convert<To>(x.re);
  } else if constexpr (kIsFloat<From> && !kIsFloat<To> && !std::is_same_v<To, bool>) {
    constexpr To kLargest = To(~uint64_t{0} >> (64 - 8 * sizeof(To) + kIsSigned<To>));
    constexpr To kLeast = To(~kLargest);
    return x >= From(kLargest) ? kLargest : x <= From(kLeast) ? kLeast : x == x ? To(x) : To(0);
  } else {
    return To(x);
  }
}

template <class Narrow>
JAXRNN_INLINE float rounded(float x) {
#if JAXRNN_PTX_ARCH >= 800
  // The instruction for a pair is the faster one, and with a zero below it the result is a float.
  if constexpr (std::is_same_v<Narrow, Bfloat16>) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
    return bits_as<float>(pair);
  }
#endif
  return to_float(from_float<Narrow>(x));
}

// Memory.

// Neighbouring numbers that one instruction moves.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Run {
  T of[kCount];
};

// The compiler would split a run, and put a load off until just before its use. It leaves these
// instructions whole, and on their side of a barrier.
template <int kCount, class T>
JAXRNN_INLINE Run<T, kCount> load_run(const T* from) {
  using Result = Run<T, kCount>;
#if JAXRNN_PTX_ARCH
  if constexpr (sizeof(Result) == 16) {
    uint4 w;
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.x), "=r"(w.y), "=r"(w.z), "=r"(w.w)
                 : "l"(from));
    return bits_as<Result>(w);
  } else if constexpr (sizeof(Result) == 8) {
    uint64_t word;
    asm volatile("ld.global.b64 %0, [%1];" : "=l"(word) : "l"(from));
    return bits_as<Result>(word);
  } else if constexpr (sizeof(Result) == 4) {
    uint32_t word;
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(word) : "l"(from));
    return bits_as<Result>(word);
  } else if constexpr (sizeof(Result) == 2) {
    unsigned short word;
    asm volatile("ld.global.b16 %0, [%1];" : "=h"(word) : "l"(from));
    return bits_as<Result>(word);
  } else
#endif
    return *reinterpret_cast<const Result*>(from);
}

template <int kCount, class T>
JAXRNN_INLINE void store_run(T* to, Run<T, kCount> run) {
#if JAXRNN_PTX_ARCH
  if constexpr (sizeof run == 16) {
    const auto w = bits_as<uint4>(run);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "r"(w.x), "r"(w.y), "r"(w.z), "r"(w.w));
  } else if constexpr (sizeof run == 8) {
    asm volatile("st.global.b64 [%0], %1;" : : "l"(to), "l"(bits_as<uint64_t>(run)));
  } else
#endif
    *reinterpret_cast<Run<T, kCount>*>(to) = run;
}

// Indices.

template <class T>
JAXRNN_INLINE bool is_within(T index, int last) {
  return uint64_t(index) <= uint64_t(last);
}
template <class T>
JAXRNN_INLINE int clamped(T index, int last) {
  return index < T(0) ? 0 : is_within(index, last) ? int(index) : last;
}

// The value of the lane whose number differs from this one's in the bits of `mask`, below 32.
template <class T>
JAXRNN_INLINE T shuffled(T x, int mask) {
  if constexpr (kIsComplex<T>) {
    return {shuffled(x.re, mask), shuffled(x.im, mask)};
  } else if constexpr (sizeof(T) == 8) {
    const auto bits = bits_as<uint64_t>(x);
    const uint64_t high = shuffled(uint32_t(bits >> 32), mask);
    return bits_as<T>(high << 32 | shuffled(uint32_t(bits), mask));
  } else if constexpr (sizeof(T) < 4) {
    return T(shuffled(int(x), mask));
  } else {
#if defined(JAXRNN_ROCM)
    const int lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
    return bits_as<T>(__builtin_amdgcn_ds_bpermute((lane ^ mask) << 2, bits_as<int>(x)));
#else
    return __shfl_xor_sync(~0u, x, mask);
#endif
  }
}

}  // namespace jaxrnn::gpu::rows
