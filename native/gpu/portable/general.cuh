// The portable time loop for any size: a block runs one row, and keeps nothing on chip.
#pragma once

#include "gpu/portable/stored_row.cuh"
#include "plan/portable_launch.h"

namespace jaxrnn::gpu::portable {

struct GeneralThreads {
  static constexpr int kLanes = kPortableThreads, kUnits = 1;

  template <class Acc>
  static __device__ __forceinline__ Acc rounded(Acc x) {
    return x;
  }
};

// Forward, sums = operand · weights. Backward, sums = weights · operand. The whole block calls it.
// It takes 32 outputs at a time, and each eighth of its threads takes an eighth of the depth.
template <class Cell, class Real, int kProduct>
__device__ __forceinline__ void general_product(const Problem& p, const Arrays& a, int64_t group,
                                                const AccOf<Real>* operand, AccOf<Real>* sums) {
  constexpr ProductShape kShape = Cell::product(kProduct);
  constexpr int kOutputs = 32, kParts = kPortableThreads / kOutputs;
  const int64_t rows = kShape.rows(p.hidden), columns = kShape.columns(p.hidden);
  const int64_t depth = Cell::kBackward ? columns : rows,
                outputs = Cell::kBackward ? rows : columns;
  const Real* const weights =
      static_cast<const Real*>(a.recurrent[kProduct]) + group * rows * columns;
  // Neighbouring threads read neighbouring weights.
  const int own = Cell::kBackward ? threadIdx.x / kParts : threadIdx.x % kOutputs;
  const int part = Cell::kBackward ? threadIdx.x % kParts : threadIdx.x / kOutputs;
  auto* const parts = static_cast<AccOf<Real>*>(shared_memory());
  __syncthreads();
#pragma unroll 1
  for (int64_t first = 0; first < outputs; first += kOutputs) {
    const int64_t output = first + own;
    AccOf<Real> sum = 0;
#pragma unroll 8
    for (int64_t k = part; k < (output < outputs ? depth : 0); k += kParts)
      sum += operand[k] *
             to_float(weights[Cell::kBackward ? output * columns + k : k * columns + output]);
    parts[part * kOutputs + own] = sum;
    __syncthreads();
    if (part == 0 && output < outputs) {
      for (int n = 1; n < kParts; ++n) sum += parts[n * kOutputs + own];
      sums[output] = sum;
    }
    __syncthreads();
  }
}

template <class Cell, class Real>
__device__ __forceinline__ void general_loop(const PortableLaunch& call) {
  using Acc = AccOf<Real>;
  using Units = StoredRow<Cell, Real, GeneralThreads>;
  constexpr int kProducts = Cell::sizes().products, kGates = Cell::sizes().gates;
  const Problem& p = call.problem;
  const Arrays& a = call.arrays;
  Acc* const operand = static_cast<Acc*>(a.workspace) +
                       int64_t{blockIdx.x} * general_lines(Cell::sizes()) * p.hidden;
  Acc* const sums = operand + (Cell::kBackward ? kGates : 1) * p.hidden;
  const RowArrays<Acc> arrays{operand, sums, 1, 0, operand + (1 + kGates) * p.hidden, nullptr};

  for (int64_t index = blockIdx.x; index < p.groups * p.batch; index += call.plan.teams) {
    const int64_t group = index / p.batch;
    const Row row(p, a, group, index % p.batch);
    Units units(p, a, group, index % p.batch, arrays, 0, ceil_div(p.hidden, Units::kRunUnits));
    units.begin();
    for (int64_t i = 0; i < row.length; ++i) {
      for_indices<Cell::sizes().phases()>([&](auto phase) {
        constexpr int kPhase = decltype(phase)::value;
        if constexpr (!Cell::kBackward && kProducts > 0)
          general_product<Cell, Real, kPhase>(p, a, group, operand, sums);
        units.template run_phase<kPhase>(row.position(Cell::kBackward ? row.length - 1 - i : i),
                                         i == 0);
        if constexpr (Cell::kBackward && kProducts > 0)
          general_product<Cell, Real, kProducts - 1 - kPhase>(p, a, group, operand, sums);
      });
    }
    if constexpr (Cell::kBackward && kProducts > 0) {
      if (row.length > 0) units.end();
    }
  }
}

}  // namespace jaxrnn::gpu::portable
