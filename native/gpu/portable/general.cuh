// The portable time loops for any size: a block runs one row, and keeps nothing on chip. A unit's
// state waits between steps in the arrays that will hold its final value.
#pragma once

#include "gpu/portable/unit.cuh"
#include "plan/portable_launch.h"

namespace jaxrnn::gpu::portable {

// One row's weights and its part of the workspace.
template <class Cell, class Real>
struct GeneralRow {
  using Acc = AccOf<Real>;
  int64_t group, row, hidden, width;
  const Real* weights;  // [H, G·H]
  Acc *narrow, *wide;   // [H] and [G·H]

  __device__ __forceinline__ GeneralRow(const Problem& p, const Arrays& a, int64_t index)
      : group(index / p.batch),
        row(index % p.batch),
        hidden(p.hidden),
        width(Cell::sizes().gates * hidden),
        weights(static_cast<const Real*>(a.recurrent) + group * hidden * width),
        narrow(static_cast<Acc*>(a.workspace) + index * (hidden + width)),
        wide(narrow + hidden) {}

  // Calls `visit(unit, its index)` for each of this thread's units.
  template <class Visitor>
  __device__ __forceinline__ void each(const Problem& p, const Arrays& a, Visitor visit) const {
#pragma unroll 1
    for (int64_t j = threadIdx.x; j < hidden; j += kPortableThreads) {
      Unit<Cell, Real> unit(p, a, group, row, j);
      visit(unit, j);
    }
  }

  __device__ __forceinline__ void start(const Problem& p, const Arrays& a) const {
    each(p, a, [&](auto& unit, int64_t) {
      unit.start();
      unit.save();
      unit.zero_padding();
    });
  }

  // One unit's columns of narrow · weights.
  __device__ __forceinline__ void multiply(int64_t j, Acc* sums) const {
#pragma unroll 4
    for (int64_t k = 0; k < hidden; ++k) {
      for (int g = 0; g < Cell::sizes().gates; ++g) {
        sums[g] += narrow[k] * to_float(weights[k * width + g * hidden + j]);
      }
    }
  }

  // narrow = weights · wide. Neighbouring threads share a row of weights, to read it together.
  __device__ __forceinline__ void multiply_transposed(Acc* partials) const {
    constexpr int kTogether = 16;
    const int part = threadIdx.x % kTogether;
    for (int64_t first = 0; first < hidden; first += kPortableThreads / kTogether) {
      const int64_t j = first + threadIdx.x / kTogether;
      Acc sum = 0;
#pragma unroll 8
      for (int64_t n = j < hidden ? part : width; n < width; n += kTogether) {
        sum += wide[n] * to_float(weights[j * width + n]);
      }
      partials[threadIdx.x] = sum;
      __syncthreads();
      if (part == 0 && j < hidden) {
        for (int i = 1; i < kTogether; ++i) sum += partials[threadIdx.x + i];
        narrow[j] = sum;
      }
      __syncthreads();
    }
  }
};

template <class Cell, class Real>
__device__ __forceinline__ void general_forward(const Problem& p, const PortablePlan& plan,
                                                const Arrays& a) {
  for (int64_t index = blockIdx.x; index < p.groups * p.batch; index += plan.teams) {
    const GeneralRow<Cell, Real> r(p, a, index);
    r.start(p, a);
    const int64_t steps = Row(p, a.lengths, r.group, r.row).length;
    for (int64_t step = 0; step < steps; ++step) {
      r.each(p, a, [&](auto& unit, int64_t j) {
        unit.restore();
        r.narrow[j] = unit.operand();
      });
      __syncthreads();
      r.each(p, a, [&](auto& unit, int64_t j) {
        const auto inputs = unit.fetch(step);
        unit.restore();
        AccOf<Real> sums[Cell::sizes().gates] = {};
        r.multiply(j, sums);
        unit.advance(step, unit.prepare(inputs), sums);
        unit.save();
      });
      __syncthreads();
    }
  }
}

// Needs a number per thread of shared memory.
template <class Cell, class Real>
__device__ __forceinline__ void general_backward(const Problem& p, const PortablePlan& plan,
                                                 const Arrays& a) {
  for (int64_t index = blockIdx.x; index < p.groups * p.batch; index += plan.teams) {
    const GeneralRow<Cell, Real> r(p, a, index);
    r.start(p, a);
    for (int64_t step = Row(p, a.lengths, r.group, r.row).length - 1; step >= 0; --step) {
      r.each(p, a, [&](auto& unit, int64_t j) {
        unit.restore();
        unit.undo(step, unit.prepare(unit.fetch(step)), r.wide + j, r.hidden);
        unit.save();
      });
      __syncthreads();
      r.multiply_transposed(static_cast<AccOf<Real>*>(shared_memory()));
      r.each(p, a, [&](auto& unit, int64_t j) {
        unit.restore();
        unit.receive(step, r.narrow[j]);
        unit.save();
      });
    }
  }
}

}  // namespace jaxrnn::gpu::portable
