// The compiled shapes of the tensor-core kernels, and the sizes that follow from each.
//
// A *team* of blocks holds one group's recurrent weights and runs some of its batch rows through
// all T steps. Each block owns `units` hidden units. The rows come in `tiles` that take turns, so
// that one tile computes while another's state is in flight.
#pragma once

#include <algorithm>
#include <iterator>

#include "plan/problem.h"

namespace jaxrnn {

// How a team's blocks pass data: not at all, through distributed shared memory, or through L2.
enum class Exchange { kBlock, kCluster, kGrid };

struct Shape {
  Exchange exchange;
  int units;
  int rows;  // the most in one tile
  int tiles;
  // In the backward pass, this many blocks pool their gate gradients before they multiply. That
  // costs a second exchange, and divides the traffic of partial sums by as much.
  int squad = 1;
};

inline constexpr Shape kShapes[] = {
    {Exchange::kBlock, 128, 2, 1},   {Exchange::kBlock, 128, 8, 1},
    {Exchange::kCluster, 64, 8, 1},  {Exchange::kCluster, 64, 8, 2},
    {Exchange::kCluster, 32, 8, 1},  {Exchange::kCluster, 32, 8, 2},
    {Exchange::kGrid, 16, 8, 1},     {Exchange::kGrid, 16, 8, 2},
    {Exchange::kGrid, 16, 16, 2, 4}, {Exchange::kGrid, 16, 16, 4, 4},
};
constexpr int kShapeCount = std::size(kShapes);

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kPacketBytes = 16;  // the unit of every exchange: what one thread moves at once
constexpr int kChunk = 32;        // hidden units that two MMA steps consume, or two tiles produce

// A *slab* is the weights that a block keeps in registers: 16384 for each gate. A grid may keep a
// second slab in shared memory.
constexpr int kSlabWeights = 16384;

struct Layout : Shape {
  int gates;
  bool backward;
  // float32 is multiplied as float16, which has TF32's precision, under power-of-two scales.
  bool scaled;
  // bfloat16 partial sums travel as bfloat16, two rows to a word.
  bool paired;

  constexpr Layout(const Shape& shape, int gates, Dtype dtype, bool backward)
      : Shape(shape),
        gates(gates),
        backward(backward),
        scaled(dtype == Dtype::kFloat32),
        paired(dtype == Dtype::kBfloat16 && shape.exchange != Exchange::kBlock) {
    if (!backward) squad = 1;
  }

  constexpr bool grid() const { return exchange == Exchange::kGrid; }
  constexpr int slab_hidden() const { return kSlabWeights / units; }
  constexpr int largest_hidden() const { return slab_hidden() * (grid() ? 2 : 1); }
  constexpr int slabs(int blocks) const { return ceil_div(blocks * units, slab_hidden()); }
  // One packet for each lane is the A operand of one MMA. A warp has this many in a slab.
  constexpr int fragments() const { return 8 * gates; }
  constexpr int slab_packets() const { return fragments() * kThreads; }
  constexpr int row_blocks() const { return ceil_div(rows, 8); }  // the MMA's N is 8

  // Forward, a warp multiplies 16 units of every gate by every `depth_warps()`th chunk of h.
  constexpr int unit_warps() const { return units / 16; }
  constexpr int depth_warps() const { return kWarps / unit_warps(); }
  // Odd, so that an MMA's results fall in different banks.
  constexpr int sums_pitch() const { return units + 1; }
  constexpr int sums_packets() const { return depth_warps() * rows * sums_pitch(); }

  // Backward, a warp multiplies its squad's gate gradients into whole chunks of dh. Only where
  // the gradients are too many for its registers do two warps split them.
  constexpr int splits() const { return units > 64 ? 2 : 1; }
  constexpr int depth_units() const { return squad * units / splits(); }
  constexpr int depth_steps() const { return depth_units() * gates / 16; }
  constexpr int chunks_per_warp() const { return 64 / depth_units(); }  // in one slab
  constexpr int senders(int blocks) const { return blocks * splits() / squad; }
  constexpr int row_slots(int live_rows) const { return paired ? ceil_div(live_rows, 2) : live_rows; }
  // The gate gradients of one row: each block's packets, then a scale for each producing warp.
  constexpr int gradient_packets() const { return units * gates / 8; }
  constexpr int scale_units() const { return std::min(units, 32); }
  constexpr int operand_pitch() const {
    return (squad * (gradient_packets() + (scaled ? units / scale_units() : 0))) | 1;
  }
  constexpr int operand_packets() const { return row_blocks() * 8 * operand_pitch(); }
  constexpr int pool_packets() const { return squad > 1 ? rows * (gradient_packets() + scaled) : 0; }

  // What one block receives for one tile in one step: all of h, or every sender's partial sums.
  constexpr int box_packets(int blocks) const {
    return backward ? senders(blocks) * row_slots(rows) * units / 4 : blocks * units / 8 * rows;
  }

  // Shared memory, in packets. Rounds alternate between two halves, each with the tiles' barriers,
  // their boxes and a scratch area. The second slab comes last.
  constexpr int boxes_at() const { return 8; }
  constexpr int shared_box_packets() const { return grid() ? 0 : box_packets(slab_hidden() / units); }
  constexpr int scratch_at() const { return boxes_at() + tiles * shared_box_packets(); }
  constexpr int half_packets() const {
    return round_up(scratch_at() + (backward ? tiles * operand_packets() : sums_packets()), 8);
  }
  constexpr int slab_at() const { return 2 * half_packets(); }
  constexpr int shared_bytes(int blocks) const {
    return (slab_at() + (slabs(blocks) - 1) * slab_packets()) * kPacketBytes;
  }

  // A grid team's boxes in global memory, in packets. Forward, its blocks share one.
  constexpr int64_t ring_packets(int blocks) const {
    if (!grid()) return 0;
    return 2 * tiles * (backward ? blocks * (box_packets(blocks) + pool_packets()) : box_packets(blocks));
  }
  // A group's packed weights, and after them one scale for each warp.
  constexpr int64_t weight_packets(int blocks) const {
    return int64_t{blocks} * (slabs(blocks) * slab_packets() + kWarps * sizeof(float) / kPacketBytes);
  }
};

// ReLU states have no bound that all blocks know, so they cannot share a float16 scale.
constexpr bool tensor_cores_take(Range range, Dtype dtype) {
  return dtype != Dtype::kFloat64 && !(dtype == Dtype::kFloat32 && range == Range::kUnbounded);
}

}  // namespace jaxrnn
