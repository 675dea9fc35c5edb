// A GPU on one CPU thread. Each GPU thread is a coroutine, and warps take their turns after random
// delays with a heavy tail, so that some warp always stalls while the others run as far as they
// may. That shows wrong indices, missing waits and deadlocks. It says nothing of speed, of what a
// compiler for a GPU makes of the source, or of a weak memory model: every store is seen at once.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr unsigned kMostLanes = 64;
inline unsigned lanes = 32;  // of a warp, in the running launch

struct Grid {
  unsigned blocks, threads, shared_bytes;
  unsigned at_once = 1;  // blocks that run together; the next ones start when all have left
  unsigned lanes = 32;   // or 64, as in the waves of AMD's CDNA
};

// Shared memory starts as NaN.
void run(const Grid& grid, std::function<void()> kernel);

// The rest is for a kernel's threads.

// Names the running thread, and ends the program.
[[noreturn]] void fail(const char* why);

bool flip_coin();

// The shared memory of the running block, or of the nth of those that run together.
inline char* own_shared;
char* shared_of(unsigned nth);
unsigned shared_bytes();

// Whether all threads have returned, in the block that owns this byte of shared memory.
bool owner_has_left(const void* shared);

// Barrier `id` of the block opens once `threads` have come to it, in whole warps.
void wait_at_barrier(unsigned id, unsigned threads);
void wait_for_all_blocks();

// Does it after a random delay, outside any thread.
void later(std::function<void()> action);

// Lets other threads run.
void give_way();

// Polling costs no time: a thread sleeps until someone announces a change at that address.
void sleep_on(const void* address);
void announce(const void* address);
// Before a load that may be part of a poll. Sleeps if the last such load there found the same.
void look_at(const void* address, size_t bytes);

using Offer = std::array<uint32_t, 16>;

// Waits for the whole warp to come to `instruction`, and returns what each lane brought. That stays
// valid until this lane's next exchange.
const Offer* exchange(const char* instruction, const void* mine, size_t bytes,
                      bool in_poll = false);

template <class T>
T offered(const Offer& offer) {
  static_assert(sizeof(T) <= sizeof(Offer));
  T value;
  std::memcpy(&value, offer.data(), sizeof value);
  return value;
}

}  // namespace emulation
