// The time loop of a cell whose units never meet: a thread takes one unit through all its steps.
#pragma once

#include "gpu/portable/unit.cuh"
#include "plan/portable_launch.h"

namespace jaxrnn::gpu::portable {

// A thread fetches a batch of steps while it computes the batch before.
template <class Cell, class Real>
class Pointwise {
  using Fetched = typename Unit<Cell, Real>::Fetched;
  static constexpr int kWords = Cell::kSlots * sizeof(AccOf<Real>) / 4;
  static constexpr int kBatch =
      std::max(std::min(std::min(64 / kWords, 512 / Cell::kOperations), chosen::kStepsAhead), 1);

 public:
  __device__ __forceinline__ Pointwise(const Problem& p, const Arrays& a, int64_t index)
      : unit_(p, a, index / p.hidden / p.batch, index / p.hidden % p.batch, index % p.hidden),
        stride_(unit_.row().reversed != Cell::kBackward ? -unit_.row().stride
                                                        : unit_.row().stride) {}

  __device__ __forceinline__ void run() {
    unit_.start();
    int64_t left = unit_.row().length,
            position = unit_.row().position(Cell::kBackward ? left - 1 : 0);
    Fetched now[kBatch], next[kBatch];
    fetch(now, position, left);
#pragma unroll 1
    for (; left >= 2 * kBatch; left -= kBatch, position += kBatch * stride_) {
      fetch(next, position + kBatch * stride_, kBatch);
      compute(now, next, position, kBatch);
    }
#pragma unroll 1
    for (; left > 0; left -= kBatch, position += kBatch * stride_) {
      fetch(next, position + kBatch * stride_, left - kBatch);
      compute(now, next, position, left);
    }
    unit_.save();
    unit_.zero_padding();
  }

 private:
  __device__ __forceinline__ void fetch(Fetched (&batch)[kBatch], int64_t position,
                                        int64_t count) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, position += stride_)
      batch[i] = i < count ? unit_.fetch_at(position) : Fetched{};
  }

  __device__ __forceinline__ void compute(Fetched (&now)[kBatch], const Fetched (&next)[kBatch],
                                          int64_t position, int64_t count) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i, position += stride_) {
      if (i < count) unit_.template advance_at<0>(position, unit_.prepare(now[i]));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) now[i] = next[i];
  }

  Unit<Cell, Real> unit_;
  const int64_t stride_;
};

template <class Cell, class Real>
__device__ __forceinline__ void pointwise_loop(const PortableLaunch& call) {
  const Problem& p = call.problem;
  for (int64_t index = int64_t{blockIdx.x} * kPointwiseThreads + threadIdx.x;
       index < p.groups * p.batch * p.hidden;
       index += int64_t{call.plan.teams} * kPointwiseThreads) {
    Pointwise<Cell, Real>(p, call.arrays, index).run();
  }
}

}  // namespace jaxrnn::gpu::portable
