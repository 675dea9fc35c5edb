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
  static constexpr bool kBackward = Cell::kBackward, kOrdered = false, kBounded = false;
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
  const Mixing mixing = find_mixing<WideBlock>(call, group);
  const uint32_t lengths[2] = {row(own_row(0)).cursor().length, row(own_row(1)).cursor().length};
  const uint32_t steps = largest_of_lanes<32>(max(lengths[0], lengths[1]));

  JAXRNN_DEVICE WideBlock(const TensorLaunch& call, uint32_t shared)
      : BlockPlace(call, blocks), call(call), shared(shared) {}

  JAXRNN_DEVICE int own_row(int half) const { return lane / 4 + 8 * half; }

  JAXRNN_DEVICE TileRow<WideBlock> row(int tile_row) const { return {*this, 0, tile_row}; }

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
