// The portable time loop for any size: a block runs one row, and keeps nothing on chip. A unit's
// state waits between steps in the arrays that will hold its final value.
#pragma once

#include "gpu/portable/unit.cuh"
#include "plan/portable_launch.h"

namespace jaxrnn::gpu::portable {

// Needs a number per thread of shared memory. The whole block calls each of its functions.
template <class Cell, class Real>
class GeneralRow {
  using Acc = AccOf<Real>;
  static constexpr int kPhases = Cell::sizes().phases(), kProducts = Cell::sizes().products;

 public:
  __device__ __forceinline__ GeneralRow(const Problem& p, const Arrays& a, int64_t index)
      : p_(p),
        a_(a),
        group_(index / p.batch),
        row_(index % p.batch),
        hidden_(p.hidden),
        narrow_(static_cast<Acc*>(a.workspace) +
                blockIdx.x * general_lines(Cell::sizes()) * hidden_),
        wide_(narrow_ + hidden_),
        carried_(wide_ + Cell::sizes().gates * hidden_) {}

  __device__ __forceinline__ void run() {
    const int64_t steps = Row(p_, a_, group_, row_).length;
    if (a_.unfinished && steps == 0) return;
    each([&](auto& unit, int64_t) {
      unit.start();
      unit.save();
      unit.zero_padding();
    });
    for (int64_t i = 0; i < steps; ++i) {
      for_indices<kPhases>([&](auto phase) {
        run_phase<decltype(phase)::value>(Cell::kBackward ? steps - 1 - i : i);
      });
      if constexpr (Cell::kBackward && kProducts > 0) {
        each([&](auto& unit, int64_t j) {
          unit.restore();
          unit.receive(steps - 1 - i, narrow_[j]);
          unit.save();
        });
      }
    }
  }

 private:
  // Calls `visit(unit, its index)` for each of this thread's units.
  template <class Visitor>
  __device__ __forceinline__ void each(Visitor visit) const {
#pragma unroll 1
    for (int64_t j = threadIdx.x; j < hidden_; j += kPortableThreads) {
      Unit<Cell, Real> unit(p_, a_, group_, row_, j);
      visit(unit, j);
    }
  }

  template <int kPhase>
  __device__ __forceinline__ void run_phase(int64_t step) {
    if constexpr (!Cell::kBackward && kProducts > 0) {
      if constexpr (kPhase == 0) {
        each([&](auto& unit, int64_t j) {
          unit.restore();
          narrow_[j] = unit.template operand<0>();
        });
      }
      __syncthreads();
      multiply<kPhase>();
      __syncthreads();
    }
    for_segments<Cell, kPhase>([&](auto segment) { run_segment<decltype(segment)::value>(step); },
                               [&](auto segment) { reduce<decltype(segment)::value>(); });
    if constexpr (Cell::kBackward && kProducts > 0) {
      __syncthreads();
      multiply_transposed<kProducts - 1 - kPhase>();
    }
  }

  template <int kSegment>
  __device__ __forceinline__ void run_segment(int64_t step) {
    constexpr Segment kOwn = Cell::segment(kSegment);
    constexpr bool kBegins = kSegment == 0 || !Cell::segment(kSegment - 1).reduced();  // its phase
    constexpr bool kLast = kSegment + 1 == Cell::sizes().segments();
    constexpr bool kEnds = !kOwn.reduced();  // its phase
    Acc parts[kMostReduced];
    for (int i = 0; i < kMostReduced; ++i) parts[i] = neutral<Acc>(kOwn, i);
    each([&](auto& unit, int64_t j) {
      Work<Cell>& work = unit.work;
      const auto inputs = unit.fetch(step);
      unit.restore();
      for (int k = 0; kSegment > 0 && k < Cell::sizes().carried; ++k)
        work.carried[k] = carried_[k * hidden_ + j];
      for (int i = 0; !kBegins && i < kMostReduced; ++i) work.passed[i] = passed_[i];
      if (kBegins && Cell::kBackward && kOwn.phase > 0) work.passed[0] = narrow_[j];
      for (int g = 0; kBegins && !Cell::kBackward && g < Cell::sizes().gates; ++g) {
        if (Cell::product(kOwn.phase).has(g)) work.product[g] = wide_[g * hidden_ + j];
      }

      unit.template advance<kSegment>(step, unit.prepare(inputs));

      if (kLast) unit.save();
      for (int k = 0; !kLast && k < Cell::sizes().carried; ++k)
        carried_[k * hidden_ + j] = work.carried[k];
      for (int i = 0; i < kOwn.reduced(); ++i)
        parts[i] = combined(kOwn, i, parts[i], work.passed[i]);
      if constexpr (kEnds && Cell::kBackward) {
        for (int g = 0; g < Cell::sizes().gates; ++g)
          wide_[g * hidden_ + j] = unit.template gradient<kOwn.phase>(g);
      } else if constexpr (kEnds && !kLast) {
        narrow_[j] = unit.template operand<kOwn.phase + 1>();
      }
    });
    for (int i = 0; i < kOwn.reduced(); ++i) passed_[i] = parts[i];
  }

