// The sizes that follow from a direct shape: a block or a cluster whose *compute warps* multiply
// and apply the cell in turn, while *movers* do all that does not depend on the states.
#pragma once

#include "plan/packet_layout.h"

namespace jaxrnn {

constexpr int kMoverThreads = 128, kMoverWidth = 4;  // a mover takes that many units at once
constexpr int kPartUnits = 16;  // a *part* of the operand has that many, and at most one scale
// A direct team takes a multiple of this many steps. Each then knows its mailbox and its parity.
constexpr int kUnrolled = 4;

struct DirectLayout : PacketLayout {
  int hidden, vectors, slots, prepared, stores;

  constexpr DirectLayout(const Shape& shape, const CellSizes& cell, Dtype dtype, bool backward,
                         int64_t hidden)
      : PacketLayout(shape, cell, dtype, backward),
        hidden(static_cast<int>(std::min<int64_t>(std::max<int64_t>(hidden, 1), largest_hidden()))),
        vectors(cell.vectors),
        slots(cell.slots),
        prepared(cell.prepared),
        stores(cell.stores) {
    if (cluster() && !backward) rows_ = 4 * width;
  }

  static constexpr bool kNeedsRolesApart = true, kVectorSequences = true;
  static constexpr int kMostOperations = 256;  // the program is compiled in many copies
  static constexpr const char* kNote = ", direct";
  constexpr bool packet_scales() const { return false; }
  constexpr bool suits(int64_t /*hidden*/) const { return true; }
  constexpr bool takes_many_rows() const { return tiles > 1; }
  constexpr int block_threads(bool /*roles_apart*/) const { return kMoverThreads + kThreads; }

  constexpr bool lone() const { return exchange == Exchange::kBlock; }
  // A cluster's backward pass sends partial sums, as a packet kernel does. Otherwise every warp
  // gathers the whole operand, and its sums are those of its own cells.
  constexpr bool scatters() const { return backward && !lone(); }

  constexpr bool exists() const {
    if (gates == 0 || gates > 4 || segmented() || (self_scaled && !lone())) return false;
    if (scatters() && (tiles > 1 || crews() > 1)) return false;
    if (tiles > 1 && hidden <= kLargestBlock) return false;  // its movers would set the pace
    return mover_registers() <= kMostMoverRegisters && cell_registers() <= kMostCellRegisters;
  }
  constexpr int largest_hidden() const { return lone() ? units : 384; }

  constexpr int warp_units() const { return lone() ? kPartUnits : 8; }
  constexpr int parts() const { return ceil_div(hidden, kPartUnits); }
  constexpr int warps() const {
    return lone() ? parts() : scatters() ? kWarps : units / warp_units();
  }

  // What a cell gives to the product, and takes from it.
  constexpr int given() const { return backward ? gates : 1; }
  constexpr int taken() const { return backward ? 1 : gates; }
  constexpr bool part_scales() const { return lone() && (backward ? scaled : self_scaled); }
  constexpr int mma_tiles() const { return ceil_div(taken() * warp_units(), 16); }
  // Where a tile leaves half of the MMA's columns idle, two parts lie side by side in them. One
  // read of shared memory then serves both.
  constexpr int halves() const { return rows() <= 4 && parts() * given() > 8 ? 2 : 1; }

  constexpr int panels(int /*blocks*/) const { return 1; }
  constexpr int fragments() const {
    return scatters() ? fragments_before(1, team_blocks(hidden)) : parts() * given() * mma_tiles();
  }
  // Past a panel's worth, the fragments on their way from shared memory need registers too.
  constexpr int register_fragments() const {
    const int fitting = (compute_registers() - cell_registers()) / 4;
    const bool passing = fragments() > std::max(fitting, PacketLayout::fragments());
    return std::min(fragments(), fitting - passing * (scatters() ? 2 * scaled : 2 + 2 * tiles));
  }
  // Of the warps that scatter, the later ones may have a chunk less.
  constexpr int shared_fragments(int blocks, int before) const {
    const int all = std::min(before, warps()), most = fragments() - register_fragments();
    if (!scatters()) return all * most;
    const int full = std::min(all, (depth_chunks(0, blocks) - 1) % kWarps + 1);
    return full * most + (all - full) * std::max(most - 2 * depth_steps(gates), 0);
  }

  // A mover and two compute threads have 504 registers. The terms are those with which no named
  // cell spills.
  constexpr int mover_registers() const {
    const int numbers = backward ? 2 * slots + vectors + (part_scales() ? 12 : 10)
                                 : slots + stores + (scaled ? 11 : 8);
    return round_up(kMoverWidth * numbers - 8, 16) + 8;
  }
  constexpr int compute_registers() const { return (504 - mover_registers()) / 2; }
  constexpr int cell_registers() const {
    const int own = tiles * (states + totals) + prepared + stores;
    const int product = part_scales() ? 76 : lone() && prepared > 8 ? 56 : 44;
    return product + width * own + (backward ? 0 : 4 + 4 * tiles * std::max(vectors - 4, 0));
  }

  // A cell's prepared numbers, and then in their place its stores, take that many packets.
  constexpr int cell_packets() const {
    return ceil_div(std::max(std::max(prepared, stores), 1), 4);
  }
  constexpr int row_movers() const {
    const int own = lone() ? hidden : units;
    return own > 64 ? 32 : own > 32 ? 16 : 8;
  }
  constexpr int step_cells() const { return tiles * rows() * row_movers() * kMoverWidth; }
  // The roles hand over a *stage* of steps at a time, through a ring.
  constexpr int ring_steps() const {
    int steps = 4 * kUnrolled;
    while (steps > 2 && steps * step_cells() * cell_packets() > kMostRingPackets) steps /= 2;
    return steps;
  }
  constexpr int stage_steps() const { return std::min(ring_steps() / 2, int{kUnrolled}); }
  constexpr int stages() const { return ring_steps() / stage_steps(); }
  constexpr int ring_cells() const { return ring_steps() * step_cells(); }
  // The movers take that many rows in a turn, of one step or of several.
  constexpr int rows_at_once() const {
    return std::min(kMoverThreads / row_movers(), stage_steps() * tiles * rows());
  }

  // Shared memory begins as a packet kernel's. After the buffers come the stages' barriers, the
  // ring of stages, and the weights that are not in registers.
  constexpr int shared_mailbox_packets() const {
    return scatters() ? mailbox_packets(team_blocks(hidden), rows())
                      : round_up(team_blocks(hidden) * units, 64) * given() * rows() / 8;
  }
  constexpr int buffers_at(int /*live_tiles*/) const {
    return mailboxes_at() + 2 * tiles * shared_mailbox_packets();
  }
  constexpr int scale_packets() const { return rows() * kWarps / 4; }
  constexpr int stage_barriers_at() const {
    return buffers_at(tiles) + 2 * tiles * (scatters() ? operand_packets() : scale_packets());
  }
  constexpr int ring_at() const { return round_up(stage_barriers_at() + stages(), 8); }
  constexpr int panel_at(int /*live_tiles*/) const {
    return ring_at() + cell_packets() * ring_cells();
  }
  constexpr int shared_bytes(int blocks, int live_tiles, int /*available*/) const {
    return (panel_at(live_tiles) + 32 * shared_fragments(blocks, kWarps)) * kPacketBytes;
  }

 private:
  static constexpr int kMostMoverRegisters = 152, kMostCellRegisters = 120, kMostRingPackets = 8192;
};

}  // namespace jaxrnn
