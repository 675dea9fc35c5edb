// The gradient of sequence_expand: each packed row is the sum of its copies, in a fixed order.
//
// No thread adds more than kFold rows of one level, however many copies a sequence has. Level 0 is
// the cotangent, and a copy in level k + 1 is the sum of kFold copies in level k. A sequence with
// n copies from row r has n / kFold of them in the next level, from row r / kFold. Rounding both
// down keeps the sequences apart, so the starts serve every level. The last kernel adds up what
// each level left over: the digits of n in base kFold.
//
// The source text defines JAXRNN_REAL, the cotangent's type.
#pragma once

#include "gpu/expand/starts.cuh"
#include "gpu/real_types.cuh"

namespace jaxrnn::gpu {

// Loads of one thread. With a long sequence, the last kernel is a chain of round trips to memory.
constexpr int kInFlight = 8;

// Four blocks leave a thread 64 registers. On other NVIDIA cards than Hopper, that spills.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900
constexpr int kResidentBlocks = 2;
#else
constexpr int kResidentBlocks = 4;
#endif

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

// A thread's place in an array [plane, row, pack], and that plane's levels.
template <class Real, int kCount>
class Column {
 public:
  using Narrow = Pack<Real, kCount>;
  using Wide = Pack<AccOf<Real>, kCount>;

  static JAXRNN_INLINE int64_t count(const Expansion& e, int64_t rows) {
    return e.groups * e.planes * rows * (e.row_bytes / static_cast<int>(sizeof(Narrow)));
  }

  __device__ __forceinline__ Column(const Expansion& e, int64_t index, int64_t rows)
      : e_(e), width_(e.row_bytes / static_cast<int>(sizeof(Narrow))) {
    const int64_t line = index / width_;
    column_ = index - line * width_;
    plane_ = line < rows ? 0 : line / rows;
    row = line - plane_ * rows;
  }

  __device__ __forceinline__ int64_t group() const { return plane_ ? plane_ / e_.planes : 0; }

  // From level 1 up, they lie end to end in the scratch.
  __device__ __forceinline__ Wide* folded(int level, int64_t at) const {
    for (int k = 1; k < level; ++k) at += e_.total >> (k * kFoldBits);
    auto* base = reinterpret_cast<Wide*>(static_cast<ScanNotes*>(e_.scratch) + e_.groups);
    return base + (plane_ * (e_.total / (kFold - 1)) + at) * width_ + column_;
  }

  // Adds `copies` rows of a level to `sum`: row `first`, and each `stride` rows after it.
  __device__ __forceinline__ void add(int level, int64_t first, int64_t stride, int copies,
                                      Wide& sum) const {
    if (level > 0) return add_from(folded(level, first), stride, copies, sum);
    const auto* cotangent = static_cast<const Narrow*>(e_.input);
    add_from(cotangent + (plane_ * e_.total + first) * width_ + column_, stride, copies, sum);
  }

  int64_t row;

 private:
  template <class Source>
  __device__ __forceinline__ void add_from(const Source* source, int64_t stride, int copies,
                                           Wide& sum) const {
    constexpr int kBatch = sizeof(Source) > 16 ? kInFlight / 2 : kInFlight;
#pragma unroll 1
    for (; copies > 0; copies -= kBatch) {
      Source packs[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k, source += stride * width_) {
        packs[k] = Source{};
        if (k < copies) packs[k] = *source;
      }
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        for (int i = 0; i < kCount; ++i) sum.at[i] += to_float(packs[k].at[i]);
      }
    }
  }

  const Expansion& e_;
  int64_t width_, plane_, column_;
};

// A sequence's place in the cotangent. The total may have cut its last copy short.
struct Copies {
  int64_t start, length, whole, rest;

  __device__ __forceinline__ Copies(const Sequences& sequences, int64_t s)
      : start(sequences.start(s)), length(sequences.length(s)) {
    const int64_t size = sequences.start(s + 1) - start;
    whole = length > 1 ? size / length : size;
    rest = size - whole * length;
  }
};

__device__ __forceinline__ int64_t first_index() {
  return int64_t{blockIdx.x} * kExpandThreads + threadIdx.x;
}
__device__ __forceinline__ int64_t index_stride() { return int64_t{gridDim.x} * kExpandThreads; }

template <class Real, int kCount>
__device__ __forceinline__ void fold(const Expansion& e, int level) {
  using Place = Column<Real, kCount>;
  const int shift = level * kFoldBits;
  const int64_t rows = e.total >> shift;
  for (int64_t i = first_index(); i < Place::count(e, rows); i += index_stride()) {
    const Place place(e, i, rows);
    if (!scan_notes(e, place.group()).needs_level[level]) continue;
    const Sequences sequences(e, place.group());
    // The last sequence that starts at or before this row of the level.
    const int64_t s = sequences.copied_at(((place.row + 1) << shift) - 1);
    if (s == e.sequences) continue;
    const Copies c(sequences, s);
    const int64_t within = place.row - (c.start >> shift), copy = within / c.length;
    if (copy >= c.whole >> shift) continue;
    const int64_t first = (c.start >> (shift - kFoldBits)) + within + copy * (kFold - 1) * c.length;
    typename Place::Wide sum{};
    place.add(level - 1, first, c.length, kFold, sum);
    *place.folded(level, place.row) = sum;
  }
}

template <class Real, int kCount>
__device__ __forceinline__ void sum_remainders(const Expansion& e) {
  using Place = Column<Real, kCount>;
  for (int64_t i = first_index(); i < Place::count(e, e.rows); i += index_stride()) {
    const Place place(e, i, e.rows);
    const Sequences sequences(e, place.group());
    const int64_t s = sequences.owner(place.row);
    typename Place::Wide sum{};
    if (s < e.sequences) {
      const Copies c(sequences, s);
      const int64_t within = place.row - sequences.first(s);
      const auto add_level = [&](int level, int more) {
        const int64_t copies = c.whole >> (level * kFoldBits), left = copies & (kFold - 1);
        const int64_t first =
            (c.start >> (level * kFoldBits)) + (copies - left) * c.length + within;
        place.add(level, first, c.length, static_cast<int>(left) + more, sum);
      };
      add_level(0, within < c.rest);
      for (int level = 1; c.whole >> (level * kFoldBits); ++level) add_level(level, 0);
    }
    typename Place::Narrow result;
    for (int k = 0; k < kCount; ++k) result.at[k] = from_float<Real>(sum.at[k]);
    static_cast<typename Place::Narrow*>(e.output)[i] = result;
  }
}

#define JAXRNN_SUM_KERNELS(width, count)                                        \
  extern "C" __global__ void __launch_bounds__(kExpandThreads, kResidentBlocks) \
      fold_##width(const SumCall call) {                                        \
    fold<JAXRNN_REAL, count>(call.e, call.level);                               \
  }                                                                             \
  extern "C" __global__ void __launch_bounds__(kExpandThreads, kResidentBlocks) \
      sum_remainders_##width(const SumCall call) {                              \
    sum_remainders<JAXRNN_REAL, count>(call.e);                                 \
  }
JAXRNN_SUM_KERNELS(narrow, 1)
JAXRNN_SUM_KERNELS(wide, 16 / sizeof(JAXRNN_REAL))

}  // namespace jaxrnn::gpu
