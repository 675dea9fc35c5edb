// What a printed cell is, and what it needs. program/print.cc prints one for each program:
//
//   for_inputs(visit), for_outputs(visit)
//       Call `visit(Port{})` for each sequence that a step reads, or writes.
//   prepare<M>(inputs, vectors, prepared)
//       All that does not depend on the states or the product, so that a loop can do it while it
//       waits. In the backward pass, these are the step's slopes.
//   step<M>(prepared, vectors, product, states, stores, totals) -> restart
//       Updates `states`. It reads `product` in the forward pass, and writes its gradient there in
//       the backward pass.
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
};

}  // namespace jaxrnn::gpu
