// Every PTX instruction that the tensor-core kernels use, under a name. Each has a twin in
// tests/native/emulated/gpu/tensor/ptx.cuh, which runs it on a CPU.
#pragma once

#include "gpu/tensor/basics.cuh"

#define JAXRNN_CUDA (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)

namespace jaxrnn::gpu {

// Read afresh each time, so that what follows from it is derived again rather than kept.
JAXRNN_DEVICE uint32_t block_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}

// a · b + c, in a form from which the compiler does not hoist a · b into a register of its own.
JAXRNN_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  asm("mad.lo.u32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// pointer + a · b bytes, in 64 bits and one instruction.
JAXRNN_DEVICE char* advanced(const char* pointer, uint32_t a, uint32_t b) {
  char* result;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(a), "r"(b), "l"(pointer));
  return result;
}

// Barrier `id` opens once `threads` have come to it, from anywhere in the code.
JAXRNN_DEVICE void wait_at_barrier(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// nanosleep is too coarse for this.
JAXRNN_DEVICE void pause(uint32_t cycles) {
  for (const auto start = static_cast<uint32_t>(clock());
       static_cast<uint32_t>(clock()) - start < cycles;) {
  }
}

template <class T>
JAXRNN_DEVICE T load_shared(uint32_t address) {
  if constexpr (sizeof(T) == 16) {
    Packet v;
    asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
    return v;
  } else if constexpr (sizeof(T) == 8) {
    uint2 v;
    asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];"
                 : "=r"(v.x), "=r"(v.y)
                 : "r"(address)
                 : "memory");
    return v;
  } else {
    uint32_t v;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
    return v;
  }
}
JAXRNN_DEVICE void store_shared(uint32_t address, const Packet& v) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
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
// g + 8 at columns 2c and 2c + 1. float is TF32, with one value to a word, and so half as deep.
template <class Operand>
JAXRNN_DEVICE void mma(float (&d)[4], const Packet& a, uint32_t b0, uint32_t b1) {
#define JAXRNN_MMA(depth, type)                                     \
  asm("mma.sync.aligned.m16n8k" depth ".row.col.f32." type "." type \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])              \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Operand, Half>) {
    JAXRNN_MMA("16", "f16");
  } else if constexpr (std::is_same_v<Operand, Bfloat16>) {
    JAXRNN_MMA("16", "bf16");
  } else {
    JAXRNN_MMA("8", "tf32");
  }
#undef JAXRNN_MMA
}

// Rounds a float's bits to the nearest that the MMA takes.
JAXRNN_DEVICE uint32_t to_tf32(uint32_t bits) {
  uint32_t rounded;
#if __CUDA_ARCH__ >= 900  // one instruction, where the other takes two
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
#endif
  return rounded;
}

// Loads 8 x 8 matrices as B operands. Lanes 8i to 8i + 7 point at the rows of matrix i.
JAXRNN_DEVICE void load_matrices(uint32_t (&b)[2], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(b[0]), "=r"(b[1])
               : "r"(address)
               : "memory");
}

// Likewise four, a word each. Of a transposed one, a lane gets two rows of column lane / 4.
template <bool kTransposed>
JAXRNN_DEVICE Packet load_four_matrices(uint32_t address) {
  Packet v;
#define JAXRNN_LOAD(how)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)                           \
               : "r"(address)                                                         \
               : "memory")
  if constexpr (kTransposed) {
    JAXRNN_LOAD(".trans");
  } else {
    JAXRNN_LOAD("");
  }
#undef JAXRNN_LOAD
  return v;
}

JAXRNN_DEVICE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

JAXRNN_DEVICE float approximate_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
JAXRNN_DEVICE float approximate_quotient(float a, float b) {
  // The assembler makes this a product, and would fuse that into a sum where it sees fit.
  asm("div.full.f32 %0, %0, %1; add.rn.f32 %0, %0, 0f80000000;" : "+f"(a) : "f"(b));
  return a;
}
// Two float16 products at once.
JAXRNN_DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Loads take their condition with them: behind a branch, each would be waited for where it ends.
#define JAXRNN_IF(operand, instruction) \
  "{.reg .pred p; setp.ne.u32 p, " operand ", 0; @p " instruction ";}"

