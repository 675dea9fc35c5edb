// The sizes that follow from a shape whose blocks pass packets: a block, a cluster or a grid.
#pragma once

#include "plan/tensor_shapes.h"

namespace jaxrnn {

constexpr int kChunk = 32;  // hidden units that two MMA steps consume, or two MMA tiles produce

// A *panel* is the weights that a block keeps in registers: this many for each gate. It may keep a
// second panel, or part of one, in shared memory.
constexpr int kPanelWeights = 16384;

struct PacketLayout : Tiling {
  // bfloat16 partial sums travel as bfloat16, two rows to a word.
  bool paired;
  const ProductShape* shapes;

  constexpr PacketLayout(const Shape& shape, const CellSizes& cell, Dtype dtype, bool backward)
      : Tiling(shape, cell, dtype, backward),
        paired(dtype == Dtype::kBfloat16 && shape.exchange != Exchange::kBlock),
        shapes(cell.shapes) {}

  static constexpr int kProductWarps = kWarps, kMostPanels = 2, kMostCrews = 2;
  // The fragments of one warp: in shared memory if the rest may stay in L2, and in all.
  static constexpr int kDeepSharedFragments = 28, kMostFragments = 256;

  constexpr bool packet_scales() const { return self_scaled; }
  constexpr bool keeps_runs_apart() const { return !self_scaled || phases == 1; }

  // Without squads, the partial sums of many tiles would outgrow L2. A squad sends a row's
  // gradients from 16 lanes, and a heavy cell has no registers left for a count of tiles that
  // varies.
  constexpr bool exists() const {
    if (gates == 0 || gates > kGatesAtOnce || (squad > 1 && member_packets() > 16)) return false;
    return tiles || (!segmented() && backward == (squad > 1) && (burden <= 4 || gates < 4));
  }

  constexpr int team_blocks(int hidden) const {
    const int blocks = ceil_div(hidden, units);
    if (grid()) return round_up(blocks, std::max(squad, kChunk / units));
    // st.async is undefined in a cluster of one.
    return exchange == Exchange::kCluster ? std::max(blocks, 2) : 1;
  }

  constexpr int panel_hidden() const { return kPanelWeights / units; }
  constexpr int most_panels() const {
    // Narrower blocks would need a larger cluster than any device has.
    return grid() || (exchange == Exchange::kCluster && units > 32) ? kMostPanels : 1;
  }
  constexpr int largest_hidden() const {
    return exchange == Exchange::kBlock ? units : panel_hidden() * most_panels();
  }
  constexpr int panels(int blocks) const {
    if (phases > 1) return ceil_div(fragments_before(phases, blocks), fragments());
    return most_panels() == 1 ? 1 : ceil_div(blocks * units, panel_hidden());
  }
  // A fragment, one packet for each lane, is the A operand of one MMA. A warp has this many a
  // panel.
  constexpr int fragments() const { return 8 * gates; }
  constexpr bool heavy_cells() const { return burden * width > 8; }  // in registers
  // The registers that the cells and the sums need beyond those of an LSTM with peepholes.
  constexpr int crowding() const {
    return std::max(burden - 7, 0) * width + 4 * std::max(gates - 4, 0);
  }
  // The tightest kernels leave the end of the first panel in shared memory as well.
  constexpr int register_fragments() const {
    if (crowding()) return std::min(fragments(), std::max(28 - round_up(crowding(), 8) / 4, 12));
    if ((heavy_cells() && tiles > 1) || self_scaled) return std::min(fragments(), 28);
    if (!grid() || !backward || paired) return fragments();
    return std::min(fragments(), squad > 1 && scaled ? 24 : squad > 1 || scaled ? 28 : 32);
  }
  // Those of a warp's fragments that it reads from global memory in every step. Only a deep cell
  // on a grid has any, since each of its blocks holds a part of every layer.
  constexpr int distant_fragments(int blocks) const {
    if (!deep || !grid()) return 0;
    const int near = register_fragments() + kDeepSharedFragments;
    return std::max(fragments_before(phases, blocks) - near, 0);
  }
  constexpr bool holds_weights(int blocks) const {
    return !deep || fragments_before(phases, blocks) <= kMostFragments;
  }
  // What the first `warps` warps together keep in shared memory. A grid keeps only those chunks of
  // the second panel that H reaches, which the warps take in turn.
  constexpr int shared_fragments(int blocks, int warps) const {
    if (phases > 1) {
      const int near = fragments_before(phases, blocks) - distant_fragments(blocks);
      return warps * std::max(near - register_fragments(), 0);
    }
    if (!grid()) return warps * (panels(blocks) * fragments() - register_fragments());
    const int chunks = ceil_div(std::max(blocks * units - panel_hidden(), 0), squad * kChunk);
    return warps * (fragments() - register_fragments()) +
           (chunks / kWarps * warps + std::min(chunks % kWarps, warps)) * 2 * gates * squad;
  }

  // Each of several products has only its own gates, and the chunks that its depth reaches.
  constexpr int depth_chunks(int product, int blocks) const {
    const int all = blocks * units;
    return ceil_div(phases > 1 ? shapes[product].rows(all) : all, kChunk);
  }
  constexpr int warp_chunks(int product, int blocks) const {
    return ceil_div(depth_chunks(product, blocks), backward ? chunk_step() : depth_warps());
  }
  // Where a product begins among a warp's fragments.
  constexpr int fragments_before(int product, int blocks) const {
    int count = 0;
    for (int k = 0; k < product; ++k)
      count +=
          warp_chunks(k, blocks) * 2 * (backward ? depth_steps(shapes[k].gates) : shapes[k].gates);
    return count;
  }
  // The first blocks of a grid, which alone send a product's operand and read the one before it.
  // That they do both keeps two mailboxes enough. Products that share a mailbox must fill it alike.
  constexpr int operand_blocks(int product, int blocks) const {
    if (!grid() || phases == 1) return blocks;
    const int all = blocks * units, step = phases % 2 ? 1 : 2;
    int64_t reach = 0;
    for (int k = product % step; k < phases; k += step) {
      reach = std::max(reach, shapes[k].rows(all));
      reach = std::max(reach, shapes[(k + phases - 1) % phases].units(all));
    }
    return round_up(reach, kChunk) / units;
  }

