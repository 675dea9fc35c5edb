// One call of the recurrence: its sizes and its arrays. Every back end takes these.
//
// V weight sets and D directions make V·D groups that never interact. A *sequence* array is
// [V, B, T, D, w], or [V, T, B, D, w] when time major, so that both directions share one input
// projection and neither layout is transposed. `real` is the computation's type, and `acc` is
// float, or double when real is.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "cells/cells.h"

namespace jaxrnn {

// A message for the user, or nothing on success.
using Failure = std::optional<std::string>;

enum class Dtype { kFloat16, kBfloat16, kFloat32, kFloat64 };

constexpr int size_of(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}
constexpr int size_of_acc(Dtype dtype) { return dtype == Dtype::kFloat64 ? 8 : 4; }

template <class A, class B>
JAXRNN_INLINE constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}
template <class A, class B>
JAXRNN_INLINE constexpr A round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// A cell's constants, for code that is not compiled per cell.
struct CellInfo {
  const char* name;
  int gates, vectors;
  bool has_c, has_extra, split_gradient;
  Range range;
};

inline std::optional<CellInfo> find_cell(std::string_view name) {
  std::optional<CellInfo> info;
  with_cell(name, [&](auto c) {
    info = {c.kName, c.kGates, c.kVectors, c.kHasC, c.kHasExtra, c.kSplitGradient, c.kRange};
  });
  return info;
}

// A size that is symbolic while the program is lowered. Handlers never see it.
constexpr int64_t kUnknown = -1;

struct Problem {
  CellInfo cell;
  Dtype dtype;
  bool backward;
  bool exact;  // float32 must be true float32, not TF32-class
  int64_t groups, batch, steps, hidden;
  int directions = 1;
  bool time_major = false;
  bool reverse = false;
  double clip = 0;
  bool inference = false;  // a forward pass that saves nothing; only the estimates of speed use it
};

// The workspace is `fixed + groups * (per_group + batch * per_row)` bytes, on any device.
struct Workspace {
  int64_t fixed = 0, per_group = 0, per_row = 0;

  int64_t bytes(const Problem& p) const {
    return fixed + p.groups * (per_group + p.batch * per_row);
  }
};

// An optional array is null when absent, and then stands for zeros.
struct SharedArrays {
  const void* recurrent;   // real [V, D, H, G·H]
  const void* vectors;     // acc [V, D, K, H]
  const int32_t* lengths;  // [V, B], any values; null: all T
  const uint8_t* resets;   // [V, *, D], optional: zero the state before this position
  void* workspace;
};

// Past a row's length, sequences are never read and are written as zeros.
struct ForwardArrays : SharedArrays {
  const void* gates;  // real sequence, G·H wide: x·W
  const void* h0;     // acc [V, D, B, H], optional
  const void* c0;     // likewise
  void* y;            // real sequence, H wide
  void* h;            // acc [V, D, B, H]
  void* c;            // likewise; null unless the cell has one
  // The residuals: the fields of `Saved`. All are null in inference.
  void* saved;   // real sequence, G·H wide; may be `gates` itself
  void* extra;   // acc sequence, H wide; null unless the cell has one
  void* h_seen;  // real sequence, H wide
};

struct BackwardArrays : SharedArrays {
  const void* saved;
  const void* extra;
  const void* h_seen;
  const void* dy;   // real sequence, H wide, optional
  const void* dh;   // acc [V, D, B, H], optional
  const void* dc;   // likewise
  void* d_gates;    // real sequence, G·H wide; may be `saved` itself
  void* d_product;  // likewise, but its own memory; null unless the cell splits its gradient
  void* d_vectors;  // acc [V, D, B, K, H]: summed over time, not over rows
  void* dh0;        // acc [V, D, B, H]
  void* dc0;        // likewise; null unless the cell has a c
};

// Where one batch row of one group lies. A position times an array's width is an offset into it.
// Each row counts its steps from its own start, so a reversed row begins at its last valid time.
struct Row {
  int64_t origin;  // the position of time 0
  int64_t stride;  // from one time to the next
  int64_t length;
  bool reversed;

  JAXRNN_INLINE Row(const Problem& p, const int32_t* lengths, int64_t group, int64_t row) {
    const int64_t set = group / p.directions, direction = group % p.directions;
    const int64_t first = set * p.batch * p.steps + (p.time_major ? row : row * p.steps);
    origin = first * p.directions + direction;
    stride = (p.time_major ? p.batch : 1) * p.directions;
    length = lengths ? lengths[set * p.batch + row] : p.steps;
    length = length < 0 ? 0 : length > p.steps ? p.steps : length;
    reversed = p.reverse || direction == 1;
  }

  // The position of the row's `step`. Steps from `length` to T - 1 cover its padding.
  JAXRNN_INLINE int64_t position(int64_t step) const {
    return origin + stride * (reversed && step < length ? length - 1 - step : step);
  }
};

}  // namespace jaxrnn