// A number's bits as they are, or 0. Converting them here would wait for the load.
template <class T>
JAXRNN_DEVICE uint32_t load_bits_if(bool wanted, const void* pointer) {
  uint32_t bits = 0;
  if constexpr (sizeof(T) == 1) {
    asm volatile(JAXRNN_IF("%2", "ld.global.u8 %0, [%1]")
                 : "+r"(bits)
                 : "l"(pointer), "r"(+wanted));
  } else if constexpr (sizeof(T) == 2) {
    asm volatile(JAXRNN_IF("%2", "ld.global.u16 %0, [%1]")
                 : "+r"(bits)
                 : "l"(pointer), "r"(+wanted));
  } else {
    asm volatile(JAXRNN_IF("%2", "ld.global.u32 %0, [%1]")
                 : "+r"(bits)
                 : "l"(pointer), "r"(+wanted));
  }
  return bits;
}

template <class T>
JAXRNN_DEVICE void store_rounded(void* pointer, float value) {
  const T rounded = from_float<T>(value);
  if constexpr (sizeof(T) == 2) {
    asm volatile("st.global.b16 [%0], %1;" ::"l"(pointer), "h"(rounded.bits));
  } else {
    asm volatile("st.global.f32 [%0], %1;" ::"l"(pointer), "f"(rounded));
  }
}

// One, two or four words in one access.
template <int kCount>
JAXRNN_DEVICE void load_words_if(bool wanted, uint32_t* words, const void* pointer) {
  for_each<kCount>([&](int i) { words[i] = 0; });
  if constexpr (kCount == 1) {
    words[0] = load_bits_if<uint32_t>(wanted, pointer);
  } else if constexpr (kCount == 2) {
    asm volatile(JAXRNN_IF("%3", "ld.global.v2.u32 {%0,%1}, [%2]")
                 : "+r"(words[0]), "+r"(words[1])
                 : "l"(pointer), "r"(+wanted));
  } else {
    asm volatile(JAXRNN_IF("%5", "ld.global.v4.u32 {%0,%1,%2,%3}, [%4]")
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(pointer), "r"(+wanted));
  }
}
JAXRNN_DEVICE void store_global(void* pointer, uint32_t word) {
  asm volatile("st.global.b32 [%0], %1;" ::"l"(pointer), "r"(word));
}

JAXRNN_DEVICE void store_global_if(bool wanted, void* pointer, uint2 v) {
  asm volatile(JAXRNN_IF("%3", "st.global.v2.b32 [%0], {%1,%2}")::"l"(pointer), "r"(v.x), "r"(v.y),
               "r"(+wanted));
}
JAXRNN_DEVICE void store_global_if(bool wanted, void* pointer, const Packet& v) {
  asm volatile(JAXRNN_IF("%5", "st.global.v4.b32 [%0], {%1,%2,%3,%4}")::"l"(pointer), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w), "r"(+wanted));
}

