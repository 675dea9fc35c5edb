// The wide kernel, for what `kernel_source` has put in the namespace `chosen`. Every warp
// multiplies, applies the cell and moves memory, and only the operand passes between them.
#pragma once

#include "gpu/tensor/pack.cuh"
#include "gpu/tensor/wide/cells.cuh"

namespace jaxrnn::gpu {

template <class T>
JAXRNN_DEVICE void play_wide(const T& block) {
  Carrier<T> carrier(block);
  WideCells<T> cells(block);
  WideProduct<T> product(block);  // last, since its weights leave few registers
  typename WideProduct<T>::Given given = {};
  typename WideProduct<T>::Taken taken;

  // Hands over a round's operand and inputs, and the outputs of the round before. With one barrier,
  // a warp may write the next of each while another still reads this one, so there are two buffers.
  const auto meet = [&](uint32_t round) {
    if constexpr (T::kScaled) {
      product.measure(given);
      __syncthreads();
      carrier.drain(round - 1);
    }
    product.put(round, given);
    carrier.await(round);
    __syncthreads();
    carrier.fetch(round);
    if constexpr (!T::kScaled) carrier.drain(round - 1);
  };

  cells.begin(given);
#pragma unroll 1
  for (uint32_t round = 0;; ++round) {
    meet(round);
    if (round == block.steps) break;
    product.multiply(round, taken);
    cells.run(round, taken, given);
  }
  if constexpr (T::kBackward) {
    product.multiply(block.steps, taken);
    cells.receive(block.steps, taken);
  }
  cells.finish();
  carrier.clear_padding();
}

using ChosenBlock =
    WideBlock<chosen::Cell, chosen::Real, chosen::kShape, chosen::kHidden, chosen::kInputBytes,
              chosen::kOutputBytes, chosen::kFeatures, chosen::kNumbers>;

extern "C" __global__ __launch_bounds__(ChosenBlock::kBlockThreads, 1) void JAXRNN_LOOP(
    const __grid_constant__ TensorLaunch call) {
  extern __shared__ __align__(128) Packet shared[];
  if (halts(call)) return;
  play_wide(ChosenBlock(call, shared_address(shared)));
}

extern "C" __global__ __launch_bounds__(kPackingThreads<ChosenBlock>, 1) void tensor_pack(
    const __grid_constant__ TensorLaunch call) {
  pack_weights<ChosenBlock>(call);
}

}  // namespace jaxrnn::gpu
