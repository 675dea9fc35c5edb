// Who does what in a block of a bulk shape: a warpgroup multiplies, one carries, two are cells.
#pragma once

#include "gpu/tensor/bulk_product.cuh"
#include "gpu/tensor/roles.cuh"

namespace jaxrnn::gpu {

template <class T, class Cells>
JAXRNN_DEVICE void play_bulk(const T& team) {
  constexpr int kProductRegisters = T::layout().part_scales() ? 248 : 240, kCourierRegisters = 32 - (kProductRegisters - 240);
  BulkBarriers<T>::open(team);
  if (threadIdx.x < 32 * BulkLayout::kProductWarps) {
    set_registers<kProductRegisters, true>();
    play_product<BulkProduct<T>>(team);
  } else if (threadIdx.x < kThreads) {
    set_registers<kCourierRegisters, false>();
    play_courier(team, team.warp - BulkLayout::kProductWarps);
  } else {
    set_registers<(512 - kProductRegisters - kCourierRegisters) / 2, false>();
    play_cells<Cells>(team);
  }
}

}  // namespace jaxrnn::gpu
