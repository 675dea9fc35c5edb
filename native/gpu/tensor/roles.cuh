// The time loop of both passes. Each turn, the product multiplies a tile and the cells update it.
//
//   Product   run(turn, phase)
//   Cells     begin(), then for its crew prepare(turn) each step and run(turn, phase); finish()
//
// `prepare` is all the work that does not depend on a product, and is done while one is awaited.
#pragma once

#include "gpu/tensor/link.cuh"
#include "gpu/tensor/packet/row_reducer.cuh"

namespace jaxrnn::gpu {

// A pair of threads, one of each role, has 256 registers, and an LSTM's weights alone take 128.
// These shares are the ones with which no cell spills.
constexpr int product_registers(const PacketLayout& layout) {
  if (layout.crowding()) {
    const int others = 48 + 4 * std::max(layout.gates - 4, 0);
    return std::max(round_up(4 * layout.register_fragments() + others, 8), 128);
  }
  if (layout.gates < 4 && layout.segmented() && layout.backward && layout.units > 64) return 160;
  if (layout.gates < 4) return layout.grid() && !layout.tiles ? 160 : 152;
  if (layout.heavy_cells()) return layout.tiles > 1 ? 160 : 168;
  if (!layout.grid()) return 176;
  if (!layout.backward) return layout.tiles ? 176 : 184;
  return layout.tiles || !layout.paired ? 160 : 168;
}

// What the other warps do while a turn's cells run: they pass the cells' calls of `sync_all`.
template <class T, int kPhase>
JAXRNN_DEVICE void stand_by(const T& team, Index<kPhase>) {
  RowReducer<T>::template stand_by<kPhase>(team);
  if (T::kAllCellWarps && !T::kRolesApart) team.sync_all();
}

template <class Product, class T>
JAXRNN_DEVICE void play_product(const T& team) {
  Product product(team);
  team.template for_turns<1>(0, [&](Turn turn, auto phase) {
    if (T::kBackward) stand_by(team, phase);
    product.run(turn, phase.value);
    if (!T::kBackward) stand_by(team, phase);
  });
}

template <class Cells, class T>
JAXRNN_DEVICE void play_cells(const T& team) {
  Cells cells(team);
  if (!team.plays_cells) return;
  cells.begin();
  constexpr int kStride = T::kCrewsApart ? T::kCrews : 1;
  team.template for_turns<kStride>(T::kCrewsApart ? team.crew : 0, [&](Turn turn, auto phase) {
    if (!T::kCrewsApart && !team.crew_has(turn)) return team.meet_product(turn);
    if (phase.value == 0) cells.prepare(turn);
    cells.run(turn, phase);
  });
  cells.finish();
}

template <class T, class Product, class Cells>
JAXRNN_DEVICE void play_apart(const T& team) {
  constexpr int kProductRegisters = product_registers(T::layout());
  // The scheduler favours the later warps a little, and the product gains more from that.
  if (threadIdx.x >= kThreads) {
    set_registers<kProductRegisters, true>();
    play_product<Product>(team.anew());
    close_mailboxes(team);
  } else {
    set_registers<256 - kProductRegisters, false>();
    play_cells<Cells>(team.anew());
    close_mailboxes(team);
  }
}

// The backward cells that must come before a turn's product, where the same warps play both roles.
template <class T, class Cells, class Phase>
JAXRNN_DEVICE void feed_product(const T& team, Cells& cells, Turn turn, Phase phase) {
  // Two crews work at once, on all tiles before the first is multiplied.
  constexpr bool kAll = T::kCrews > 1;
  if (!team.plays_cells) return stand_by(team, phase);
  if (kAll && turn.tile > 0) return;
  const int first = kAll ? team.crew : turn.tile, end = kAll ? team.tiles : first + 1;
  for (int tile = first; tile < end; tile += T::kCrews) {
    if (phase.value == 0) cells.prepare({tile, turn.round});
    cells.run({tile, turn.round}, phase);
  }
}

template <class T, class Product, class Cells>
JAXRNN_DEVICE void play_together(const T& team) {
  Product product(team);
  Cells cells(team);
  const auto plays = [&](Turn turn) { return team.plays_cells && team.crew_has(turn); };
  if (team.plays_cells) cells.begin();
  team.template for_turns<1>(0, [&](Turn turn, auto phase) {
    if constexpr (T::kBackward) {
      feed_product(team, cells, turn, phase);
      product.run(turn, phase.value);
    } else {
      if (phase.value == 0 && plays(turn)) cells.prepare(turn);
      product.run(turn, phase.value);
      plays(turn) ? cells.run(turn, phase) : stand_by(team, phase);
    }
  });
  if (team.plays_cells) cells.finish();
  close_mailboxes(team);
}

template <class T, class Product, class Cells>
JAXRNN_DEVICE void play_roles(const T& team) {
  RowReducer<T>::open(team);
  open_mailboxes(team);
  if constexpr (T::kRolesApart) {
    play_apart<T, Product, Cells>(team);
  } else {
    play_together<T, Product, Cells>(team);
  }
}

}  // namespace jaxrnn::gpu