// Whoever reads the new count with `load_count` sees all that this thread has written or seen.
JAXRNN_DEVICE void increment_count(void* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}
JAXRNN_DEVICE uint32_t load_count(const void* counter) {
  uint32_t count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

JAXRNN_DEVICE void prefetch_to_l2_if(bool wanted, const void* pointer) {
  asm volatile(JAXRNN_IF("%1", "prefetch.global.L2 [%0]")::"l"(pointer), "r"(+wanted));
}

// A packet must move whole. PTX promises that for .b128, which it has from CUDA 12.3, and treats a
// vector as so many words. Both assemble to one 128-bit access, which CI checks.
#if JAXRNN_CUDA >= 1203
#define JAXRNN_WIDE "{.reg .b128 v; .reg .b64 a, b;"
// The assembler turns this branch into a predicate. Given a predicate, it copies all four words.
#define JAXRNN_LOAD                                                            \
  JAXRNN_WIDE                                                                  \
  ".reg .pred p; setp.eq.u32 p, %5, 0; @p bra SKIP;"                           \
  "ld.relaxed.gpu.global.b128 v, [%4]; mov.b128 {a,b}, v; mov.b64 {%0,%1}, a;" \
  "mov.b64 {%2,%3}, b; SKIP:}"
#define JAXRNN_STORE                                                                  \
  JAXRNN_WIDE "mov.b64 a, {%0,%1}; mov.b64 b, {%2,%3}; mov.b128 v, {a,b};" JAXRNN_IF( \
      "%5", "st.relaxed.gpu.global.b128 [%4], v") "}"
#else
#define JAXRNN_LOAD JAXRNN_IF("%5", "ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4]")
#define JAXRNN_STORE JAXRNN_IF("%5", "st.relaxed.gpu.global.v4.u32 [%4], {%0,%1,%2,%3}")
#endif
JAXRNN_DEVICE void load_relaxed_if(bool wanted, Packet& v, const void* pointer) {
  asm volatile(JAXRNN_LOAD
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(pointer), "r"(+wanted)
               : "memory");
}
JAXRNN_DEVICE void store_relaxed_if(bool wanted, void* pointer, const Packet& v) {
  asm volatile(JAXRNN_STORE::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(pointer), "r"(+wanted)
               : "memory");
}
#undef JAXRNN_STORE
#undef JAXRNN_LOAD
#undef JAXRNN_WIDE

// Copies to shared memory, with no register and no scoreboard in between. A packet comes from L2,
// and 4 or 8 bytes by way of L1.
template <int kBytes = 16>
JAXRNN_DEVICE void copy_async_if(bool wanted, uint32_t address, const void* pointer) {
#define JAXRNN_COPY(cache)                                                                       \
  asm volatile(JAXRNN_IF("%2", "cp.async." cache ".shared.global [%0], [%1], %3")::"r"(address), \
               "l"(pointer), "r"(+wanted), "n"(kBytes)                                           \
               : "memory")
  if constexpr (kBytes == 16) {
    JAXRNN_COPY("cg");
  } else {
    JAXRNN_COPY("ca");
  }
#undef JAXRNN_COPY
}
// Likewise, but it reads only the first `bytes`, and writes zeros for the rest.
template <int kBytes>
JAXRNN_DEVICE void copy_async_padded(uint32_t address, const void* pointer, int bytes) {
#define JAXRNN_COPY(cache)                                                            \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;" ::"r"(address), \
               "l"(pointer), "n"(kBytes), "r"(bytes)                                  \
               : "memory")
  if constexpr (kBytes == 16) {
    JAXRNN_COPY("cg");
  } else {
    JAXRNN_COPY("ca");
  }
#undef JAXRNN_COPY
}
JAXRNN_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes a group, which may be empty, of the thread's copies since the last.
JAXRNN_DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all but the last kPending groups.
template <int kPending>
JAXRNN_DEVICE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// What follows needs sm_90.

JAXRNN_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

JAXRNN_DEVICE uint32_t address_in_peer(uint32_t address, int peer) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(peer));
  return address;
}

JAXRNN_DEVICE void barrier_init(uint32_t barrier, int arrivals = 1) {
  asm volatile(
      "mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(barrier),
      "r"(arrivals)
      : "memory");
}

