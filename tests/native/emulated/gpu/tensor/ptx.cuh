// Takes the place of native/gpu/tensor/ptx.cuh, which says what each function does.
#pragma once

#include "emulated/async.h"
#include "emulated/tensor_cores.h"
#include "gpu/tensor/basics.cuh"

namespace jaxrnn::gpu {

using emulation::address_in_peer, emulation::await_copies, emulation::barrier_arrive,
    emulation::barrier_expect, emulation::barrier_init, emulation::begin_mmas, emulation::copy_bulk,
    emulation::end_copy_group, emulation::end_mmas, emulation::load_matrices,
    emulation::wait_at_barrier;

inline uint32_t block_index() { return blockIdx.x; }
inline uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) { return a * b + c; }
inline char* advanced(const char* pointer, uint32_t a, uint32_t b) {
  return reinterpret_cast<char*>(reinterpret_cast<uint64_t>(pointer) + uint64_t{a} * b);
}
inline void pause(uint32_t) { emulation::give_way(); }

inline float approximate_tanh(float x) { return std::tanh(x); }
inline float approximate_sqrt(float x) { return std::sqrt(x); }
inline float approximate_quotient(float a, float b) { return a / b; }

inline uint32_t multiply_halves(uint32_t a, uint32_t b) {
  const auto& values = emulation::values_of(false);
  return pack_pair<Half>(values[a & 0xffff] * values[b & 0xffff],
                         values[a >> 16] * values[b >> 16]);
}

template <class T>
T load_shared(uint32_t address) {
  return emulation::shared_at<T>(address);
}
template <class T>
void store_shared(uint32_t address, const T& value) {
  emulation::shared_at<T>(address) = value;
}

// AddressSanitizer checks the bounds.
template <class T>
T& global_at(const void* pointer) {
  if (reinterpret_cast<uintptr_t>(pointer) % sizeof(T))
    emulation::fail("an access to global memory is misaligned");
  return *static_cast<T*>(const_cast<void*>(pointer));
}

template <class T>
uint32_t load_bits_if(bool wanted, const void* pointer) {
  using Bits = std::conditional_t<sizeof(T) == 1, uint8_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;
  return wanted ? global_at<Bits>(pointer) : 0;
}
template <int kCount>
void load_words_if(bool wanted, uint32_t* words, const void* pointer) {
  struct Words {
    uint32_t all[kCount];
  };
  const Words loaded = wanted ? global_at<Words>(pointer) : Words{};
  for (int i = 0; i < kCount; ++i) words[i] = loaded.all[i];
}
template <class T>
void store_rounded(void* pointer, float value) {
  global_at<T>(pointer) = from_float<T>(value);
}
inline void store_global(void* pointer, uint32_t word) { global_at<uint32_t>(pointer) = word; }
template <class T>
void store_global_if(bool wanted, void* pointer, const T& value) {
  if (wanted) global_at<T>(pointer) = value;
}
inline void prefetch_to_l2_if(bool wanted, const void* pointer) {
  if (wanted) *static_cast<const volatile char*>(pointer);
}

template <class T>
T load_polled(const void* pointer) {
  emulation::look_at(pointer, sizeof(T));
  return global_at<T>(pointer);
}
template <class T>
void store_polled(void* pointer, const T& value) {
  global_at<T>(pointer) = value;
  emulation::announce(pointer);
  emulation::give_way();
}

inline uint32_t load_count(const void* counter) { return load_polled<uint32_t>(counter); }
inline void increment_count(void* counter) {
  store_polled(counter, global_at<uint32_t>(counter) + 1);
}
inline void load_relaxed_if(bool wanted, Packet& v, const void* pointer) {
  if (wanted) v = load_polled<Packet>(pointer);
}
inline void store_relaxed_if(bool wanted, void* pointer, const Packet& v) {
  if (wanted) store_polled(pointer, v);
}
template <int kBytes = 16>
void copy_async_if(bool wanted, uint32_t address, const void* pointer) {
  using Piece =
      std::conditional_t<kBytes == 16, Packet, std::conditional_t<kBytes == 8, uint2, uint32_t>>;
  static_assert(sizeof(Piece) == kBytes);
  if (!wanted) return;
  const Piece piece = global_at<Piece>(pointer);
  emulation::copy_async(address, &piece, kBytes);
}
template <int kBytes>
void copy_async_padded(uint32_t address, const void* pointer, int bytes) {
  if (reinterpret_cast<uintptr_t>(pointer) % kBytes) emulation::fail("a misaligned cp.async");
  char piece[kBytes] = {};
  std::memcpy(piece, pointer, bytes);
  emulation::copy_async(address, piece, kBytes);
}
template <int kPending>
void await_copy_groups() {
  emulation::await_copy_groups(kPending);
}

template <bool kCluster>
bool barrier_passed(uint32_t barrier, uint32_t parity) {
  return emulation::barrier_passed(barrier, parity);
}

inline void store_async_if(bool wanted, uint32_t address, const Packet& v, uint32_t barrier) {
  if (wanted) emulation::store_async(address, v, barrier);
}

inline void cluster_sync() { emulation::wait_for_all_blocks(); }
inline void fence_async_global() {}
inline void fence_async_shared() {}

template <int kRegisters, bool kMore>
void set_registers() {
  emulation::exchange("setmaxnreg", nullptr, 0);
}

template <class Operand>
const emulation::Values& values_of() {
  return emulation::values_of(std::is_same_v<Operand, Bfloat16>);
}

template <bool kTransposed>
Packet load_four_matrices(uint32_t address) {
  return emulation::load_four_matrices(address, kTransposed);
}

template <class Operand>
void mma(float (&d)[4], const Packet& a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<Operand, float>) {
    emulation::mma_tf32(d, a, {b0, b1});
  } else {
    emulation::mma(values_of<Operand>(), d, a, {b0, b1});
  }
}
inline uint32_t to_tf32(uint32_t bits) {
  return std::isnan(__uint_as_float(bits)) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffu;
}

template <class Operand, class A>
void warpgroup_mma(float (&d)[16], const A& a, SharedMatrix b, bool add) {
  if constexpr (std::is_same_v<A, SharedMatrix>) {
    emulation::warpgroup_mma(values_of<Operand>(), d, a.descriptor(), b.descriptor(), add);
  } else {
    emulation::warpgroup_mma(values_of<Operand>(), d, a, b.descriptor(), add);
  }
}
template <int kPending>
void await_mmas() {
  emulation::await_mmas(kPending);
}
inline void claim(float (&)[16]) {}

}  // namespace jaxrnn::gpu
