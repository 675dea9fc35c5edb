// What a thread of the wide kernel knows of its block.
#pragma once

#include "gpu/tensor/records.cuh"

namespace jaxrnn::gpu {

template <class CellType, class RealType, int kShape, int kHidden, int kInputBytes,
          int kOutputBytes, int kDepth, int kNumbers>
struct WideBlock : BlockPlace {
  using Cell = CellType;
  using Real = RealType;
  using Operand = OperandOf<Real>;
  using Layout = WideLayout;
  static constexpr bool kBackward = Cell::kBackward;
  static constexpr Layout layout() {
    return {kShapes[kShape], Cell::sizes(), kDtypeOf<Real>,
            kBackward,       kHidden,       {kInputBytes, kOutputBytes, kDepth, kNumbers, true}};
  }
  static constexpr bool kScaled = layout().scaled;
  static constexpr int kWidth = layout().width, kRows = layout().rows(), kGates = layout().gates;
  static constexpr int kBlockWarps = layout().warps(), kBlockThreads = 32 * kBlockWarps;
  static constexpr int hidden = kHidden, blocks = 1, kFeatures = kDepth;

  const TensorLaunch& call;
  const uint32_t shared;
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  // As the MMA leaves them, a thread has kWidth units from `unit` on, in a row of each half of the
  // tile.
  const int unit = warp * kWarpUnits + lane % 4 * kWidth;
  const uint32_t lengths[2] = {cursor(own_row(0)).length, cursor(own_row(1)).length};
  const uint32_t steps = largest_of_lanes<32>(max(lengths[0], lengths[1]));

  JAXRNN_DEVICE WideBlock(const TensorLaunch& call, uint32_t shared)
      : BlockPlace(call, blocks), call(call), shared(shared) {}

  JAXRNN_DEVICE int own_row(int half) const { return lane / 4 + 8 * half; }

  // Found anew each time, so that the loop keeps no registers for it.
  JAXRNN_DEVICE BlockPlace place() const { return {call, blocks}; }

  JAXRNN_DEVICE bool has(int tile_row) const {
    return tile_row < call.plan.rows && place().first_row + tile_row < call.problem.batch;
  }
  JAXRNN_DEVICE Row row(int tile_row) const {
    return {call.problem, call.arrays.lengths, place().group, place().first_row + tile_row};
  }
  JAXRNN_DEVICE Cursor cursor(int tile_row) const {
    if (!has(tile_row)) return {0, 0};
    const Row r = row(tile_row);
    return {static_cast<uint32_t>(r.position(0)), static_cast<uint32_t>(r.length)};
  }

  // Before the first round and after the last, this is a step that no row runs.
  JAXRNN_DEVICE uint32_t step_of(uint32_t round) const {
    return kBackward ? steps - 1 - round : round;
  }
  JAXRNN_DEVICE bool runs(int half, uint32_t round) const { return step_of(round) < lengths[half]; }

  JAXRNN_DEVICE const Packet* weights() const {
    return static_cast<const Packet*>(call.weights) + group * weight_packets(layout(), blocks);
  }
};

}  // namespace jaxrnn::gpu
