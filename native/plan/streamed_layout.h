// The sizes that follow from a streamed shape, whose weights need not fit the chip.
//
// In each step, a block multiplies its *slab* of the weights by the operand of all its tiles at
// once. Forward, the slab's columns are the gates of the block's units, and its depth is all of h.
// Backward, they are the units of the block's squad, and a quarter of the gate gradients.
#pragma once

#include "plan/tensor_shapes.h"

namespace jaxrnn {

struct StreamedLayout : Tiling {
  int hidden;
  bool narrow;  // whether the product leaves some units out

  constexpr StreamedLayout(const Shape& shape, const CellSizes& cell, Dtype dtype, bool backward,
                           int64_t hidden)
      : Tiling(shape, cell, dtype, backward),
        hidden(static_cast<int>(std::min<int64_t>(hidden, largest_hidden()))),
        narrow(cell.products > 0 && (cell.shapes[0].depth || cell.shapes[0].width)) {
    // Rows do not straddle warps, so a row may end in threads with no unit.
    row_threads_ = round_up(units / width, 8);
    unit_step_ = 1, rows_ = std::min(32, kThreads / row_threads_);
  }

  // A shape with more tiles than the batch fills may be the only one that fits.
  static constexpr bool kNeedsFullTiles = false, kVectorSequences = true, kVectorWeights = true;
  // Where some device could hold the weights, a streamed shape gets no room of its own.
  constexpr bool borrows_room(int64_t of_hidden) const { return of_hidden <= kLargestHeld; }
  constexpr bool keeps_runs_apart() const { return false; }
  constexpr int block_threads(bool /*roles_apart*/) const { return kThreads; }

  static constexpr const char* kFolder = "tensor/streamed";
  template <class Define>
  constexpr void constants(Define define, int bytes, bool /*roles_apart*/) const {
    define("kSlots", slots(bytes));
  }
  static constexpr const char* kReason =
      "the chip keeps what it can of the recurrent weights, and streams the rest";

  static constexpr int kMostGates = 8, kFewestSlots = 2, kMostSlots = 16;
  static constexpr int kStageDepth = 64, kLinePackets = kStageDepth / 8;
  static constexpr int kPackerThreads = 512;

  // The cells keep their numbers in registers during the product.
  constexpr int cell_registers() const { return burden * width; }  // roughly
  constexpr bool exists() const {
    return gates > 0 && gates <= kMostGates && !segmented() && cell_registers() <= 80;
  }
  constexpr int largest_hidden() const { return kLargestGrid * units; }
  constexpr int members() const { return backward ? squad : 1; }
  constexpr int team_blocks(int of_hidden) const {
    return round_up(ceil_div(of_hidden, units), members());
  }

  constexpr int depth() const { return backward ? gates * hidden : hidden; }
  constexpr int all_stages() const { return ceil_div(depth(), kStageDepth); }
  constexpr int slab_stages() const { return ceil_div(all_stages(), members()); }
  constexpr int live_columns() const { return (backward ? squad : gates) * units; }
  constexpr int lines() const { return tiles * rows(); }  // of the operand, one for each row

  // Four warps keep the tensor cores busy, and the other four then copy. They split the depth if
  // their registers allow, since each then reads less. With many sums, all warps do both.
  constexpr int fragments_among(int warps) const { return ceil_div(live_columns(), 16 * warps); }
  constexpr int column_warps() const {
    const bool light = cell_registers() <= (backward && scaled && hidden % width ? 12 : 16);
    const int most_sums = light ? 96 : cell_registers() <= 40 ? 64 : 32;
    int warps = 2;
    while (warps < kWarps && fragments_among(warps) * lines() / 2 > most_sums) warps *= 2;
    return warps;
  }
  constexpr int product_warps() const { return std::max(column_warps(), kWarps / 2); }
  constexpr int copy_threads() const { return 32 * product_warps(); }  // the last of the block
  constexpr int depth_warps() const { return product_warps() / column_warps(); }
  constexpr int warp_fragments() const { return fragments_among(column_warps()); }
  constexpr int columns() const { return 16 * warp_fragments() * column_warps(); }

