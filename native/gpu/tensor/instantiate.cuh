// The kernels of every shape, for one cell and type. Only generated units include this.
#pragma once

#include <utility>

#include "gpu/tensor/backward_cells.cuh"
#include "gpu/tensor/bulk/roles.cuh"
#include "gpu/tensor/forward_cells.cuh"
#include "gpu/tensor/pack.cuh"
#include "gpu/tensor/packet/forward_product.cuh"
#include "gpu/tensor/packet/state_sender.cuh"
#include "gpu/tensor/packet/sum_receiver.cuh"

namespace jaxrnn::gpu {

// The device's description says which kernels have a body in this build, and no other is planned.
constexpr bool compiled_here(Exchange exchange) {
#ifdef __CUDA_ARCH__
  if (exchange == Exchange::kBulk) return kRolesApart;
  return __CUDA_ARCH__ >= (exchange == Exchange::kCluster ? 900 : 800);
#else
  return static_cast<void>(exchange), false;
#endif
}

template <class Cell, class Real, int kShape, class Arrays>
__global__ __launch_bounds__(kBlockThreads,
                             1) void tensor_loop(const __grid_constant__ Launch<Arrays> call) {
  extern __shared__ __align__(128) Packet shared[];
  if constexpr (compiled_here(kShapes[kShape].exchange)) {
    using T = Team<Cell, Real, kShape, Arrays>;
    const T team(call, shared_address(shared));
    if constexpr (T::kBulk && T::kBackward) {
      play_bulk<T, BackwardCells<T, BulkSumReceiver<T>, BulkSender<T>>>(team);
    } else if constexpr (T::kBulk) {
      play_bulk<T, ForwardCells<T, BulkProductReader<T>, BulkSender<T>>>(team);
    } else if constexpr (T::kBackward) {
      play_roles<T, BackwardProduct<T>, BackwardCells<T, SumReceiver<T>, GradientWriter<T>>>(team);
    } else {
      play_roles<T, ForwardProduct<T>, ForwardCells<T, ProductReader<T>, StateSender<T>>>(team);
    }
  }
}

template <class Cell, class Real, int kShape, class Arrays>
__global__ __launch_bounds__(1024) void tensor_pack(const __grid_constant__ Launch<Arrays> call) {
  if constexpr (compiled_here(kShapes[kShape].exchange))
    pack_weights<Team<Cell, Real, kShape, Arrays>>(call);
}

template <class Cell, class Real, int kShape, class Arrays>
TensorKernels kernels_if_exists() {
  if constexpr (Team<Cell, Real, kShape, Arrays>::layout().exists()) {
    return {reinterpret_cast<const void*>(tensor_pack<Cell, Real, kShape, Arrays>),
            reinterpret_cast<const void*>(tensor_loop<Cell, Real, kShape, Arrays>)};
  } else {
    return {};
  }
}

template <class Cell, class Real, class Arrays, int... kShape>
TensorKernels kernels_of_shape(int shape, std::integer_sequence<int, kShape...>) {
  const TensorKernels kernels[] = {kernels_if_exists<Cell, Real, kShape, Arrays>()...};
  return kernels[shape];
}

template <class Cell, class Real>
TensorKernels tensor_kernels(bool backward, int shape) {
  if constexpr (tensor_cores_take(Cell::kRange, kDtypeOf<Real>)) {
    const auto shapes = std::make_integer_sequence<int, kShapeCount>{};
    return backward ? kernels_of_shape<Cell, Real, BackwardArrays>(shape, shapes)
                    : kernels_of_shape<Cell, Real, ForwardArrays>(shape, shapes);
  } else {
    return {};
  }
}

}  // namespace jaxrnn::gpu
