// As much of HIP as the portable kernels use, on one CPU thread. Each GPU thread is a coroutine
// that gives way at barriers and at atomic loads, and they resume in a random order. That shows
// wrong indices, missing barriers and deadlocks. It says nothing of speed or of a real memory
// model.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, gridDim;

// Turns the declaration of the dynamic shared array into that of a pointer to the running block's.
#define dynamic_shared (*running_shared)
namespace jaxrnn::gpu {
inline uint4 (*running_shared)[];
}

using hipStream_t = void*;
enum hipError_t { hipSuccess, hipErrorInvalidConfiguration };
enum {
  hipDeviceAttributeMultiprocessorCount,
  hipDeviceAttributeMaxSharedMemoryPerBlock,
  hipDeviceAttributeCooperativeLaunch,
};
inline const char* hipGetErrorString(hipError_t) { return "invalid configuration"; }

namespace emulation {

struct Block {
  std::vector<uint4> shared;
  unsigned waiting = 0;
  int barriers = 0;  // passed so far
};

struct Thread {
  ucontext_t context;
  char stack[24 << 10];
  int barriers;  // reached so far
  bool done;
};

inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline Thread* thread;
inline Block* block;
inline unsigned block_size;

inline void give_way() { swapcontext(&thread->context, &scheduler); }

inline void start_thread() {
  kernel();
  thread->done = true;
}

__attribute__((noinline)) inline void restart(Thread& t) {
  t.barriers = 0;
  t.done = false;
  getcontext(&t.context);
  t.context.uc_stack = {t.stack, 0, sizeof t.stack};
  t.context.uc_link = &scheduler;
  makecontext(&t.context, start_thread, 0);
}

// Runs `count` blocks at once. Their shared memory starts as NaN.
inline void run_blocks(unsigned first, unsigned count, unsigned shared_bytes) {
  static std::vector<std::unique_ptr<Thread>> threads;
  static std::mt19937 random;
  const std::vector<uint4> dirty((shared_bytes + 15) / 16, {~0u, ~0u, ~0u, ~0u});
  std::vector<Block> blocks(count, {dirty});
  for (size_t i = 0; i < count * block_size; ++i) {
    if (i == threads.size()) threads.push_back(std::make_unique<Thread>());
    restart(*threads[i]);
  }
  for (unsigned running = count * block_size; running > 0;) {
    const unsigned b = random() % count, offset = random(), stride = random() | 1;
    for (unsigned turns = random() % (2 * block_size); turns > 0; --turns) {
      threadIdx = (offset + turns * stride) % block_size;
      blockIdx = first + b;
      block = &blocks[b];
      thread = threads[b * block_size + threadIdx.x].get();
      if (thread->done || thread->barriers > block->barriers) continue;
      jaxrnn::gpu::running_shared = reinterpret_cast<uint4(*)[]>(block->shared.data());
      swapcontext(&scheduler, &thread->context);
      running -= thread->done;
    }
  }
}

// Blocks that are not launched `together` run one after another, as on the smallest of devices.
template <class... Arguments>
hipError_t launch(bool together, const void* function, dim3 grid, dim3 size, unsigned shared_bytes,
                  Arguments... arguments) {
  if (!grid.x || size.x > 1024 || shared_bytes > 64 << 10) return hipErrorInvalidConfiguration;
  gridDim = grid;
  block_size = size.x;
  kernel = [=] { ((void (*)(Arguments...))function)(arguments...); };
  const unsigned at_once = together ? grid.x : 1;
  for (unsigned first = 0; first < grid.x; first += at_once)
    run_blocks(first, at_once, shared_bytes);
  return hipSuccess;
}

}  // namespace emulation

inline void __syncthreads() {
  using namespace emulation;
  ++thread->barriers;
  if (++block->waiting == block_size) {
    block->waiting = 0;
    ++block->barriers;
  }
  give_way();
}

inline float __fdividef(float a, float b) { return a / b; }

#define __hip_atomic_load(address, order, scope) (emulation::give_way(), *(address))
#define __hip_atomic_store(address, value, order, scope) (*(address) = (value))

// These expand inside `launch_kernel`, where the arguments still have their types.
#define hipLaunchKernel(function, grid, size, pointers, shared_bytes, stream) \
  ((void)pointers, (void)stream,                                              \
   emulation::launch(false, function, grid, size, shared_bytes, arguments...))
#define hipLaunchCooperativeKernel(function, grid, size, pointers, shared_bytes, stream) \
  emulation::launch(true, function, grid, size, shared_bytes, arguments...)