  // Whether the caller's array is whole packets, with no gaps between the gates.
  constexpr bool regular() const { return hidden % 8 == 0 && !narrow; }
  // Backward, such weights of 16 bits are read as they lie. Forward, a slab has such short runs
  // that a step would take twice as long.
  constexpr bool packs() const { return scaled || !regular() || !backward; }
  // Packed weights are [stage][gate][8 units][depth] forward, and [stage][unit][8 deep] backward.
  constexpr int packed_stage_packets() const {
    return backward ? hidden * kLinePackets : gates * ceil_div(hidden, 8) * kStageDepth;
  }

  // An operand with no bound in float32 takes a scale for each row, on which the team agrees first.
  constexpr bool row_scales() const { return scaled && (backward || self_scaled); }
  constexpr int cell_values() const { return width * (backward ? gates : 1); }

  // A team's global memory, in packets: its counter, in a cache line of its own; two mailboxes of
  // [stage][line]; each line's largest value in each block; and each block's partial sums, as
  // [line][column].
  static constexpr int kCounterPackets = 8;
  constexpr int operand_stage_packets() const { return lines() * kLinePackets; }
  constexpr int mailbox_packets() const {
    return members() * slab_stages() * operand_stage_packets();
  }
  constexpr int mailboxes_at() const { return kCounterPackets; }
  constexpr int maxima_at() const { return mailboxes_at() + 2 * mailbox_packets(); }
  constexpr int partial_sums_at(int blocks) const {
    return maxima_at() + (row_scales() ? lines() * blocks / 4 : 0);
  }
  constexpr int partial_sums_packets() const { return lines() * live_columns() / 4; }
  constexpr int64_t ring_packets(int blocks, int /*tiles*/) const {
    return partial_sums_at(blocks) + (backward ? blocks * partial_sums_packets() : 0);
  }

  // Shared memory, in packets: the records, the rows' scales, and the rings of the weights and of
  // the operand. Between two products, the latter holds the sums as [line][column], and the values
  // that wait for their scale.
  constexpr int records_at(int) const { return 0; }
  constexpr int row_scales_at() const { return records_packets(tiles); }
  constexpr int weights_at() const { return row_scales_at() + round_up(lines() / 4, 8); }
  constexpr int weight_stage_packets() const { return columns() * kLinePackets; }
  constexpr int operand_at(int of_slots) const {
    return weights_at() + of_slots * weight_stage_packets();
  }
  constexpr int sums_pitch() const { return columns() + 4; }  // in floats, to spread over the banks
  constexpr int sums_packets() const { return lines() * sums_pitch() / 4; }
  constexpr int unscaled_at(int of_slots) const {
    return operand_at(of_slots) + (backward ? 0 : sums_packets());
  }
  constexpr int bytes_with(int of_slots) const {
    const int ring = std::max(of_slots * operand_stage_packets(), sums_packets());
    const int unscaled = row_scales() ? tiles * cell_values() * kThreads / 4 : 0;
    return std::max(operand_at(of_slots) + ring, unscaled_at(of_slots) + unscaled) * kPacketBytes;
  }
  constexpr int slots(int bytes) const {
    int count = kFewestSlots;
    while (count < std::min(slab_stages(), int{kMostSlots}) && bytes_with(count + 1) <= bytes)
      ++count;
    return count;
  }
  constexpr int shared_bytes(int /*blocks*/, int /*tiles*/, int available) const {
    return bytes_with(slots(available));
  }
};

// As in tensor_launch.h. Here each block's slab has a scale.
constexpr int weight_scales(const StreamedLayout&, int blocks) { return blocks; }
constexpr int64_t weight_scales_at(const StreamedLayout& layout, int /*blocks*/) {
  return int64_t{layout.all_stages()} * layout.packed_stage_packets();
}
constexpr int64_t weight_packets(const StreamedLayout& layout, int blocks) {
  return layout.packs() ? weight_scales_at(layout, blocks) + round_up(ceil_div(blocks, 4), 8) : 0;
}

}  // namespace jaxrnn
