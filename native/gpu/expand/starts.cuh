// Where each sequence's copies begin: a running sum of their sizes, which stops at the total and so
// cannot overflow. One launch does it for a few thousand sequences, and two for any number.
#pragma once

#include "gpu/expand/calls.h"
#include "gpu/vendor.h"

namespace jaxrnn::gpu {

struct Sums {
  int64_t before, all;  // over the earlier threads, and over the block
};

__device__ inline Sums block_sums(const Sequences& sequences, int64_t value) {
  auto* from = static_cast<int64_t*>(shared_memory());
  int64_t* to = from + kScanThreads;
  const int i = threadIdx.x;
  from[i] = value;
  __syncthreads();
  for (int distance = 1; distance < kScanThreads; distance *= 2) {
    if (i >= distance) value = sequences.cut(value + from[i - distance]);
    to[i] = value;
    __syncthreads();
    int64_t* const written = to;
    to = from;
    from = written;
  }
  const Sums sums{i ? from[i - 1] : 0, from[kScanThreads - 1]};
  __syncthreads();
  return sums;
}

extern "C" __global__ void __launch_bounds__(kScanThreads, 1) sum_chunks(const ScanCall call) {
  const Expansion& e = call.e;
  const Chunks& chunks = call.chunks;
  for (int64_t job = blockIdx.x; job < e.groups * chunks.count; job += gridDim.x) {
    const Sequences sequences(e, job / chunks.count);
    const int64_t begin = job % chunks.count * chunks.size;
    const int64_t end = begin + chunks.size < e.sequences ? begin + chunks.size : e.sequences;
    int64_t sum = 0;
#pragma unroll kScanPerThread
    for (int64_t s = begin + threadIdx.x; s < end; s += kScanThreads) {
      sum = sequences.cut(sum + sequences.size(s));
    }
    sum = block_sums(sequences, sum).all;
    ScanNotes& notes = scan_notes(e, job / chunks.count);
    if (threadIdx.x == 0) notes.chunk_sums[job % chunks.count] = sum;
    if (begin == 0 && threadIdx.x < kMostLevels) notes.needs_level[threadIdx.x] = false;
  }
}

extern "C" __global__ void __launch_bounds__(kScanThreads, 1) scan_chunks(const ScanCall call) {
  const Expansion& e = call.e;
  const Chunks& chunks = call.chunks;
  for (int64_t job = blockIdx.x; job < e.groups * chunks.count; job += gridDim.x) {
    const Sequences sequences(e, job / chunks.count);
    const int64_t chunk = job % chunks.count, begin = chunk * chunks.size;
    ScanNotes& notes = scan_notes(e, job / chunks.count);
    if (chunks.count == 1 && threadIdx.x < kMostLevels) notes.needs_level[threadIdx.x] = false;
    int64_t carried = 0, most = 0;
    if (chunk > 0) {
      carried = block_sums(sequences, threadIdx.x < chunk ? notes.chunk_sums[threadIdx.x] : 0).all;
    } else if (threadIdx.x == 0) {
      sequences.start(0) = 0;
    }
    for (int64_t piece = begin; piece < begin + chunks.size; piece += kScanPiece) {
      const int64_t first = piece + threadIdx.x * kScanPerThread;
      int64_t ends[kScanPerThread], sum = 0;
      for (int i = 0; i < kScanPerThread; ++i) {
        const bool exists = first + i < e.sequences;
        const int64_t repeats = exists ? sequences.repeats(first + i) : 0;
        ends[i] = exists ? sequences.size(first + i) : 0;
        most = repeats > most ? repeats : most;
      }
      for (int i = 0; i < kScanPerThread; ++i) ends[i] = sum = sequences.cut(sum + ends[i]);
      const Sums sums = block_sums(sequences, sum);
      const int64_t base = sequences.cut(carried + sums.before);
      for (int i = 0; i < kScanPerThread; ++i) {
        if (first + i < e.sequences) sequences.start(first + i + 1) = sequences.cut(base + ends[i]);
      }
      carried = sequences.cut(carried + sums.all);
    }
    // A barrier or a launch lies between the clearing and this. Writers that meet all agree.
    for (int level = 1; (most >>= kFoldBits) > 0; ++level) store_word(&notes.needs_level[level], 1);
  }
}

}  // namespace jaxrnn::gpu
