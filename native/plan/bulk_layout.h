// The sizes that follow from a bulk shape.
//
// Both passes have the same product: one warpgroup multiplies 64 rows of weights, 16 to a warp, by
// an *operand* that streams in from L2. Forward, each warp has one gate of the block's own units,
// and the operand is all of h. Backward, each has the units of one member of the block's squad, and
// the operand is the gate gradients of a quarter of the team.
#pragma once

#include "plan/tensor_shapes.h"

namespace jaxrnn {

struct BulkLayout : Tiling {
  constexpr BulkLayout(const Shape& shape, const CellSizes& cell, Dtype dtype, bool backward)
      : Tiling(shape, cell, dtype, backward) {
    unit_step_ = 1, rows_ = 32, most_tiles_ = 4;
  }

  static constexpr bool kNeedsWarpgroups = true, kNeedsRolesApart = true, kVectorSequences = true;
  constexpr int start_microseconds() const { return 7; }

  static constexpr int kProductWarps = 4, kMostPanels = 4;
  static constexpr int kFewestStages = 2, kMostStages = 16;

  // Forward, a warp has one gate. With fewer than three, most of that product would be idle.
  constexpr bool exists() const { return gates >= 3 && gates <= kProductWarps && !segmented(); }
  constexpr int most_panels() const { return kMostPanels; }
  constexpr int largest_hidden() const { return kMostPanels * fragments() * units; }
  constexpr int operands() const { return backward ? squad : 1; }
  constexpr int team_blocks(int hidden) const {
    return round_up(ceil_div(hidden, units), operands());
  }

  // An operand has a *part* from each of its source blocks: for each MMA step two halves of eight
  // values, as [half][row], a packet each. Those with no bound in float32 end with a scale for each
  // row.
  constexpr int sources(int blocks) const { return blocks / operands(); }
  constexpr int part_steps() const { return backward ? gates : 1; }
  constexpr bool part_scales() const { return (backward && scaled) || self_scaled; }
  constexpr int step_packets(int live_rows) const { return 2 * round_up(live_rows, 8); }
  constexpr int part_packets(int live_rows) const {
    return part_steps() * step_packets(live_rows) + (part_scales() ? rows() / 4 : 0);
  }

  // A *stage* is what one copy brings into shared memory.
  constexpr int stage_parts() const { return backward || self_scaled ? 2 : 8; }
  constexpr int stage_steps() const { return stage_parts() * part_steps(); }
  constexpr int stage_packets() const { return stage_parts() * part_packets(rows()); }
  constexpr int operand_stages(int blocks) const {
    return ceil_div(sources(blocks), stage_parts());
  }
  constexpr int depth_steps(int blocks) const { return operand_stages(blocks) * stage_steps(); }

  // A warp has a fragment of the weights for each MMA step. They are packed in panels of 32.
  constexpr int fragments() const { return 32; }
  // Registers take as many as they can: at the largest H, that buys the ring another stage or two.
  constexpr int register_fragments() const { return part_scales() ? 44 : 51; }
  constexpr int panels(int blocks) const { return ceil_div(depth_steps(blocks), fragments()); }

  // The product's results, as [warp][pair of rows][pair of units], a packet each.
  constexpr int warp_sums_packets() const { return rows() * units / 4; }
  constexpr int sums_packets() const { return kProductWarps * warp_sums_packets(); }

  // A team's global memory, in packets: a counter for each operand of each tile, in a cache line of
  // its own; two mailboxes for each of those; and backward, two mailboxes a tile for each block's
  // sums.
  static constexpr int kCounterPackets = 8;
  constexpr int mailbox_packets(int blocks) const {
    return operand_stages(blocks) * stage_packets();
  }
  constexpr int mailboxes_at(int live_tiles) const {
    return live_tiles * operands() * kCounterPackets;
  }
  constexpr int sum_mailboxes_at(int blocks, int live_tiles) const {
    return mailboxes_at(live_tiles) + 2 * live_tiles * operands() * mailbox_packets(blocks);
  }
  constexpr int64_t ring_packets(int blocks, int live_tiles) const {
    return sum_mailboxes_at(blocks, live_tiles) +
           (backward ? blocks * 2 * live_tiles * sums_packets() : 0);
  }

  // Shared memory, in packets: the barriers, the buffer between the roles, the records, the weights
  // that are not in registers, and as many stages as then fit.
  constexpr int buffers_at(int) const { return kMostStages + 4 * most_tiles(); }
  constexpr int records_at(int live_tiles) const {
    return buffers_at(live_tiles) + (backward ? 0 : sums_packets());
  }
  constexpr int panel_at(int live_tiles) const {
    return records_at(live_tiles) + records_packets(live_tiles);
  }
  constexpr int stages_at(int blocks, int live_tiles) const {
    return panel_at(live_tiles) +
           std::max(depth_steps(blocks) - register_fragments(), 0) * 32 * kProductWarps;
  }
  constexpr int stages(int blocks, int live_tiles, int bytes) const {
    const int fitting = (bytes / kPacketBytes - stages_at(blocks, live_tiles)) / stage_packets();
    return std::min(std::max(fitting, int{kFewestStages}), int{kMostStages});
  }
  constexpr int shared_bytes(int blocks, int live_tiles, int available) const {
    const int count = stages(blocks, live_tiles, available);
    return (stages_at(blocks, live_tiles) + count * stage_packets()) * kPacketBytes;
  }
};

}  // namespace jaxrnn
