// Who does what in a block of a bulk shape: a warpgroup multiplies, one produces, two are cells.
#pragma once

#include "gpu/tensor/bulk/product.cuh"
#include "gpu/tensor/roles.cuh"

namespace jaxrnn::gpu {

template <class T, class Cells>
JAXRNN_DEVICE void play_bulk(const T& team) {
  constexpr int kCellRegisters = 112, kProducerRegisters = 40, kProductRegisters = 248;
  BulkBarriers<T>::open(team);
  if (threadIdx.x / 128 == 2) {
    set_registers<kProductRegisters, true>();
    play_product<BulkProduct<T>>(team);
  } else if (threadIdx.x / 128 == 3) {
    set_registers<kProducerRegisters, false>();
    play_producer(team, team.warp - BulkLayout::kProductWarps);
  } else {
    set_registers<kCellRegisters, false>();
    play_cells<Cells>(team);
  }
}

}  // namespace jaxrnn::gpu
