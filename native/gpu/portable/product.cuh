// A block's matrix product in plain multiply-adds, with its weights kept as near as they fit.
// Threads meet only in shared memory, so nothing here depends on the width of a warp.
#pragma once

#include "gpu/vendor.h"
#include "plan/portable_launch.h"

namespace jaxrnn::gpu::portable {

template <class Acc>
struct alignas(16) Quad {
  Acc at[kPatchSide];
};

// The packed weights are Quads of outputs: [group, block of the team, patch, input, worker].
// A thread keeps its first kHeld patches in registers.
template <class Acc, int kHeld>
class Product {
  static constexpr int kPass = rows_per_pass(sizeof(Acc));

 public:
  // Every thread of the block constructs it.
  __device__ __forceinline__ Product(const PortablePlan& plan, void* shared)
      : plan_(plan), operand_(static_cast<Acc*>(shared)) {
    // The padding must be zeros, and is never written again.
    for (int i = threadIdx.x; i < plan.rows * plan.inputs(); i += kPortableThreads) operand_[i] = 0;
    shared_barrier();
  }

  // A thread reads back only what it stored itself, so no barrier follows.
  __device__ __forceinline__ void load_weights(const void* packed, int64_t group, int member) {
    if (!works()) return;
    const int stride = plan_.workers();
    weights_ = static_cast<const Quad<Acc>*>(packed) + threadIdx.x +
               (group * plan_.team + member) * plan_.patches * kPatchSide * stride;
#pragma unroll
    for (int i = 0; i < kHeld * kPatchSide; ++i) {
      held_[i] = i < plan_.patches * kPatchSide ? weights_[i * stride] : Quad<Acc>{};
    }
    for (int i = 0; i < plan_.shared_patches * kPatchSide; ++i) {
      cache()[i * stride] = weights_[(kHeld * kPatchSide + i) * stride];
    }
  }

  // Shared memory is the operand [row, input], the partial sums [slice, row, output], the cache.
  __device__ __forceinline__ Acc* operand(int row) const { return operand_ + row * plan_.inputs(); }
  __device__ __forceinline__ Acc* partials() const { return operand(plan_.rows); }

  // The first barrier publishes the operand, and also ends the reading of the last results.
  // The second publishes the results, and frees the operand.
  __device__ __forceinline__ void multiply(int rows) const {
    shared_barrier();
    if (works()) {
      int row = 0;
#pragma unroll 1
      for (; row + kPass <= rows; row += kPass) pass<kPass>(row);
      if constexpr (kPass > 2) {
        if (rows & 2) pass<2>(row);
      }
      if (rows & 1) pass<1>(rows - 1);
    }
    shared_barrier();
  }

  // Results `first`, `first + stride`, ... of [row, output]. The slices add in a fixed order.
  template <int kCount>
  __device__ __forceinline__ void results(int first, int stride, Acc (&sums)[kCount]) const {
    for (int i = 0; i < kCount; ++i) sums[i] = 0;
    const Acc* partial = partials() + first;
#pragma unroll 4
    for (int slice = 0; slice < plan_.slices; ++slice, partial += plan_.rows * plan_.outputs()) {
      for (int i = 0; i < kCount; ++i) sums[i] += partial[i * stride];
    }
  }

  __device__ __forceinline__ Acc result(int index) const {
    Acc sum[1];
    results(index, 0, sum);
    return sum[0];
  }

 private:
  __device__ __forceinline__ Quad<Acc>* cache() const {
    return reinterpret_cast<Quad<Acc>*>(partials()) + plan_.rows * plan_.workers() + threadIdx.x;
  }
  __device__ __forceinline__ bool works() const { return slice_ < plan_.slices; }

  template <int kRows>
  __device__ __forceinline__ void add_patch(const Quad<Acc>* inputs, const Quad<Acc>* weights,
                                            int stride, Quad<Acc> (&sums)[kRows]) const {
    Quad<Acc> in[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) in[r] = inputs[r * plan_.slices * plan_.patches];
#pragma unroll
    for (int k = 0; k < kPatchSide; ++k) {
      const Quad<Acc> w = weights[k * stride];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
#pragma unroll
        for (int n = 0; n < kPatchSide; ++n) sums[r].at[n] += in[r].at[k] * w.at[n];
      }
    }
  }

  template <int kRows>
  __device__ __forceinline__ void pass(int row) const {
    const auto* inputs = reinterpret_cast<const Quad<Acc>*>(operand(row)) + slice_ * plan_.patches;
    const int stride = plan_.workers(), cached = kHeld + plan_.shared_patches;
    Quad<Acc> sums[kRows] = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i < plan_.patches) add_patch(inputs + i, held_ + i * kPatchSide, 1, sums);
    }
    constexpr int kUnroll = kRows == kPass ? 1 : 2;  // as far as the registers allow
#pragma unroll kUnroll
    for (int i = kHeld; i < cached; ++i) {
      add_patch(inputs + i, cache() + (i - kHeld) * kPatchSide * stride, stride, sums);
    }
#pragma unroll kUnroll
    for (int i = cached; i < plan_.patches; ++i) {
      add_patch(inputs + i, weights_ + i * kPatchSide * stride, stride, sums);
    }
    auto* out = reinterpret_cast<Quad<Acc>*>(partials()) + quad_;
#pragma unroll
    for (int r = 0; r < kRows; ++r) out[(slice_ * plan_.rows + row + r) * plan_.quads] = sums[r];
  }

  const PortablePlan& plan_;
  Acc* const operand_;
  const int slice_ = threadIdx.x / plan_.quads, quad_ = threadIdx.x % plan_.quads;
  const Quad<Acc>* weights_;
  Quad<Acc> held_[kHeld * kPatchSide];
};

}  // namespace jaxrnn::gpu::portable
