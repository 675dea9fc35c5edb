// The kernels of a streamed shape, for what `kernel_source` has put in the namespace `chosen`.
//
// One product serves all tiles, and all warps then apply the cell to them in turn. The first tile
// is prepared while the block waits for the others.
#pragma once

#include "gpu/tensor/backward_cells.cuh"
#include "gpu/tensor/forward_cells.cuh"
#include "gpu/tensor/order.cuh"
#include "gpu/tensor/streamed/pack.cuh"
#include "gpu/tensor/streamed/product.cuh"

namespace jaxrnn::gpu {

struct StreamedTeam
    : Team<chosen::Cell, chosen::Real, chosen::kShape, chosen::kHidden, false, JAXRNN_ORDERED> {
  using Team::Team;
  static constexpr int kSlots = chosen::kSlots, kLines = layout().lines();

  // The same, but what follows from the block's place is derived again, and so takes no registers
  // for the whole loop.
  JAXRNN_DEVICE StreamedTeam placed_anew() const {
    StreamedTeam team = *this;
    static_cast<BlockPlace&>(team) = BlockPlace(call, blocks, kOrdered, true);
    return team;
  }
};

template <class T, class Cells>
JAXRNN_DEVICE void run_tiles(const T& team, Cells& cells, uint32_t round) {
  if (!team.plays_cells) return;
  for_each<T::kTiles>([&](int tile) {
    if (tile > 0) cells.prepare({tile, round});
    cells.run({tile, round}, Index<0>{});
  });
}

template <class T>
JAXRNN_DEVICE void multiply_after(const T& team, const Meeting<T::blocks>& all, uint32_t round) {
  const T here = team.placed_anew();
  StreamedProduct<T> product(here, round);
  all.wait();
  product.run();
}

template <class T>
JAXRNN_DEVICE void stream_forward(const T& team) {
  ForwardCells<T, StreamedReader<T>, StreamedSender<T>> cells(team);
  Meeting<T::blocks> all(team.ring());
  if (team.plays_cells) cells.begin();
  for (uint32_t round = 0; round != team.rounds; ++round) {
    StreamedSender<T>(team).announce(round, all);
    if (team.plays_cells) cells.prepare({0, round});
    multiply_after(team, all, round);
    run_tiles(team, cells, round);
  }
  if (team.plays_cells) cells.finish();
}

template <class T>
JAXRNN_DEVICE void stream_backward(const T& team) {
  BackwardCells<T, SquadSums<T>, StreamedSender<T>> cells(team);
  Meeting<T::blocks> all(team.ring());
  if (team.plays_cells) cells.begin();
  for (uint32_t round = 0; round != team.rounds; ++round) {
    if (team.plays_cells) cells.prepare({0, round});
    run_tiles(team, cells, round);
    StreamedSender<T>(team).announce(round, all);
    multiply_after(team, all, round);
    SquadSums<T>(team).send(round);
  }
  if (team.plays_cells) cells.finish();
}

template <class T>
JAXRNN_DEVICE void stream(const T& team) {
  if constexpr (T::kBackward) {
    stream_backward(team);
  } else {
    stream_forward(team);
  }
}

extern "C" __global__ __launch_bounds__(kThreads, 1) void JAXRNN_LOOP(
    const __grid_constant__ TensorLaunch call) {
  extern __shared__ __align__(128) Packet shared[];
  if (halts(call)) return;
  stream(StreamedTeam(call, shared_address(shared)));
}

extern "C" __global__ __launch_bounds__(StreamedLayout::kPackerThreads, 1) void tensor_pack(
    const __grid_constant__ TensorLaunch call) {
  if (JAXRNN_ORDERED && call.order.passes_over()) return;
  if constexpr (StreamedTeam::layout().packs()) SlabPacker<StreamedTeam>(call).run();
}

}  // namespace jaxrnn::gpu
