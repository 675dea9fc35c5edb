// The little of the standard library that kernels use. The run-time compilers have none of it, so
// this stands in for <algorithm>, <cstdint>, <cstring>, <iterator> and <type_traits>.
#pragma once

// Some releases of hipRTC have declared these already, as other types of the same size.
#if defined(JAXRNN_ROCM)
#define int64_t jaxrnn_int64_t
#define uint64_t jaxrnn_uint64_t
#define uintptr_t jaxrnn_uintptr_t
#endif

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned uint32_t;
typedef unsigned long uint64_t;
typedef unsigned long uintptr_t;

#define INT32_MAX 0x7fffffff
#define INT64_MAX 0x7fffffffffffffffL

namespace std {

template <class A, class B>
inline constexpr bool is_same_v = false;
template <class A>
inline constexpr bool is_same_v<A, A> = true;

template <bool kFirst, class A, class B>
struct Either {
  using type = A;
};
template <class A, class B>
struct Either<false, A, B> {
  using type = B;
};
template <bool kFirst, class A, class B>
using conditional_t = typename Either<kFirst, A, B>::type;

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T, unsigned long kCount>
constexpr unsigned long size(const T (&)[kCount]) {
  return kCount;
}

#if defined(JAXRNN_ROCM)
__device__ __forceinline__ void* memcpy(void* to, const void* from, unsigned long bytes) {
  return __builtin_memcpy(to, from, bytes);
}
#else
using ::memcpy;
#endif

}  // namespace std
