// sequence_expand. Blocks divide the output evenly, whatever the sequences look like, and look up
// where each of their rows comes from.
#pragma once

#include "gpu/expand/starts.cuh"

namespace jaxrnn::gpu {

// The last of `count` sequences that starts at or before `row`. Each round trip to memory divides
// the range among the threads: behind the copies' traffic, a binary search takes as long as a tile.
__device__ __forceinline__ int64_t search_together(const Sequences& sequences, int64_t count,
                                                   int64_t row, int64_t* found) {
  int64_t low = 0;
  for (int64_t span = count; span > 1;) {
    span = ceil_div(span, kExpandThreads);
    const int64_t mine = low + threadIdx.x * span, next = mine + span;
    const int64_t from = mine < count ? sequences.start(mine) : INT64_MAX;
    const int64_t to = next < count ? sequences.start(next) : INT64_MAX;
    if (from <= row && row < to) *found = mine;
    __syncthreads();
    low = *found;
    __syncthreads();
  }
  return low;
}

template <class Word>
__device__ __forceinline__ void copy_rows(const Expansion& e, const Tiling& t) {
  constexpr int kInFlight = 4;  // loads of one thread
  auto* found = static_cast<int64_t*>(shared_memory());
  int64_t* sources = found + 1;  // each row's first word in the input; -1 for zeros
  int* window = reinterpret_cast<int*>(sources + t.rows);  // starts, counted from the tile's top
  const auto* packed = static_cast<const Word*>(e.input);

  for (int64_t tile = blockIdx.x; tile < e.groups * e.planes * t.down * t.across;
       tile += gridDim.x) {
    const int64_t band = tile / t.across, plane = band / t.down;
    const int64_t top = (band - plane * t.down) * t.rows;
    const int64_t left = (tile - band * t.across) * t.columns;
    const int rows = e.total - top < t.rows ? e.total - top : t.rows;
    const unsigned columns = t.width - left < t.columns ? t.width - left : t.columns;
    const Sequences sequences(e, plane / e.planes);

    const int64_t lowest = search_together(sequences, e.sequences, top, found);
    for (int i = threadIdx.x; i < t.window; i += kExpandThreads) {
      const int64_t start = lowest + i <= e.sequences ? sequences.start(lowest + i) - top : rows;
      window[i] = start < 0 ? 0 : start < rows ? start : rows;
    }
    __syncthreads();  // which also ends the previous tile's reading of `sources`
    for (int r = threadIdx.x; r < rows; r += kExpandThreads) {
      int i = 0;
      for (int step = t.window / 2; step > 0; step /= 2) i += window[i + step] <= r ? step : 0;
      int64_t s = lowest + i;
      if (i == t.window - 1) s = sequences.copied_at(top + r, s);  // many empty ones lie between
      sources[r] = -1;
      if (s == e.sequences) continue;
      const int64_t within =
          e.offsets.data ? (top + r - sequences.start(s)) % sequences.length(s) : 0;
      sources[r] = (plane * e.rows + sequences.first(s) + within) * t.width + left;
    }
    __syncthreads();

    // A tile is whole rows or a part of one, so it is contiguous.
    Word* out = static_cast<Word*>(e.output) + (plane * e.total + top) * t.width + left;
    const unsigned count = rows * columns;
    for (unsigned first = threadIdx.x; first < count; first += kInFlight * kExpandThreads) {
      Word words[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const unsigned i = first + k * kExpandThreads;
        const int64_t source = i < count ? sources[i / columns] : -1;
        words[k] = Word{};
        if (source >= 0) words[k] = packed[source + i % columns];
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (first + k * kExpandThreads < count) out[first + k * kExpandThreads] = words[k];
      }
    }
  }
}

#define JAXRNN_COPY_KERNEL(bytes, Word)                        \
  extern "C" __global__ void __launch_bounds__(kExpandThreads) \
      copy_rows_##bytes(const CopyCall call) {                 \
    copy_rows<Word>(call.e, call.tiling);                      \
  }
JAXRNN_COPY_KERNEL(1, uint8_t)
JAXRNN_COPY_KERNEL(2, uint16_t)
JAXRNN_COPY_KERNEL(4, uint32_t)
JAXRNN_COPY_KERNEL(8, uint64_t)
JAXRNN_COPY_KERNEL(16, SixteenBytes)

}  // namespace jaxrnn::gpu
