// The only switch between CUDA and HIP in device code. It needs none of their headers.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(JAXRNN_EMULATED)
#include "emulated/vendor.h"  // the language, and the functions of the next section
#endif

namespace jaxrnn::gpu {

#if !defined(JAXRNN_EMULATED)

// The block's dynamic shared memory, aligned to 16 bytes.
__device__ __forceinline__ void* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return dynamic_shared;
}

// One indivisible word, read or written where every block of the device sees it.
__device__ __forceinline__ uint64_t load_word(const uint64_t* address) {
#if defined(JAXRNN_ROCM)
  return __hip_atomic_load(address, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#elif __CUDA_ARCH__ < 700
  return *static_cast<const volatile uint64_t*>(address);
#else
  uint64_t word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
#endif
}

__device__ __forceinline__ void store_word(uint64_t* address, uint64_t word) {
#if defined(JAXRNN_ROCM)
  __hip_atomic_store(address, word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#elif __CUDA_ARCH__ < 700
  *static_cast<volatile uint64_t*>(address) = word;
#else
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" : : "l"(address), "l"(word) : "memory");
#endif
}

// Half of such a word, which `load_word` sees whole or not at all.
__device__ __forceinline__ void store_half_word(uint32_t* address, uint32_t half) {
#if defined(JAXRNN_ROCM)
  __hip_atomic_store(address, half, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
#elif __CUDA_ARCH__ < 700
  *static_cast<volatile uint32_t*>(address) = half;
#else
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" : : "l"(address), "r"(half) : "memory");
#endif
}

// One instruction each, good to about the last bit. They take subnormal numbers for zeros.
__device__ __forceinline__ float approximate_exp2(float x) {
#if defined(JAXRNN_ROCM)
  return __builtin_amdgcn_exp2f(x);
#else
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

__device__ __forceinline__ float approximate_reciprocal(float x) {
#if defined(JAXRNN_ROCM)
  return __builtin_amdgcn_rcpf(x);
#else
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

// Ends the launch with an error.
__device__ __forceinline__ void abort_launch() {
#if defined(JAXRNN_ROCM)
  __builtin_trap();
#else
  __trap();
#endif
}

#endif

// What a thread moves in one access. HIP's uint4 is a struct, of which arrays go to scratch memory.
#if defined(JAXRNN_ROCM)
using SixteenBytes = uint32_t __attribute__((ext_vector_type(4)));
#else
using SixteenBytes = uint4;
#endif

// Numbers of 16 bits are only stored. Arithmetic is in float.
struct Half {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};

#if defined(JAXRNN_EMULATED) || defined(JAXRNN_ROCM)
#define JAXRNN_PTX_ARCH 0
#else
#define JAXRNN_PTX_ARCH __CUDA_ARCH__
#endif

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// A barrier of the block that orders only shared memory. On AMD's RDNA, __syncthreads would also
// wait for every load and store of global memory, and so for the inputs that were fetched ahead.
__device__ __forceinline__ void shared_barrier() {
#if defined(JAXRNN_ROCM)
#if defined(__GFX12__)
  asm volatile("s_wait_dscnt 0" ::: "memory");
#else
  asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#endif
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
#else
  __syncthreads();
#endif
}

// x, computed here and now. A compiler that is short of registers would otherwise compute a time
// loop's addresses anew in every step, on the path from one state to the next.
template <class T>
__device__ __forceinline__ T precomputed(T x) {
#if defined(JAXRNN_ROCM)
  asm volatile("" : "+v"(x));
#elif !defined(JAXRNN_EMULATED)
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(x));
  } else if constexpr (std::is_same_v<T, float>) {
    asm volatile("" : "+f"(x));
  } else {
    asm volatile("" : "+r"(x));
  }
#endif
  return x;
}

// a · b, which the compiler may not fuse into a sum.
template <class V>
__device__ __forceinline__ V rounded_product(V a, V b) {
#if JAXRNN_PTX_ARCH
  if constexpr (sizeof(V) == 4) {
    return __fmul_rn(a, b);
  } else {
    return __dmul_rn(a, b);
  }
#else
#if defined(__clang__)
#pragma clang fp contract(off)
#endif
  return a * b;
#endif
}

// Widens a 16-bit number. float and double stay as they are.
template <class T>
__device__ __forceinline__ auto to_float(T x) {
  if constexpr (std::is_same_v<T, Half>) {
#if JAXRNN_PTX_ARCH
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
#else
    return static_cast<float>(bits_as<_Float16>(x.bits));
#endif
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return bits_as<float>(uint32_t{x.bits} << 16);
  } else {
    return x;
  }
}

// Rounds to the nearest T, ties to even.
template <class T, class Wide>
__device__ __forceinline__ T from_float(Wide x) {
  [[maybe_unused]] const float single = static_cast<float>(x);
  if constexpr (std::is_same_v<T, Half>) {
#if JAXRNN_PTX_ARCH
    T narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(single));
    return narrow;
#else
    return {bits_as<uint16_t>(static_cast<_Float16>(single))};
#endif
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
#if JAXRNN_PTX_ARCH >= 800
    T narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(single));
    return narrow;
#else
    const auto word = bits_as<uint32_t>(single);
    const uint32_t rounded = (word + 0x7fff + (word >> 16 & 1)) >> 16;
    return {static_cast<uint16_t>(single == single ? rounded : 0x7fff)};
#endif
  } else {
    return static_cast<T>(x);
  }
}

// Rounds two numbers into one word of Half or Bfloat16.
template <class Real>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  static_assert(sizeof(Real) == 2);
#if JAXRNN_PTX_ARCH >= 800
  uint32_t pair;
  if constexpr (std::is_same_v<Real, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return from_float<Real>(low).bits | uint32_t{from_float<Real>(high).bits} << 16;
#endif
}

}  // namespace jaxrnn::gpu
