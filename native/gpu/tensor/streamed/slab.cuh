// Where a block's slab of the weights lies: in the caller's array, packed, and in a stage.
#pragma once

#include "gpu/tensor/survey.cuh"

namespace jaxrnn::gpu {

constexpr int kStageDepth = StreamedLayout::kStageDepth;

// In a stage of lines that run along the depth. Eight lines spread a packet over all the banks.
JAXRNN_DEVICE uint32_t byte_in_lines(uint32_t line, uint32_t depth) {
  return (line * StreamedLayout::kLinePackets + (depth / 8 ^ line % 8)) * kPacketBytes;
}

// Eight weights of a stage that lie side by side: along the columns forward, and along the depth
// backward.
template <class T>
struct Piece {
  uint32_t column, depth;

  // The nth of a thread, where kSharers threads share a stage. Neighbouring lanes are neighbours in
  // the array that they read.
  template <bool kPacked, int kSharers>
  static JAXRNN_DEVICE Piece of(uint32_t thread, uint32_t n) {
    const uint32_t first = kSharers / 8 * n;
    if (T::kBackward) return {first + thread / 8, thread % 8 * 8};
    if (kPacked) return {first + thread / kStageDepth * 8, thread % kStageDepth};
    return {first + thread % (kSharers / kStageDepth) * 8, thread / (kSharers / kStageDepth)};
  }

  // A thread's pieces are kSharers packets apart.
  JAXRNN_DEVICE uint32_t byte_in_stage() const {
    if (T::kBackward) return byte_in_lines(column, depth);
    return (column / 8 * kStageDepth + depth) * kPacketBytes;
  }
};

template <class T>
class Slab {
  static constexpr uint32_t kHidden = T::hidden, kRow = T::kGates * kHidden;  // of the array
  static constexpr int kMembers = T::layout().members(), kLive = T::layout().live_columns();

 public:
  static constexpr int kStages = T::layout().slab_stages();
  // From one stage to the next, in weights.
  static constexpr uint32_t kLyingStride = kStageDepth * (T::kBackward ? 1 : kRow),
                            kPackedStride = 8 * T::layout().packed_stage_packets();

  JAXRNN_DEVICE explicit Slab(uint32_t rank)
      : first_stage(rank % kMembers * kStages), first_unit_((rank - rank % kMembers) * T::kUnits) {}

  // A piece exists if the weights have its column and its depth. Packed ones are whole stages deep.
  JAXRNN_DEVICE bool has_column(Piece<T> piece) const {
    return (kLive == T::layout().columns() || piece.column < kLive) &&
           (T::blocks * T::kUnits == kHidden || unit(piece) < kHidden);
  }
  template <bool kPacked>
  static constexpr bool full_depth() {
    return kMembers * kStages * kStageDepth == whole_depth(kPacked);
  }
  template <bool kPacked>
  JAXRNN_DEVICE uint32_t stages_with(Piece<T> piece) const {
    if (full_depth<kPacked>()) return kStages;
    const int left = whole_depth(kPacked) - static_cast<int>(depth(piece, 0));
    return min(ceil_div(max(left, 0), kStageDepth), kStages);
  }
  template <bool kPacked>
  JAXRNN_DEVICE bool has(Piece<T> piece, uint32_t stage) const {
    return has_column(piece) && stage < stages_with<kPacked>(piece);
  }

  // How many of the group's weights lie before the piece, in the slab's first stage.
  template <bool kPacked>
  JAXRNN_DEVICE uint32_t offset(Piece<T> piece) const {
    const uint32_t first = first_stage * (kPacked ? kPackedStride : kLyingStride);
    if (T::kBackward) return first + unit(piece) * (kPacked ? kStageDepth : kRow) + piece.depth;
    if (!kPacked) return piece.depth * kRow + gate(piece) * kHidden + unit(piece);
    return (gate(piece) * round_up(kHidden, 8) + unit(piece)) * kStageDepth + 8 * piece.depth;
  }

  static JAXRNN_DEVICE const typename T::Real* lying(const Arrays& arrays, int64_t group) {
    return static_cast<const typename T::Real*>(arrays.recurrent[0]) + group * kHidden * kRow;
  }

  // The piece's weight i.
  JAXRNN_DEVICE Weight weight(Piece<T> piece, uint32_t stage, int i) const {
    const auto at = [](int from, int of_gate, int to) { return Weight{from, of_gate, to}; };
    const uint32_t d = depth(piece, stage);
    return T::kBackward ? at(unit(piece), (d + i) / kHidden, (d + i) % kHidden)
                        : at(d, gate(piece), unit(piece) + i);
  }

  const uint32_t first_stage;  // among those of the whole depth

 private:
  static constexpr int whole_depth(bool packed) {
    return packed ? T::layout().all_stages() * kStageDepth : T::layout().depth();
  }
  static JAXRNN_DEVICE uint32_t gate(Piece<T> piece) { return piece.column / T::kUnits; }
  JAXRNN_DEVICE uint32_t unit(Piece<T> piece) const {
    return first_unit_ + (T::kBackward ? piece.column : piece.column % T::kUnits);
  }
  JAXRNN_DEVICE uint32_t depth(Piece<T> piece, uint32_t stage) const {
    return (first_stage + stage) * kStageDepth + piece.depth;
  }

  const uint32_t first_unit_;
};

}  // namespace jaxrnn::gpu
