// The direct kernel's two roles. Only the compute warps lie between one step's state and the next.
#pragma once

#include "gpu/tensor/direct/cells.cuh"
#include "gpu/tensor/direct/gather.cuh"
#include "gpu/tensor/direct/movers.cuh"
#include "gpu/tensor/direct/scatter.cuh"

namespace jaxrnn::gpu {

template <class T>
JAXRNN_DEVICE void play_compute(const T& team) {
  constexpr DirectLayout kLayout = T::layout();
  using Product = std::conditional_t<kLayout.scatters(), Scatter<T>, Gather<T>>;
  if (kLayout.warps() < kWarps && team.warp >= kLayout.warps()) return;
  if constexpr (kLayout.scatters()) {
    if (!team.plays_cells) {
      Product product(team);
#pragma unroll 2
      for (uint32_t round = 0; round <= team.steps; ++round) product.multiply({0, round});
      return;
    }
  }
  DirectCells<T, Product> cells(team);
  Product product(team);  // last, since its weights leave few registers
  cells.run(product);
  cells.finish();
}

template <class T>
JAXRNN_DEVICE void play_direct(const T& team) {
  constexpr DirectLayout kLayout = T::layout();
  CellRing<T>::open(team);
  T::kCluster ? open_mailboxes(team) : __syncthreads();
  // The scheduler favours the later warps a little.
  if (threadIdx.x >= kMoverThreads) {
    set_registers<kLayout.compute_registers(), true>();
    play_compute(team.anew());
    close_mailboxes(team);
  } else {
    set_registers<kLayout.mover_registers(), false>();
    const T own = team.anew();
    const MoverUnits<T> units{own};
    Movers<T>(own, units).run();
    close_mailboxes(team);
  }
}

}  // namespace jaxrnn::gpu
