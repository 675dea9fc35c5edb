// Every PTX instruction that the tensor-core kernels use, under a name.
#pragma once

#include <cstdint>

#include "gpu/vendor.h"

#define JAXRNN_DEVICE __device__ __forceinline__

namespace jaxrnn::gpu {

using Packet = uint4;
constexpr uint32_t kAllLanes = 0xffffffff;

JAXRNN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Read afresh, so that what is derived from it is computed again rather than kept in registers.
JAXRNN_DEVICE int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

// A value that the compiler must keep in a register. Left alone, it derives an address anew in
// every step, and with two warps to a scheduler each of those instructions delays the step.
JAXRNN_DEVICE uint32_t pinned(uint32_t value) { return __shfl_sync(kAllLanes, value, threadIdx.x % 32); }
JAXRNN_DEVICE char* pinned(const void* pointer) {
  return reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), threadIdx.x % 32));
}

template <class T>
JAXRNN_DEVICE T load_shared(uint32_t address) {
  if constexpr (sizeof(T) == 16) {
    Packet v;
    asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
    return v;
  } else {
    uint32_t v;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
    return v;
  }
}
JAXRNN_DEVICE void store_shared(uint32_t address, const Packet& v) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
JAXRNN_DEVICE void store_shared(uint32_t address, uint2 v) {
  asm volatile("st.shared.v2.b32 [%0], {%1,%2};" ::"r"(address), "r"(v.x), "r"(v.y) : "memory");
}
JAXRNN_DEVICE void store_shared(uint32_t address, uint32_t v) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(v) : "memory");
}
JAXRNN_DEVICE void store_shared(uint32_t address, uint16_t v) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(v) : "memory");
}

// d[16, 8] += a[16, 16] · b[16, 8]. With g = lane / 4 and c = lane % 4, a lane has d's rows g and
// g + 8 at columns 2c and 2c + 1.
template <class Operand>
JAXRNN_DEVICE void mma(float (&d)[4], const Packet& a, uint32_t b0, uint32_t b1) {
#define JAXRNN_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"         \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                     \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Operand, Half>) {
    JAXRNN_MMA("f16");
  } else {
    JAXRNN_MMA("bf16");
  }
#undef JAXRNN_MMA
}

// Loads 8 x 8 matrices as B operands. Lanes 8i to 8i + 7 point at the rows of matrix i.
JAXRNN_DEVICE void load_matrices(uint32_t (&b)[2], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(b[0]), "=r"(b[1])
               : "r"(address)
               : "memory");
}
JAXRNN_DEVICE void load_matrices(uint32_t (&b)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3])
               : "r"(address)
               : "memory");
}

JAXRNN_DEVICE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
JAXRNN_DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
JAXRNN_DEVICE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Global accesses take their condition with them. Behind a branch, they could not be scheduled
// between the MMAs.
#define JAXRNN_IF(operand, instruction) "{.reg .pred p; setp.ne.u32 p, " operand ", 0; @p " instruction ";}"

// A number's bits as they are, or 0. Converting them here would wait for the load.
template <class T>
JAXRNN_DEVICE uint32_t load_bits_if(bool wanted, const void* pointer) {
  uint32_t bits = 0;
  if constexpr (sizeof(T) == 1) {
    asm volatile(JAXRNN_IF("%2", "ld.global.u8 %0, [%1]") : "+r"(bits) : "l"(pointer), "r"(+wanted));
  } else if constexpr (sizeof(T) == 2) {
    asm volatile(JAXRNN_IF("%2", "ld.global.u16 %0, [%1]") : "+r"(bits) : "l"(pointer), "r"(+wanted));
  } else {
    asm volatile(JAXRNN_IF("%2", "ld.global.u32 %0, [%1]") : "+r"(bits) : "l"(pointer), "r"(+wanted));
  }
  return bits;
}

template <class T>
JAXRNN_DEVICE void store_rounded_if(bool wanted, void* pointer, float value) {
  const T rounded = from_float<T>(value);
  if constexpr (sizeof(T) == 2) {
    asm volatile(JAXRNN_IF("%2", "st.global.b16 [%0], %1")::"l"(pointer), "h"(reinterpret_cast<const uint16_t&>(rounded)), "r"(+wanted));
  } else {
    asm volatile(JAXRNN_IF("%2", "st.global.f32 [%0], %1")::"l"(pointer), "f"(rounded), "r"(+wanted));
  }
}

JAXRNN_DEVICE void prefetch_to_l2_if(bool wanted, const void* pointer) {
  asm volatile(JAXRNN_IF("%1", "prefetch.global.L2 [%0]")::"l"(pointer), "r"(+wanted));
}

// A packet must be read whole. PTX promises that for .b128, and this form assembles to the same
// LDG.128.STRONG.GPU without the copies, which would make each load wait for the one before.
JAXRNN_DEVICE void load_relaxed_if(bool wanted, Packet& v, const void* pointer) {
  asm volatile(JAXRNN_IF("%5", "ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4]")
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(pointer), "r"(+wanted)
               : "memory");
}
JAXRNN_DEVICE void store_relaxed_if(bool wanted, void* pointer, const Packet& v) {
  asm volatile(JAXRNN_IF("%5", "st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4}")::"l"(pointer), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(+wanted)
               : "memory");
}

#undef JAXRNN_IF

// The rest needs sm_90.

JAXRNN_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

JAXRNN_DEVICE uint32_t address_in_peer(uint32_t address, int peer) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(peer));
  return address;
}

JAXRNN_DEVICE void barrier_init(uint32_t barrier) {
  asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(barrier)
               : "memory");
}

// The barrier's phase ends once that many bytes have come.
JAXRNN_DEVICE void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

JAXRNN_DEVICE bool barrier_passed(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed;
}

#if VARIANT == 2
JAXRNN_DEVICE void bulk_copy(uint32_t to, uint32_t from, uint32_t bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to), "r"(from), "r"(bytes), "r"(barrier) : "memory");
}
#endif
// Stores into a peer's shared memory, and counts the bytes on that peer's barrier.
JAXRNN_DEVICE void store_async(uint32_t address, const Packet& v, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::
          "r"(address),
      "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(barrier)
      : "memory");
}

}  // namespace jaxrnn::gpu