  // Forward, a warp multiplies 16 units of every gate by every `depth_warps()`th chunk of h.
  constexpr int unit_warps() const { return units / 16; }
  constexpr int depth_warps() const { return kWarps / unit_warps(); }
  constexpr int sums_pitch() const { return units + 1; }  // odd, to spread over the banks
  constexpr int unit_packets() const { return ceil_div(gates, 4); }
  constexpr int sums_packets() const {
    return unit_packets() * depth_warps() * rows() * sums_pitch();
  }

  constexpr int part_packets() const { return rows() * units / 8; }  // a block's share of h

  // Backward, a warp multiplies its squad's gate gradients into whole chunks of dh. Only where
  // the gradients are too many for its registers do two warps split them.
  constexpr int splits() const { return units > 64 ? 2 : 1; }
  constexpr int depth_units() const { return squad * units / splits(); }
  constexpr int depth_steps(int of_gates) const { return depth_units() * of_gates / 16; }
  constexpr int chunk_step() const { return squad * kWarps / splits(); }  // from one to its next
  constexpr int chunks_per_warp() const { return 64 / depth_units(); }    // in one panel
  constexpr int senders(int blocks) const { return blocks * splits() / squad; }
  // Whose sums a grid's cell thread has registers to read in one trip to L2.
  constexpr int senders_at_once() const {
    return squad > 1 ? 16 : (paired ? 8 : 4) * (burden > 4 ? 4 : 6);
  }
  constexpr int row_slots(int live_rows) const {
    return paired ? ceil_div(live_rows, 2) : live_rows;
  }
  // The gate gradients of one row: each block's packets, then a scale for each producing warp.
  constexpr int gradient_packets() const { return units * gates / 8; }
  constexpr int scale_units() const { return std::min(units, 32); }
  constexpr int member_packets() const {
    return gradient_packets() + (scaled ? units / scale_units() : 0);
  }
  constexpr int operand_pitch() const { return squad * member_packets() | 1; }
  constexpr int operand_packets() const { return 8 * operand_pitch(); }
  constexpr int pool_packets() const { return squad > 1 ? rows() * member_packets() : 0; }

  // What one block receives for one tile in one step: all of h, or every sender's partial sums.
  constexpr int mailbox_packets(int blocks, int live_rows) const {
    return backward ? senders(blocks) * row_slots(live_rows) * units / 4
                    : blocks * units / 8 * live_rows;
  }
  constexpr int shared_mailbox_packets() const {
    return grid() ? 0 : mailbox_packets(largest_hidden() / units, rows());
  }
  // A reduction has a part from each warp of a row, and each crew two mailboxes for those.
  constexpr int row_parts(int blocks) const { return blocks * ceil_div(row_threads(), 32); }
  constexpr int parts_packets(int blocks) const {
    return reductions ? 2 * crews() * rows() * row_parts(blocks) : 0;
  }

  // A grid team's global memory, in packets: the mailboxes, which its blocks share in the forward
  // pass, and then those of the reductions.
  constexpr int64_t ring_parts_at(int blocks, int live_tiles) const {
    const int mailbox = mailbox_packets(blocks, rows());
    return 2 * live_tiles * (backward ? blocks * (mailbox + pool_packets()) : mailbox);
  }
  constexpr int64_t ring_packets(int blocks, int live_tiles) const {
    return grid() ? ring_parts_at(blocks, live_tiles) + parts_packets(blocks) : 0;
  }

  // Shared memory, in packets: barriers, a place to assemble outgoing packets, mailboxes, the
  // buffers between the roles, the records, the reductions' barriers and mailboxes, and the
  // weights that are not in registers.
  constexpr int staging_at() const { return 2 * most_tiles() * 8 / kPacketBytes; }
  constexpr int mailboxes_at() const {
    return round_up(
        staging_at() + (backward ? crews() * pool_packets() : part_packets() * most_tiles()), 8);
  }
  constexpr int buffers_at(int live_tiles) const {
    return mailboxes_at() + 2 * live_tiles * shared_mailbox_packets();
  }
  constexpr int buffers(int live_tiles) const {
    if (crews_apart()) return squad == 1 ? 2 * live_tiles : 2;
    return tiles == 1 ? 1 : 2;
  }
  constexpr int records_at(int live_tiles) const {
    const int packets = backward ? operand_packets() : sums_packets();
    return round_up(buffers_at(live_tiles) + buffers(live_tiles) * packets, 8);
  }
  constexpr int parts_at(int live_tiles) const {
    return records_at(live_tiles) + records_packets(live_tiles);
  }
  constexpr int panel_at(int live_tiles) const {
    const int parts = grid() ? 0 : parts_packets(largest_hidden() / units);
    return parts_at(live_tiles) + (parts ? round_up(kMostCrews + parts, 8) : 0);
  }
  constexpr int shared_bytes(int blocks, int live_tiles, int /*available*/) const {
    return (panel_at(live_tiles) + 32 * shared_fragments(blocks, kWarps)) * kPacketBytes;
  }
};

}  // namespace jaxrnn