JAXRNN_DEVICE void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The barrier's phase ends once that many bytes have come.
JAXRNN_DEVICE void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// With kCluster, what other blocks stored onto the barrier is visible after it too. From CUDA 12.8
// that can be said of shared memory alone, which spares emptying L1.
template <bool kCluster>
JAXRNN_DEVICE bool barrier_passed(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
#define JAXRNN_TRY(order, then)                                          \
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity." order          \
               ".shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;" then "}" \
               : "=r"(passed)                                            \
               : "r"(barrier), "r"(parity)                               \
               : "memory")
  if constexpr (!kCluster) {
    JAXRNN_TRY("acquire.cta", "");
  } else if constexpr (JAXRNN_CUDA >= 1208) {
    JAXRNN_TRY("relaxed.cluster", "fence.acquire.sync_restrict::shared::cluster.cluster;");
  } else {
    JAXRNN_TRY("acquire.cluster", "");
  }
#undef JAXRNN_TRY
  return passed;
}

// Stores into a peer's shared memory, and counts the bytes on that peer's barrier.
JAXRNN_DEVICE void store_async_if(bool wanted, uint32_t address, const Packet& v,
                                  uint32_t barrier) {
  asm volatile(JAXRNN_IF("%6",
                         "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], "
                         "{%1,%2,%3,%4}, [%5]")::"r"(address),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(barrier), "r"(+wanted)
               : "memory");
}

// Copies from global to shared memory, and ends the barrier's phase when all has come. The whole
// warp calls it, for one copy.
JAXRNN_DEVICE void copy_bulk(uint32_t address, const void* pointer, int bytes, uint32_t barrier) {
  asm volatile(
      "{.reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
      "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];}" ::"r"(address),
      "l"(pointer), "r"(bytes), "r"(barrier)
      : "memory");
}

// Bulk copies and warpgroup MMAs see ordinary stores only past one of these.
JAXRNN_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
JAXRNN_DEVICE void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The rest needs sm_90a.

// Moves registers between warpgroups: every thread of this one gets kRegisters.
template <int kRegisters, bool kMore>
JAXRNN_DEVICE void set_registers() {
  if constexpr (kMore) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

// Starts d[64, 32] = a[64, 16] · b[32, 16]ᵀ, plus d if `add`. Each warp has 16 rows of d, and its
// columns in four sets of eight, each laid out as for `mma`. `a` is a fragment or a SharedMatrix.
template <class Operand, class A>
JAXRNN_DEVICE void warpgroup_mma(float (&d)[16], const A& a, SharedMatrix b, bool add) {
#define JAXRNN_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define JAXRNN_MMA(type, operands, ...)                                                        \
  asm volatile(                                                                                \
      "{.reg .pred p; setp.ne.u32 p, %17, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32." type \
      "." type " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, " operands ";}"      \
      : JAXRNN_FOUR(0), JAXRNN_FOUR(4), JAXRNN_FOUR(8), JAXRNN_FOUR(12)                        \
      : "l"(b.descriptor()), "r"(+add), __VA_ARGS__)
#define JAXRNN_OF_TYPE(type)                                                             \
  if constexpr (std::is_same_v<A, SharedMatrix>) {                                       \
    JAXRNN_MMA(type, "%18, %16, p, 1, 1, 0, 0", "l"(a.descriptor()));                    \
  } else {                                                                               \
    JAXRNN_MMA(type, "{%18,%19,%20,%21}, %16, p, 1, 1, 0", "r"(a.x), "r"(a.y), "r"(a.z), \
               "r"(a.w));                                                                \
  }
  if constexpr (std::is_same_v<Operand, Half>) {
    JAXRNN_OF_TYPE("f16")
  } else {
    JAXRNN_OF_TYPE("bf16")
  }
#undef JAXRNN_OF_TYPE
#undef JAXRNN_MMA
#undef JAXRNN_FOUR
}

// A group of warpgroup MMAs lies between these two.
JAXRNN_DEVICE void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JAXRNN_DEVICE void end_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last kPending groups.
template <int kPending>
JAXRNN_DEVICE void await_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}
// Keeps the compiler from reading `d` before such a wait.
JAXRNN_DEVICE void claim(float (&d)[16]) {
  for_each<16>([&](int i) { asm volatile("" : "+f"(d[i])::"memory"); });
}

#undef JAXRNN_IF

}  // namespace jaxrnn::gpu
