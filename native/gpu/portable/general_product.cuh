// The general kernel's matrix product, which all blocks of a team share.
//
// Operands, weights and results are all in global memory. A block takes 32 outputs of 16 rows at a
// time, and each eighth of its threads takes an eighth of the depth.
#pragma once

#include "gpu/portable/unit.cuh"
#include "gpu/wait.cuh"
#include "plan/portable_launch.h"

namespace jaxrnn::gpu::portable {

// The whole block calls each of its functions.
template <class Acc>
class GeneralProduct {
  static constexpr int kOutputs = 32, kParts = kPortableThreads / kOutputs;
  static constexpr int kRows = kGeneralRows, kPitch = kGeneralPitch, kDepth = kPortableThreads;
  // Hopper's assembler finds registers for the loads of all rows at once. Others may spill.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
  static constexpr int kRowsInFlight = kRows;
#else
  static constexpr int kRowsInFlight = 4;
#endif

 public:
  __device__ __forceinline__ explicit GeneralProduct(const PortableLaunch& call)
      : team_(call.plan.team), rounds_(static_cast<uint64_t*>(call.arrays.workspace)) {}

  // Calls `put(row, output, sum)` with the sum over k of `operand(row, k) * weight(k, output)`.
  // Before and after, each block sees all that the others have written. `kTransposed` says that
  // weights lie next to each other along k, and not along the outputs.
  template <bool kTransposed, class Operand, class Weight, class Put>
  __device__ __forceinline__ void run(int rows, int64_t depth, int64_t outputs, Operand operand,
                                      Weight weight, Put put) {
    const int own = kTransposed ? threadIdx.x / kParts : threadIdx.x % kOutputs;
    const int part = kTransposed ? threadIdx.x % kParts : threadIdx.x / kOutputs;
    const int passes = ceil_div(rows, kRows);
    meet();
#pragma unroll 1
    for (int64_t i = blockIdx.x % team_; i < ceil_div(outputs, kOutputs) * passes; i += team_) {
      const int64_t first_output = i / passes * kOutputs;
      const int first_row = i % passes * kRows;
      Acc sums[kRows] = {};
#pragma unroll 1
      for (int64_t first = 0; first < depth; first += kDepth) {
        Acc weights[kDepth / kParts];
#pragma unroll
        for (int n = 0; n < kDepth / kParts; ++n) {
          const int64_t k = first + n * kParts + part;
          weights[n] =
              k < depth && first_output + own < outputs ? weight(k, first_output + own) : 0;
        }
#pragma unroll kRowsInFlight
        for (int r = 0; r < kRows; ++r) {
          const bool exists = first_row + r < rows && first + threadIdx.x < depth;
          staged_[threadIdx.x * kPitch + r] =
              exists ? operand(first_row + r, first + threadIdx.x) : 0;
        }
        __syncthreads();
#pragma unroll
        for (int n = 0; n < kDepth / kParts; ++n) {
#pragma unroll
          for (int r = 0; r < kRows; ++r)
            sums[r] += weights[n] * staged_[(n * kParts + part) * kPitch + r];
        }
        __syncthreads();
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) staged_[(part * kOutputs + own) * kPitch + r] = sums[r];
      __syncthreads();
      const int output = threadIdx.x % kOutputs;
      for (int r = threadIdx.x / kOutputs; r < kRows; r += kParts) {
        Acc sum = 0;
        for (int n = 0; n < kParts; ++n) sum += staged_[(n * kOutputs + output) * kPitch + r];
        if (first_row + r < rows && first_output + output < outputs)
          put(first_row + r, first_output + output, sum);
      }
      __syncthreads();
    }
    meet();
  }

 private:
  // A barrier of the team. Each block counts its meetings in a word of its own.
  __device__ __forceinline__ void meet() {
    __syncthreads();
    if (team_ == 1) return;
    ++round_;
    if (threadIdx.x == 0) {
      __threadfence();
      store_word(rounds_ + blockIdx.x, round_);
    }
    for (int block = threadIdx.x; block < team_; block += kPortableThreads) {
      for (uint32_t polls = 0; load_word(rounds_ + block) < round_;) count_poll(polls);
      __threadfence();
    }
    __syncthreads();
  }

  const int team_;
  uint64_t* const rounds_;
  uint64_t round_ = 0;
  Acc* const staged_ = static_cast<Acc*>(__builtin_assume_aligned(shared_memory(), 16));
};

}  // namespace jaxrnn::gpu::portable
