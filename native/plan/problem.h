// One call of the recurrence: its sizes and its arrays. Every back end takes these.
//
// V weight sets and D directions make V·D groups that never interact. A *sequence* array is
// [V, B, T, D, w], or [V, T, B, D, w] when time major, so that both directions share one input
// projection and neither layout is transposed. `real` is the computation's type, and `acc` is
// float, or double when real is.
#pragma once

// GPU kernels include this too, so it holds nothing of the host's library.
#include "program/sizes.h"

namespace jaxrnn {

struct Program;

// A size that is symbolic while the program is lowered. Handlers never see it.
constexpr int64_t kUnknown = -1;

struct Problem {
  const Program* program;
  CellSizes cell;  // the program's
  Dtype dtype;
  bool backward;  // the program's
  bool exact;     // float32 must be true float32, not TF32-class
  int64_t groups, batch, steps, hidden;
  int directions = 1;
  bool time_major = false;
  bool reverse = false;
  bool inference = false;  // a forward pass that saves nothing; only the estimates of speed use it
  bool ragged = false;     // the call has lengths, and room to order its rows by them
  // If not 0, the forward loop forms x·W itself, and input 0 is x: real [V, B, T, features], or
  // time major.
  int64_t features = 0;
  // A *window* is a forward call that runs `steps` times from the middle of its sequences, and
  // leaves the others as they are. It has one direction, no lengths, and no backup (hand_over.h).
  bool is_window = false;
  int64_t times_before = 0, times_after = 0;

  JAXRNN_INLINE int64_t all_times() const { return times_before + steps + times_after; }
};

// The workspace is `fixed + groups * (per_group + batch * per_row)` bytes, on any device.
struct Workspace {
  int64_t fixed = 0, per_group = 0, per_row = 0;

  int64_t bytes(const Problem& p) const {
    return fixed + p.groups * (per_group + p.batch * per_row);
  }
};

// The program says how many there are of each kind, and gives each sequence's form. Past a row's
// length, inputs are never read and outputs are written as zeros. A kernel may skip gates that it
// writes in place, whose padding must be zeros beforehand.
struct Arrays {
  const void* recurrent[kMostProducts];  // real [V, D, rows, columns]
  const void* vectors;                   // acc [V, D, K, H]
  const int32_t* lengths;                // [V, B], any values; null: all T
  const void* initial[kMostStates];      // acc [V, D, B, H]; null: zeros
  const void* inputs[kMostSequences];
  void* outputs[kMostSequences];  // a product's gates may be that input itself
  void* final[kMostStates];       // acc [V, D, B, H]
  void* totals;                   // acc [V, D, B, totals, H]: summed over time, not over rows
  void* workspace;
  const void* input_weights;  // with `features`: real [V, features, D, columns]
  // What one GPU kernel leaves to the next (hand_over.h): whether any row has steps left, and then
  // how many each has, as [V, D, B]. Null where one kernel does all. A window has it as a result.
  int32_t* unfinished;
  // For a window after the first, `unfinished` of the one before. This one finds its weights packed
  // in the workspace, and runs no step if that one has left any.
  const int32_t* unfinished_before;
};

template <class Int>
JAXRNN_INLINE Int clamped(Int length, Int steps) {
  return length < 0 ? 0 : length > steps ? steps : length;
}

// Where one batch row of one group lies. A position times an array's width is an offset into it.
// Each row counts its steps from its own start, so a reversed row begins at its last valid time.
struct Row {
  int64_t origin;  // the position of time 0
  int64_t stride;  // from one time to the next
  int64_t length;
  bool reversed;

  JAXRNN_INLINE Row(const Problem& p, const int32_t* lengths, int64_t group, int64_t row) {
    const int64_t set = group / p.directions, direction = group % p.directions;
    const int64_t first = p.time_major ? (set * p.all_times() + p.times_before) * p.batch + row
                                       : (set * p.batch + row) * p.all_times() + p.times_before;
    origin = first * p.directions + direction;
    stride = (p.time_major ? p.batch : 1) * p.directions;
    length = lengths ? lengths[set * p.batch + row] : p.steps;
    length = clamped(length, p.steps);
    reversed = p.reverse || direction == 1;
  }

  // Only the steps that an earlier kernel has left, if there was one.
  JAXRNN_INLINE Row(const Problem& p, const Arrays& a, int64_t group, int64_t row)
      : Row(p, a.lengths, group, row) {
    if (!a.unfinished) return;
    const int64_t left = a.unfinished[1 + group * p.batch + row];
    if (!reversed) origin += (length - left) * stride;
    length = left;
  }

  // The position of the row's `step`. Steps from `length` to T - 1 cover its padding.
  JAXRNN_INLINE int64_t position(int64_t step) const {
    return origin + stride * (reversed && step < length ? length - 1 - step : step);
  }
};

}  // namespace jaxrnn
