// The time loop of both passes. Each turn, the product multiplies a tile and the cells update it.
//
//   Product   run(turn)
//   Cells     begin(), then prepare(turn) and run(turn) for each of its crew's turns, then finish()
//
// `prepare` is all the work that does not depend on the product, and is done while it is awaited.
#pragma once

#include "gpu/tensor/link.cuh"

namespace jaxrnn::gpu {

// A pair of threads, one of each role, has 256 registers, and an LSTM's weights alone take 128.
// These shares are the ones with which no cell spills.
constexpr int product_registers(const Layout& layout) {
  if (layout.gates < 4) return layout.grid() && !layout.tiles ? 160 : 152;
  if (!layout.grid()) return 176;
  if (!layout.backward) return layout.tiles ? 176 : 184;
  return layout.tiles || !layout.paired ? 160 : 168;
}

template <class T, class Product, class Cells>
JAXRNN_DEVICE void play_apart(const T& team) {
  constexpr int kProductRegisters = product_registers(T::layout());
  if (threadIdx.x < kThreads) {
    set_registers<kProductRegisters, true>();
    Product product(team);
    team.template for_turns<1>(0, [&](Turn turn) { product.run(turn); });
    close_boxes(team);
  } else {
    set_registers<256 - kProductRegisters, false>();
    Cells cells(team);
    if (team.plays_cells) {
      cells.begin();
      // Forward, a crew also meets the product in the other crew's turns.
      constexpr int kStride = T::kBackward ? T::kCrews : 1;
      team.template for_turns<kStride>(T::kBackward ? team.crew : 0, [&](Turn turn) {
        if (!T::kBackward && !team.crew_has(turn)) return team.meet_product(turn);
        cells.prepare(turn);
        cells.run(turn);
      });
      cells.finish();
    }
    close_boxes(team);
  }
}

template <class T, class Product, class Cells>
JAXRNN_DEVICE void play_together(const T& team) {
  Product product(team);
  Cells cells(team);
  const auto plays = [&](Turn turn) { return team.plays_cells && team.crew_has(turn); };
  if (team.plays_cells) cells.begin();
  team.template for_turns<1>(0, [&](Turn turn) {
    if constexpr (T::kBackward) {
      // A grid's cells wait for L2, so all tiles take theirs first, with both crews at once.
      const int first = T::kGrid ? team.crew : turn.tile, end = !T::kGrid   ? first + 1
                                                                : turn.tile ? 0
                                                                            : team.tiles;
      for (int tile = first; team.plays_cells && tile < end; tile += T::kCrews) {
        cells.prepare({tile, turn.round});
        cells.run({tile, turn.round});
      }
      product.run(turn);
    } else {
      if (plays(turn)) cells.prepare(turn);
      product.run(turn);
      if (plays(turn)) cells.run(turn);
    }
  });
  if (team.plays_cells) cells.finish();
  close_boxes(team);
}

template <class T, class Product, class Cells, class Arrays>
JAXRNN_DEVICE void play_roles(const Launch<Arrays>& call, uint32_t shared) {
  const T team(call, shared);
  open_boxes(team);
  if constexpr (kRolesApart) {
    play_apart<T, Product, Cells>(team);
  } else {
    play_together<T, Product, Cells>(team);
  }
}

}  // namespace jaxrnn::gpu