  template <int kSegment>
  __device__ __forceinline__ void reduce() {
    constexpr Segment kOwn = Cell::segment(kSegment);
    for_indices<kOwn.reduced()>([&](auto i) {
      partials_[threadIdx.x] = passed_[i.value];
      __syncthreads();
      passed_[i.value] =
          reduced(kOwn, i.value, partials_,
                  hidden_ < kPortableThreads ? static_cast<int>(hidden_) : kPortableThreads);
      __syncthreads();
    });
  }

  template <int kProduct>
  __device__ __forceinline__ const Real* weights() const {
    constexpr ProductShape kShape = Cell::product(kProduct);
    return static_cast<const Real*>(a_.recurrent[kProduct]) +
           group_ * kShape.rows(hidden_) * kShape.columns(hidden_);
  }

  // wide = narrow · weights. A thread takes its own units' columns.
  template <int kProduct>
  __device__ __forceinline__ void multiply() const {
    constexpr ProductShape kShape = Cell::product(kProduct);
    const int64_t units = kShape.units(hidden_);
#pragma unroll 1
    for (int64_t j = threadIdx.x; j < hidden_; j += kPortableThreads) {
      Acc sums[kShape.gates] = {};
#pragma unroll 4
      for (int64_t k = 0; k < (j < units ? kShape.rows(hidden_) : 0); ++k) {
        for (int g = 0; g < kShape.gates; ++g)
          sums[g] += narrow_[k] * to_float(weights<kProduct>()[(k * kShape.gates + g) * units + j]);
      }
      for (int g = 0; g < kShape.gates; ++g) wide_[(kShape.first_gate + g) * hidden_ + j] = sums[g];
    }
  }

  // narrow = weights · wide. Neighbouring threads share a row of weights, to read it together.
  template <int kProduct>
  __device__ __forceinline__ void multiply_transposed() const {
    constexpr ProductShape kShape = Cell::product(kProduct);
    constexpr int kTogether = 16;
    const int part = threadIdx.x % kTogether;
    const int64_t units = kShape.units(hidden_);
    for (int64_t first = 0; first < hidden_; first += kPortableThreads / kTogether) {
      const int64_t j = first + threadIdx.x / kTogether;
      Acc sum = 0;
#pragma unroll 1
      for (int g = 0; g < (j < kShape.rows(hidden_) ? kShape.gates : 0); ++g) {
        const Real* line = weights<kProduct>() + (j * kShape.gates + g) * units;
        const Acc* gradient = wide_ + (kShape.first_gate + g) * hidden_;
#pragma unroll 8
        for (int64_t n = part; n < units; n += kTogether) sum += gradient[n] * to_float(line[n]);
      }
      partials_[threadIdx.x] = sum;
      __syncthreads();
      if (part == 0 && j < hidden_) {
        for (int i = 1; i < kTogether; ++i) sum += partials_[threadIdx.x + i];
        narrow_[j] = sum;
      }
      __syncthreads();
    }
  }

  const Problem& p_;
  const Arrays& a_;
  const int64_t group_, row_, hidden_;
  Acc *const narrow_, *const wide_,
                          *const carried_;  // the block's workspace: [H], [G·H], [carried·H]
  Acc* const partials_ = static_cast<Acc*>(shared_memory());
  Acc passed_[kMostReduced] = {};
};

template <class Cell, class Real>
__device__ __forceinline__ void general_loop(const PortableLaunch& call) {
  const Problem& p = call.problem;
  for (int64_t index = blockIdx.x; index < p.groups * p.batch; index += call.plan.teams)
    GeneralRow<Cell, Real>(p, call.arrays, index).run();
}

}  // namespace jaxrnn::gpu::portable
