// The tensor-core kernels for what `kernel_source` has put in the namespace `chosen`.
#pragma once

#include "gpu/tensor/backward_cells.cuh"
#include "gpu/tensor/bulk/roles.cuh"
#include "gpu/tensor/direct/roles.cuh"
#include "gpu/tensor/forward_cells.cuh"
#include "gpu/tensor/order.cuh"
#include "gpu/tensor/pack.cuh"
#include "gpu/tensor/packet/forward_product.cuh"
#include "gpu/tensor/packet/state_sender.cuh"
#include "gpu/tensor/packet/sum_receiver.cuh"

namespace jaxrnn::gpu {

template <class T>
JAXRNN_DEVICE void play(const T& team) {
  if constexpr (T::kDirect) {
    play_direct(team);
  } else if constexpr (T::kBulk && T::kBackward) {
    play_bulk<T, BackwardCells<T, BulkSumReceiver<T>, BulkSender<T>>>(team);
  } else if constexpr (T::kBulk) {
    play_bulk<T, ForwardCells<T, BulkProductReader<T>, BulkSender<T>>>(team);
  } else if constexpr (T::kBackward) {
    play_roles<T, BackwardProduct<T>, BackwardCells<T, SumReceiver<T>, GradientWriter<T>>>(team);
  } else {
    play_roles<T, ForwardProduct<T>, ForwardCells<T, ProductReader<T>, StateSender<T>>>(team);
  }
}

using ChosenTeam = Team<chosen::Cell, chosen::Real, chosen::kShape, chosen::kHidden,
                        chosen::kRolesApart, JAXRNN_ORDERED>;

extern "C" __global__ __launch_bounds__(ChosenTeam::kBlockThreads, 1) void JAXRNN_LOOP(
    const __grid_constant__ TensorLaunch call) {
  extern __shared__ __align__(128) Packet shared[];
  if (halts(call)) return;
  play(ChosenTeam(call, shared_address(shared)));
}

extern "C" __global__ __launch_bounds__(kPackingThreads<ChosenTeam>, 1) void tensor_pack(
    const __grid_constant__ TensorLaunch call) {
  if (JAXRNN_ORDERED && call.order.passes_over()) return;
  pack_weights<ChosenTeam>(call);
}

}  // namespace jaxrnn::gpu
