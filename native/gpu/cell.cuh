// What a printed cell is, and what it needs. program/print.cc prints one for each program:
//
//   for_inputs(visit), for_outputs(visit)
//       Call `visit(Port{})` for each sequence that a step reads, or writes.
//   prepare<M>(inputs, vectors, prepared)
//       All that does not depend on the states or the product, so that a loop can do it while it
//       waits. In the backward pass, these are the step's slopes.
//   step<kSegment, M>(prepared, vectors, states, work)
//       One segment of a step. The last updates `states`.
//
// `M` has the functions that each kernel computes at a speed and an accuracy of its own.
#pragma once

#include "gpu/real_types.cuh"
#include "plan/problem.h"

namespace jaxrnn::gpu {

// A sequence, whose blocks are the cell's inputs or stores from kFirst on. The bits of kPassedOn
// are the blocks that `prepare` hands on as they are.
template <int kArray, Storage kStorage, int kBlocks, int kFirst, unsigned kPassedOn>
struct Port {
  static constexpr int array = kArray, first = kFirst, slots = kBlocks ? kBlocks : 1;
  static constexpr bool shared = kBlocks == 0;  // by the units of a row
  static constexpr unsigned passed_on = kPassedOn;

  template <class Real>
  using Number =
      std::conditional_t<kStorage == Storage::kReal, Real,
                         std::conditional_t<kStorage == Storage::kAcc, AccOf<Real>, uint8_t>>;
};

// The length of an array for that many values, since C++ has no empty ones.
constexpr int room_for(int count) { return count ? count : 1; }

// One unit's numbers during a step.
template <class Cell>
struct Work {
  using V = typename Cell::V;

  V product[room_for(Cell::sizes().gates)];  // a phase reads its gates, or backward, writes them
  // To a reduction and back. Also a later operand, or backward, its gradient.
  V passed[kMostReduced];
  V carried[room_for(Cell::sizes().carried)];
  V stores[Cell::kStores], totals[room_for(Cell::sizes().totals)];  // from the last segment
  bool restart;                                                     // likewise, forward
};

template <int kValue>
struct Index {
  static constexpr int value = kValue;
};

// Calls `visit(Index<i>{})` for each i.
template <int kEnd, int kFirst = 0, class Visit>
__device__ __forceinline__ void for_indices(Visit visit) {
  if constexpr (kFirst < kEnd) {
    visit(Index<kFirst>{});
    for_indices<kEnd, kFirst + 1>(visit);
  }
}

// Calls `run(segment)` for each of a phase, and `reduce(segment)` between each and the next.
template <class Cell, int kPhase, class Run, class Reduce>
__device__ __forceinline__ void for_segments(Run run, Reduce reduce) {
  for_indices<Cell::sizes().segments()>([&](auto segment) {
    constexpr Segment kOwn = Cell::segment(decltype(segment)::value);
    if constexpr (kOwn.phase == kPhase) {
      run(segment);
      if constexpr (kOwn.reduced() > 0) reduce(segment);
    }
  });
}

// The product whose gates a phase takes, or whose gradient it gives.
template <class Cell>
constexpr ProductShape product_in(int phase) {
  return Cell::product(Cell::kBackward ? Cell::sizes().products - 1 - phase : phase);
}

// The address stands apart from the test, so that neighbouring weights share its arithmetic.
template <class Real>
struct FoundWeight {
  const Real* address;
  bool exists;  // or else it is zero, and the address is not to be read
};

// What unit `from` of an operand adds to a gate of unit `to`.
template <class Cell, class Real>
__device__ __forceinline__ FoundWeight<Real> find_weight(const Arrays& a, int64_t hidden,
                                                         int64_t group, int from, int gate,
                                                         int to) {
  FoundWeight<Real> found{};
  for_indices<Cell::sizes().products>([&](auto k) {
    constexpr ProductShape kShape = Cell::product(decltype(k)::value);
    if (k.value > 0 && !kShape.has(gate)) return;
    const int64_t rows = kShape.rows(hidden), units = kShape.units(hidden);
    const int64_t line = (group * rows + from) * kShape.gates + gate - kShape.first_gate;
    found = {static_cast<const Real*>(a.recurrent[k.value]) + (line * units + to),
             kShape.has(gate) && from < rows && to < units};
  });
  return found;
}

// What every `M` does in the same way.
struct CommonMath {
  template <class V>
  static __device__ __forceinline__ V multiply(V a, V b) {
    return rounded_product(a, b);
  }
  static __device__ __forceinline__ float multiply_add(float a, float b, float c) {
    return ::fmaf(a, b, c);
  }
  static __device__ __forceinline__ double multiply_add(double a, double b, double c) {
    return ::fma(a, b, c);
  }
  static __device__ __forceinline__ float abs(float x) { return ::fabsf(x); }
  static __device__ __forceinline__ double abs(double x) { return ::fabs(x); }
  template <class V>
  static __device__ __forceinline__ V min(V a, V b) {
    return (a < b) | (a != a) ? a : b;
  }
  template <class V>
  static __device__ __forceinline__ V max(V a, V b) {
    return (a > b) | (a != a) ? a : b;
  }
  // The bits of `after_one` exceed those of 1 by the last bit that is kept.
  template <class V>
  static __device__ __forceinline__ V shorten(V x, V after_one) {
    using Bits = std::conditional_t<sizeof(V) == 4, uint32_t, uint64_t>;
    const Bits bits = bits_as<Bits>(x), last = bits_as<Bits>(after_one) - bits_as<Bits>(V{1});
    const Bits rounded = (bits + last / 2 - ((bits & last) == 0)) & ~(last - 1);
    return x == x ? bits_as<V>(rounded) : x;
  }
};

// Joins two parts of a segment's reduction i.
template <class V>
__device__ __forceinline__ V combined(const Segment& segment, int i, V a, V b) {
  return i < segment.sums ? a + b : CommonMath::max(a, b);
}
template <class V>
__device__ __forceinline__ V neutral(const Segment& segment, int i) {
  return i < segment.sums ? 0 : bits_as<float>(0xff800000u);
}

}  // namespace jaxrnn::gpu
