// One call of sequence_expand or of its gradient. Every back end takes these.
//
// The *packed* array is [groups, planes, rows, width], and the *expanded* one has `total` rows.
// Each group has its own counts, which its planes share. The forward kernels read packed rows and
// write expanded ones, and the gradient's go the other way.
#pragma once

#include <cstdint>

#include "plan/problem.h"

namespace jaxrnn {

// An array of int32 or of int64.
struct Integers {
  const void* data;
  bool wide;

  JAXRNN_INLINE int64_t clamped(int64_t index, int64_t least, int64_t most) const {
    const int64_t value =
        wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
    return value < least ? least : value > most ? most : value;
  }
};

// A long run of copies is summed kFold at a time. jaxrnn/_sequence_kernels.py sizes the GPU's
// scratch by these two.
constexpr int kFold = 64;
constexpr int kScanWords = 272;  // of 64 bits, for each group, to find the starts with

struct Expansion {
  int64_t groups, planes, sequences, rows, total;
  int64_t row_bytes;
  Dtype dtype;       // gradient only; a complex number counts as two real ones
  Integers repeats;  // [groups, sequences], any values
  Integers offsets;  // [groups, sequences + 1], never falling; null: every row is a sequence
  const void* input;
  void* output;
  // The workspace.
  int64_t* starts;  // [groups, sequences + 1]: where each one's copies begin, cut at `total`
  void* scratch;    // GPU only
};

// The sequences of one group.
class Sequences {
 public:
  JAXRNN_INLINE Sequences(const Expansion& e, int64_t group)
      : e_(e), group_(group), starts_(e.starts + group * (e.sequences + 1)) {}

  // The packed row at which sequence `s` begins.
  JAXRNN_INLINE int64_t first(int64_t s) const {
    return e_.offsets.data ? e_.offsets.clamped(group_ * (e_.sequences + 1) + s, 0, e_.rows) : s;
  }
  JAXRNN_INLINE int64_t length(int64_t s) const { return first(s + 1) - first(s); }

  JAXRNN_INLINE int64_t repeats(int64_t s) const {
    return e_.repeats.clamped(group_ * e_.sequences + s, 0, e_.total);
  }

  // The expanded rows that sequence `s` asks for, or `total` if that is less.
  JAXRNN_INLINE int64_t size(int64_t s) const {
    const int64_t copies = repeats(s);
    if (!e_.offsets.data) return copies;
    const int64_t rows = length(s);
    if (rows <= 0) return 0;
    const bool may_overflow = static_cast<float>(rows) * static_cast<float>(copies) > 4e18f;
    return may_overflow ? e_.total : cut(rows * copies);
  }
  JAXRNN_INLINE int64_t cut(int64_t row) const { return row < e_.total ? row : e_.total; }

  // The rest needs the starts.
  JAXRNN_INLINE int64_t& start(int64_t s) const { return starts_[s]; }

  // The sequence that an expanded row copies, which is `lowest` or a later one. Past the last copy,
  // the answer is the number of sequences.
  JAXRNN_INLINE int64_t copied_at(int64_t row, int64_t lowest = 0) const {
    return last_where(lowest, e_.sequences, [&](int64_t s) { return starts_[s] <= row; });
  }

  // The sequence of a packed row; the number of sequences if it is in none.
  JAXRNN_INLINE int64_t owner(int64_t row) const {
    if (!e_.offsets.data) return row;
    if (row < first(0)) return e_.sequences;
    return last_where(0, e_.sequences, [&](int64_t s) { return first(s) <= row; });
  }

 private:
  template <class Predicate>
  static JAXRNN_INLINE int64_t last_where(int64_t low, int64_t high, Predicate holds) {
    while (low < high) {
      const int64_t middle = high - ((high - low) >> 1);
      if (holds(middle)) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  const Expansion& e_;
  int64_t group_;
  int64_t* starts_;
};

// The bytes of `scratch` that the GPU needs: the words for the scan, then the folded copies.
inline int64_t gpu_scratch_bytes(const Expansion& e, bool gradient) {
  const int64_t acc_row_bytes = e.row_bytes / size_of(e.dtype) * size_of_acc(e.dtype);
  const int64_t folded = gradient ? e.planes * (e.total / (kFold - 1)) * acc_row_bytes : 0;
  return e.groups * (kScanWords * 8 + folded);
}

}  // namespace jaxrnn
