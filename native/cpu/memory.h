// Untyped arrays: addressing them, allocating them, and a hint to the operating system.
#pragma once

#include <cstdint>
#include <memory>

#include "plan/cpu_plan.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace jaxrnn::cpu {

inline char* at(void* array, int64_t bytes) { return static_cast<char*>(array) + bytes; }
inline const char* at(const void* array, int64_t bytes) {
  return static_cast<const char*>(array) + bytes;
}

inline char* aligned(void* array, uintptr_t alignment) {
  return at(array, -reinterpret_cast<uintptr_t>(array) % alignment);
}

// A task's own memory, aligned to a cache line and not initialised.
class Scratch {
 public:
  explicit Scratch(int64_t bytes) : storage_(new char[bytes + kCacheLine]) {}
  char* data() const { return aligned(storage_.get(), kCacheLine); }

 private:
  std::unique_ptr<char[]> storage_;
};

// For an optional array that is about to be written in full. XLA's large buffers come fresh from
// the system on every call, and faulting them in 4 KiB at a time can cost more than the arithmetic.
inline void prefer_huge_pages([[maybe_unused]] void* array, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 2 << 20;
  if (!array || bytes < 2 * kHugePage) return;
  char* first = aligned(array, kHugePage);
  madvise(first, (at(array, bytes) - first) / kHugePage * kHugePage, MADV_HUGEPAGE);  // may decline
#endif
}

}  // namespace jaxrnn::cpu
