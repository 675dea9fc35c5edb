// Runs independent tasks on XLA's CPU thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include "xla/ffi/api/ffi.h"

namespace jaxrnn {

namespace ffi = xla::ffi;

// The result of a handler that has nothing left to do, or that failed.
inline ffi::Future finished(ffi::Error error = ffi::Error::Success()) {
  ffi::CountDownPromise promise(1);
  ffi::Future future(promise);
  promise.CountDown(std::move(error));
  return future;
}

// How many threads should share work that would take one about `nanoseconds`.
inline int64_t useful_threads(const ffi::ThreadPool& pool, double nanoseconds) {
  constexpr double kWorthWaking = 50e3;
  if (nanoseconds < 2 * kWorthWaking) return 1;
  const double available = std::max<int64_t>(pool.num_threads(), 1);
  return static_cast<int64_t>(std::min(available, nanoseconds / kWorthWaking));
}

// Calls `task(i)` for each i below `count`, on at most `threads` threads, the caller's included.
// Nothing waits for the pool, which may be full of other callers, as it is under shard_map: the
// caller takes tasks until none is left. `task` can outlive the handler, so it captures by value.
// XLA runs the handler and each task in the program's floating-point mode, which flushes subnormal
// numbers to zero unless `jax_cpu_flush_subnormals` is off. The kernels leave that mode as it is.
template <class Task>
ffi::Future run_tasks(ffi::ThreadPool& pool, int64_t threads, int64_t count, Task task) {
  threads = std::min(threads, count);
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return finished();
  }

  struct Queue {
    Queue(int64_t count, Task task) : task(std::move(task)), count(count), pending(count) {}

    void drain() {
      for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) {
        task(i);
        pending.CountDown();
      }
    }

    const Task task;
    const int64_t count;
    std::atomic<int64_t> next{0};
    ffi::CountDownPromise pending;
  };

  const auto queue = std::make_shared<Queue>(count, std::move(task));
  ffi::Future future(queue->pending);
  for (int64_t i = 1; i < threads; ++i) pool.Schedule([queue] { queue->drain(); });
  queue->drain();
  return future;
}

}  // namespace jaxrnn
