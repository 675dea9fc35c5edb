// The sizes that follow from the wide shape: one block, whose tile of 16 rows is the MMA's M.
#pragma once

#include "plan/tensor_shapes.h"

namespace jaxrnn {

constexpr int kWarpUnits = 16;

// A step of a sequence passes through an *area* of shared memory, as [row][block][unit]. An odd
// count of warps' shares in a row spreads the rows over the banks.
constexpr int area_pitch(int blocks, int item_bytes, int warps) {
  return blocks ? (blocks * warps | 1) * kWarpUnits * item_bytes : int{sizeof(float)};
}

// x is read as matrices, which need an odd count of packets.
constexpr int features_pitch(int row_bytes) {
  return (row_bytes / kPacketBytes | 1) * kPacketBytes;
}

// Which of a warp's units a lane holds the weights of, for the first or the second of two MMAs.
// So lane c of four finds the results for units 4c to 4c + 3.
constexpr int result_unit(int lane, int nth) { return lane / 8 * 4 + nth * 2 + lane / 4 % 2; }

// What a step moves between global memory and a block.
struct Areas {
  int input_bytes, output_bytes;
  int features;   // of x, if the loop forms x·W
  int numbers;    // that one unit reads and writes
  bool per_unit;  // whether every output has a number for each unit
};

struct WideLayout : Tiling {
  int vectors;
  bool ragged;  // whether the last warp has units past H
  Areas areas;

  // The block has only the warps that `hidden` needs.
  constexpr WideLayout(Shape shape, const CellSizes& cell, Dtype dtype, bool backward,
                       int64_t hidden, const Areas& areas)
      : Tiling(shape, cell, dtype, backward),
        vectors(cell.vectors),
        ragged(hidden % kWarpUnits != 0),
        areas(areas) {
    units = kWarpUnits * warps_for(hidden);
    unit_step_ = row_threads_ = units / width, rows_ = kWideRows;
  }

  static constexpr bool kFormsGates = true, kOrdersRows = false, kVectorSequences = true;
  constexpr bool suits(int64_t hidden) const { return hidden % width == 0; }
  constexpr bool keeps_runs_apart() const { return false; }
  constexpr int block_threads(bool /*roles_apart*/) const { return 32 * warps(); }

  static constexpr const char* kFolder = "tensor/wide";
  template <class Define>
  constexpr void constants(Define define, int /*shared_bytes*/, bool /*roles_apart*/) const {
    define("kInputBytes", areas.input_bytes);
    define("kOutputBytes", areas.output_bytes);
    define("kFeatures", areas.features);
    define("kNumbers", areas.numbers);
  }

  static constexpr int kProductWarps = kWarps, kMostGates = 8;

  static constexpr int warps_for(int64_t hidden) {
    return static_cast<int>(
        std::min<int64_t>(ceil_div(std::max<int64_t>(hidden, 1), kWarpUnits), kWarps));
  }
  constexpr int warps() const { return units / kWarpUnits; }

  // For a thread's four units of two rows. The terms are those with which no named cell spills.
  constexpr int cell_registers() const {
    return 8 * (states + totals + gates) + 4 * (areas.numbers + vectors) + (scaled ? 40 : 32) +
           (areas.features ? 8 * gates : 0) + (ragged ? 8 : 0);
  }
  constexpr bool exists() const {
    return gates > 0 && gates <= kMostGates && !segmented() && areas.per_unit &&
           areas.features % 8 == 0 && areas.features <= kLargestBlock &&
           !(areas.features && backward) && cell_registers() <= kMostCellRegisters;
  }
  constexpr int largest_hidden() const { return kLargestBlock; }
  constexpr int team_blocks(int /*hidden*/) const { return 1; }
  // How many blocks fit a multiprocessor's registers and shared memory. Each takes 1 KB more.
  constexpr int blocks_together(int available) const {
    return std::min(kWarps / warps(), (available + 1024) / (shared_bytes(1, 1, available) + 1024));
  }

  // A fragment is the B operands of two MMAs: 16 by 16 weights of one gate. They are packed as if
  // there were all the warps. Those for which the cell leaves no registers lie in shared memory.
  constexpr int panels(int /*blocks*/) const { return 1; }
  constexpr int fragments() const { return kWarps * gates; }
  constexpr int used_fragments() const { return warps() * gates; }
  constexpr int register_fragments() const {
    return std::min(used_fragments(), std::max(kRegisters - cell_registers(), 0) / 4);
  }
  // Those of W, which all lie in shared memory. In float32 each is half as deep.
  constexpr int input_fragments() const {
    return ceil_div(areas.features, scaled ? 8 : 16) * gates;
  }
  constexpr int64_t ring_packets(int /*blocks*/, int /*live_tiles*/) const { return 0; }

  // Inputs come through a ring of stages. Small ones need more, to keep enough bytes in flight.
  constexpr int stages() const {
    return std::min(std::max(56 * rows() * units / std::max(areas.input_bytes, 1), 2),
                    areas.features ? 3 : 4);
  }
  // Of the operand and of the outputs. float32 has a second barrier in each step, and needs one.
  constexpr int buffers() const { return scaled ? 1 : 2; }
  constexpr int operand_packets() const { return backward ? gates : 1; }  // from each thread
  constexpr int operand_bytes() const { return operand_packets() * 32 * warps() * kPacketBytes; }

  // Shared memory, in bytes. It begins with the stages.
  constexpr int outputs_at() const { return stages() * areas.input_bytes; }
  constexpr int operand_at() const { return outputs_at() + buffers() * areas.output_bytes; }
  constexpr int maxima_at() const { return operand_at() + buffers() * operand_bytes(); }
  constexpr int vectors_at() const { return maxima_at() + (scaled ? 4 * rows() * warps() : 0); }
  constexpr int input_weights_at() const { return vectors_at() + 4 * vectors * units; }
  constexpr int weights_at() const {
    return input_weights_at() + input_fragments() * 32 * warps() * kPacketBytes;
  }
  constexpr int shared_bytes(int /*blocks*/, int /*live_tiles*/, int /*available*/) const {
    return weights_at() + (used_fragments() - register_fragments()) * 32 * warps() * kPacketBytes;
  }

 private:
  static constexpr int kRegisters = 255;
  static constexpr int kMostCellRegisters = 196;  // a heavier cell spills, wherever the weights lie
};

}  // namespace jaxrnn
