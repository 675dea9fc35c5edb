// Multiplies the known tiles in one wave, on the matrix cores JAXRNN_CORES.
#pragma once

#include "gpu/portable/matrix/cores.cuh"
#include "gpu/portable/matrix/known_tiles.h"

namespace jaxrnn::gpu::portable {

template <MatrixCores kCores, class Real>
__device__ __forceinline__ void multiply_known_tiles(float (&results)[16][kFragmentOutputs]) {
  using OwnLane = Lane<kCores>;
  const OwnLane lane{static_cast<int>(threadIdx.x)};
  uint32_t weights[OwnLane::kWeightWords], operand[OwnLane::kOperandWords];
#pragma unroll
  for (int word = 0; word < OwnLane::kWeightWords; ++word) {
    const int input = lane.weight_input(word), output = lane.weight_output(word);
    weights[word] = pack_pair<Real>(known_weight(input, output), known_weight(input + 1, output));
  }
#pragma unroll
  for (int word = 0; word < OwnLane::kOperandWords; ++word) {
    const int row = lane.operand_row(), input = lane.first_input() + 2 * word;
    operand[word] = pack_pair<Real>(known_operand(row, input), known_operand(row, input + 1));
  }
  float sums[OwnLane::kSums] = {};
#pragma unroll
  for (int nth = 0; nth < OwnLane::kInstructions; ++nth)
    OwnLane::template multiply<Real>(nth, weights, operand, sums);
#pragma unroll
  for (int i = 0; i < OwnLane::kSums; ++i) {
    results[lane.sum_row(i / 2)][lane.sum_output(i / 2) + i % 2] =
        sums[OwnLane::sum_register(i / 2, i % 2)];
  }
}

template <MatrixCores kCores>
__device__ __forceinline__ void multiply_known_tiles(KnownSums& sums) {
  multiply_known_tiles<kCores, Half>(sums.at[0]);
  if constexpr (has_bfloat16(kCores)) multiply_known_tiles<kCores, Bfloat16>(sums.at[1]);
}

}  // namespace jaxrnn::gpu::portable

// A variable of the module needs no allocation, and so nothing that could wait for the device.
extern "C" {
__device__ jaxrnn::gpu::KnownSums known_sums;

__global__ void __launch_bounds__(64) check_matrix_cores() {
  jaxrnn::gpu::portable::multiply_known_tiles<jaxrnn::MatrixCores::JAXRNN_CORES>(known_sums);
}
}
