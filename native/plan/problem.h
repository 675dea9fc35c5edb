// One call of the recurrence: its sizes and its arrays. Every back end takes these.
//
// V weight sets and D directions make V·D groups that never interact. A *sequence* array is
// [V, B, T, D, w], or [V, T, B, D, w] when time major, so that both directions share one input
// projection and neither layout is transposed. `real` is the computation's type, and `acc` is
// float, or double when real is.
#pragma once

#include <cstdint>

// GPU kernels include this too, so it holds nothing of the host's library.
#if defined(__CUDACC__) || defined(__HIPCC__) || defined(__HIPCC_RTC__)
#define JAXRNN_INLINE __device__ inline __attribute__((always_inline))
#else
#define JAXRNN_INLINE inline __attribute__((always_inline))
#endif

namespace jaxrnn {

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

// The limits of a program. jaxrnn/_cells/program.py holds cells to them.
constexpr int kMostGates = 16, kMostStates = 24, kMostVectors = 48, kMostSequences = 40;
constexpr int kMostProducts = 8;

enum class Storage { kReal, kAcc, kByte };  // a byte is a truth value

// The form of a sequence array.
struct Sequence {
  Storage storage;
  int blocks;  // of H numbers at each position; 0 for one number, which all units share

  constexpr int slots() const { return blocks ? blocks : 1; }  // the numbers that one unit sees
  constexpr int64_t width(int64_t hidden) const { return blocks ? blocks * hidden : 1; }
  constexpr int item_bytes(Dtype dtype) const {
    return storage == Storage::kReal  ? size_of(dtype)
           : storage == Storage::kAcc ? size_of_acc(dtype)
                                      : 1;
  }
};

// One of a step's products. It takes the first `depth` units of its operand to the first `width`
// units of each of its gates, and the other units to zeros. 0 stands for all H.
struct ProductShape {
  int first_gate, gates;
  int depth, width;

  constexpr int64_t rows(int64_t hidden) const { return depth ? depth : hidden; }
  constexpr int64_t units(int64_t hidden) const { return width ? width : hidden; }
  constexpr int64_t columns(int64_t hidden) const { return gates * units(hidden); }
  constexpr bool has(int gate) const { return gate >= first_gate && gate < first_gate + gates; }
};

// A step runs in *segments*. Between two, a row's units exchange data: in a product, which begins
// the next *phase*, or else in up to kMostReduced reductions, of which the sums come first.
constexpr int kMostReduced = 4;
struct Segment {
  int phase;
  int sums, maxima;  // that follow it

  constexpr int reduced() const { return sums + maxima; }
};

// What the planners need to know of a program.
struct CellSizes {
  int gates, states, vectors, totals;
  int burden;    // on a thread's registers: 4 for an LSTM, and one more for each further number
  bool bounded;  // forward: whether the program knows a bound on state 0
  int products;
  int reductions;               // the segments that end in some
  int carried;                  // the numbers that a unit keeps from one segment for a later one
  const ProductShape* shapes;   // of the products
  int slots, prepared, stores;  // the numbers that a unit reads, prepares and writes in a step

  constexpr int phases() const { return products ? products : 1; }
  constexpr int segments() const { return phases() + reductions; }
};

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
    const int64_t first = set * p.batch * p.steps + (p.time_major ? row : row * p.steps);
    origin = first * p.directions + direction;
    stride = (p.time_major ? p.batch : 1) * p.directions;
    length = lengths ? lengths[set * p.batch + row] : p.steps;
    length = clamped(length, p.steps);
    reversed = p.reverse || direction == 1;
  }

  // The position of the row's `step`. Steps from `length` to T - 1 cover its padding.
  JAXRNN_INLINE int64_t position(int64_t step) const {
    return origin + stride * (reversed && step < length ? length - 1 - step : step);
  }
};

}  // namespace jaxrnn
