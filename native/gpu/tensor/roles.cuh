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
constexpr int product_registers(const PacketLayout& layout) {
  if (layout.crowding()) {
    const int others = 48 + 4 * std::max(layout.gates - 4, 0);
    return std::max(round_up(4 * layout.register_fragments() + others, 8), 128);
  }
  if (layout.gates < 4) return layout.grid() && !layout.tiles ? 160 : 152;
  if (layout.heavy_cells()) return layout.tiles > 1 ? 160 : 168;
  if (!layout.grid()) return 176;
  if (!layout.backward) return layout.tiles ? 176 : 184;
  return layout.tiles || !layout.paired ? 160 : 168;
}

template <class Product, class T>
JAXRNN_DEVICE void play_product(const T& team) {
  Product product(team);
  team.template for_turns<1>(0, [&](Turn turn) { product.run(turn); });
}

template <class Cells, class T>
JAXRNN_DEVICE void play_cells(const T& team) {
  Cells cells(team);
  if (!team.plays_cells) return;
  cells.begin();
  constexpr int kStride = T::kCrewsApart ? T::kCrews : 1;
  team.template for_turns<kStride>(T::kCrewsApart ? team.crew : 0, [&](Turn turn) {
    if (!T::kCrewsApart && !team.crew_has(turn)) return team.meet_product(turn);
    cells.prepare(turn);
    cells.run(turn);
  });
  cells.finish();
}

template <class T, class Product, class Cells>
JAXRNN_DEVICE void play_apart(const T& team) {
  constexpr int kProductRegisters = product_registers(T::layout());
  // The scheduler favours the later warps a little, and the product gains more from that.
  if (threadIdx.x >= kThreads) {
    set_registers<kProductRegisters, true>();
    play_product<Product>(team);
    close_mailboxes(team);
  } else {
    set_registers<256 - kProductRegisters, false>();
    play_cells<Cells>(team);
    close_mailboxes(team);
  }
}

// The backward cells that must come before a turn's product, where the same warps play both roles.
template <class T, class Cells>
JAXRNN_DEVICE void feed_product(const T& team, Cells& cells, Turn turn) {
  // Two crews work at once, on all tiles before the first is multiplied.
  constexpr bool kAll = T::kCrews > 1;
  if (!team.plays_cells || (kAll && turn.tile > 0)) return;
  const int first = kAll ? team.crew : turn.tile, end = kAll ? team.tiles : first + 1;
  for (int tile = first; tile < end; tile += T::kCrews) {
    cells.prepare({tile, turn.round});
    cells.run({tile, turn.round});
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
      feed_product(team, cells, turn);
      product.run(turn);
    } else {
      if (plays(turn)) cells.prepare(turn);
      product.run(turn);
      if (plays(turn)) cells.run(turn);
    }
  });
  if (team.plays_cells) cells.finish();
  close_mailboxes(team);
}

template <class T, class Product, class Cells>
JAXRNN_DEVICE void play_roles(const T& team) {
  open_mailboxes(team);
  if constexpr (T::kRolesApart) {
    play_apart<T, Product, Cells>(team);
  } else {
    play_together<T, Product, Cells>(team);
  }
}

}  // namespace jaxrnn::gpu
