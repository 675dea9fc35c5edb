// sequence_expand and its gradient, on any CUDA or HIP device. The output must not be empty.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gpu/vendor.h"
#include "plan/expansion.h"

namespace jaxrnn::gpu {

Failure launch_expand(const Expansion& e, Stream stream);
Failure launch_sum_copies(const Expansion& e, Stream stream);

// What those two share.

constexpr int kExpandThreads = 256;

constexpr int kFoldBits = 6, kMostLevels = 16, kScanChunks = kScanWords - kMostLevels;
static_assert(kFold == 1 << kFoldBits);

// A group's words at the beginning of `e.scratch`.
struct ScanNotes {
  int64_t chunk_sums[kScanChunks];
  uint64_t needs_level[kMostLevels];  // k: whether a sequence has kFold^k repeats or more
};

JAXRNN_INLINE ScanNotes& scan_notes(const Expansion& e, int64_t group) {
  return static_cast<ScanNotes*>(e.scratch)[group];
}

// Fills `e.starts` and the notes.
Failure launch_find_starts(const Expansion& e, Stream stream);

// Kernels stride over the work of any blocks beyond these. HIP counts a grid's threads in 32 bits.
inline int64_t limit_blocks(int64_t blocks) { return std::min<int64_t>(blocks, 1 << 21); }

// The most bytes, up to 16, in which every row of the input and the output can be moved.
inline int widest_access(const Expansion& e) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(e.input) |
                         reinterpret_cast<uintptr_t>(e.output) | e.row_bytes | 16;
  return static_cast<int>(bits & (~bits + 1));
}

}  // namespace jaxrnn::gpu
