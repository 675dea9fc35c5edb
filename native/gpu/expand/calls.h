// The arguments of sequence_expand's kernels, and the sizes that their launches agree on.
#pragma once

#include <cstdint>

#include "plan/expansion.h"

namespace jaxrnn::gpu {

constexpr int kExpandThreads = 256;
constexpr int kScanThreads = 1024, kScanPerThread = 4, kScanPiece = kScanThreads * kScanPerThread;

constexpr int kFoldBits = 6, kMostLevels = 16, kScanChunks = kScanWords - kMostLevels;
static_assert(kFold == 1 << kFoldBits && kScanChunks <= kScanThreads);

// A group's words at the beginning of `e.scratch`.
struct ScanNotes {
  int64_t chunk_sums[kScanChunks];
  uint64_t needs_level[kMostLevels];  // k: whether a sequence has kFold^k repeats or more
};

JAXRNN_INLINE ScanNotes& scan_notes(const Expansion& e, int64_t group) {
  return static_cast<ScanNotes*>(e.scratch)[group];
}

// A group's sequences, cut into `count` chunks of `size`, with a block to each.
struct Chunks {
  int64_t count, size;
};

// A plane of the output, in tiles of `rows` rows by `columns` words.
struct Tiling {
  int64_t width;  // of a row, in words
  int rows, columns;
  int64_t down, across;
  int window;  // how many sequences a block looks at together, a power of two
};

struct ScanCall {
  Expansion e;
  Chunks chunks;
};

struct CopyCall {
  Expansion e;
  Tiling tiling;
};

struct SumCall {
  Expansion e;
  int level;  // that `fold` writes
};

}  // namespace jaxrnn::gpu
