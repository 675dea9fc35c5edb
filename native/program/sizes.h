// The types and sizes of a program, without its operations. This is all that a planner or a time
// loop needs to know of most programs.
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

// The limits of a program. jaxrnn/_dense/program.py holds cells to them.
constexpr int kMostGates = 48, kMostStates = 24, kMostVectors = 48, kMostSequences = 64;
constexpr int kMostProducts = 16;
constexpr int kMostProductGates = 16;  // of one product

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
constexpr int kMostReduced = 4, kFewUnits = 32;
struct Segment {
  int phase;
  int sums, maxima;  // that follow it
  int of_few = 0;    // how many of the maxima concern only the first kFewUnits units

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

}  // namespace jaxrnn
