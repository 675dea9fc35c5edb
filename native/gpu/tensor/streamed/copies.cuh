// A thread's share of the copies that bring a stage into shared memory.
//
// A column with no unit and a line with no row are left as they are, and spoil only their own sums.
#pragma once

#include "gpu/tensor/alignment.cuh"
#include "gpu/tensor/streamed/link.cuh"

namespace jaxrnn::gpu {

template <class T>
struct Copiers {
  static constexpr int kCount = T::layout().copy_threads();
  static constexpr int kStride = kCount * kPacketBytes;  // between a thread's packets

  static JAXRNN_DEVICE int index(const T& team) { return team.thread % kCount; }
};

template <class T>
class OperandCopies : Copiers<T> {
  using Copiers<T>::kCount, Copiers<T>::kStride, Copiers<T>::index;

 public:
  static constexpr int kBytes = T::layout().operand_stage_packets() * kPacketBytes;
  static constexpr int kFirstSlot = T::layout().operand_at(T::kSlots) * kPacketBytes;

  JAXRNN_DEVICE OperandCopies(const T& team, uint32_t round)
      : source_(pinned(advanced(reinterpret_cast<char*>(mailbox_of(team, round) + index(team)),
                                Slab<T>(team.rank).first_stage, kBytes))),
        target_(team.at(0, kFirstSlot + byte_in_lines(index(team) / 8, index(team) % 8 * 8))),
        spare_rows_(pinned(team.rows - index(team) / 8 % T::kRows)) {}

  JAXRNN_DEVICE void start(uint32_t stage, uint32_t slot) const {
    for_each<kBytes / kStride>([&](int n) {
      copy_async_if(stage < Slab<T>::kStages && n * kCount / 8 % T::kRows < spare_rows_,
                    target_ + slot * kBytes + n * kStride,
                    advanced(source_, stage, kBytes) + n * kStride);
    });
  }

 private:
  const char* const source_;
  const uint32_t target_;
  const int spare_rows_;  // from that of the thread's first line to the end of the tile
};

template <class T>
class WeightCopies : Copiers<T> {
  using Copiers<T>::kCount, Copiers<T>::kStride, Copiers<T>::index;
  static constexpr bool kPacked = T::layout().packs();
  static constexpr bool kAligned = kPacked || kAlignedWeights;
  static constexpr int kEach = T::layout().weight_stage_packets() / kCount;
  static constexpr uint32_t kStageStride = kPacked ? Slab<T>::kPackedStride : Slab<T>::kLyingStride;
  // Whether a thread's pieces lie as far apart as any other's.
  static constexpr bool kEven =
      T::kBackward || kCount / 8 % T::kUnits == 0 || T::kUnits % (kCount / 8) == 0;
  static constexpr bool kAllColumns =
      T::layout().live_columns() == T::layout().columns() && T::blocks * T::kUnits == T::hidden;

 public:
  static constexpr int kBytes = T::layout().weight_stage_packets() * kPacketBytes;
  static constexpr int kFirstSlot = T::layout().weights_at() * kPacketBytes;

  JAXRNN_DEVICE explicit WeightCopies(const T& team)
      : target_(team.at(0, kFirstSlot + piece(index(team), 0).byte_in_stage())) {
    const Slab<T> slab(team.rank);
    const void* weights = team.weights();
    if (!kPacked) weights = Slab<T>::lying(team.call.arrays, team.group);
    source_ = pinned(advanced(static_cast<const char*>(weights), offset(slab, index(team), 0), 2));
    stages_ = slab.template stages_with<kPacked>(piece(index(team), 0));
    if (!Slab<T>::template full_depth<kPacked>()) stages_ = pinned(stages_);
    for_each<kEach>([&](int n) {
      distances_[n] = kEven ? offset(Slab<T>(0), 0, n)
                            : pinned(offset(slab, index(team), n) - offset(slab, index(team), 0));
      columns_ |= slab.has_column(piece(index(team), n)) << n;
    });
    if (!kAllColumns) columns_ = pinned(columns_);
  }

  JAXRNN_DEVICE void start(uint32_t stage, uint32_t slot) const {
    const uint32_t target = target_ + slot * kBytes;
    const char* source = advanced(source_, stage, 2 * kStageStride);
    for_each<kEach>([&](int n) {
      copy_elements_if<typename T::Operand, kPacketBytes, kAligned>(
          stage < stages_ && columns_ >> n & 1, target + n * kStride,
          source + 2 * static_cast<int64_t>(distances_[n]));
    });
    // Past the depth, the operand is zeros too.
    if (stage >= stages_ && stage < Slab<T>::kStages)
      for_each<kEach>([&](int n) { store_shared(target + n * kStride, Packet{}); });
  }

 private:
  static JAXRNN_DEVICE Piece<T> piece(int thread, int n) {
    return Piece<T>::template of<kPacked, kCount>(thread, n);
  }
  static JAXRNN_DEVICE uint32_t offset(const Slab<T>& slab, int thread, int n) {
    return slab.template offset<kPacked>(piece(thread, n));
  }

  const uint32_t target_;
  const char* source_;
  uint32_t stages_, distances_[kEach], columns_ = 0;
};

}  // namespace jaxrnn::gpu
