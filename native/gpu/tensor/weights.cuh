// A product warp's share of the recurrent weights, which stays on chip for all steps.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// Where `pack` left them.
template <class T>
class PackedWeights {
 public:
  JAXRNN_DEVICE explicit PackedWeights(const T& team)
      : fragments(T::layout().panels(team.blocks) * T::layout().fragments()),
        team_(team),
        holder_(team.rank * T::Layout::kProductWarps + team.warp),
        own_(team.weights() + holder_ * fragments * 32 + team.lane) {}

  JAXRNN_DEVICE Packet operator[](int fragment) const { return own_[fragment * 32]; }

  JAXRNN_DEVICE float unscale() const {
    if (!T::kScaled) return 1;
    const Packet* words = survey_words<T>(team_.call, team_.group);
    return reinterpret_cast<const SurveyWord*>(words)[holder_].unscale();
  }

  JAXRNN_DEVICE const Packet* first() const { return own_; }

  const int fragments;

 private:
  const T& team_;
  const int holder_;
  const Packet* const own_;
};

template <class T>
class HeldWeights {
  static constexpr int kHeld = T::layout().register_fragments();

 public:
  JAXRNN_DEVICE explicit HeldWeights(const T& team)
      : shared_(team.at(T::layout().panel_at(team.tiles),
                        before(team, team.warp) * kStride + team.lane * kPacketBytes)) {
    const PackedWeights packed(team);
    const int count = before(team, team.warp + 1) - before(team, team.warp);
#pragma unroll 8
    for (int f = 0; f < count; ++f) store_shared(shared_ + f * kStride, packed[kHeld + f]);
    for_each<kHeld>([&](int f) { held_[f] = packed[f]; });
    unscale_ = packed.unscale();
    packed_ = packed.first();
  }

  // The later fragments come from shared memory, where only this thread reads them. The last of a
  // deep cell stay where they were packed.
  JAXRNN_DEVICE Packet operator[](int fragment) const {
    if constexpr (T::layout().deep) {
      constexpr int kNear = kHeld + T::layout().shared_fragments(T::blocks, 1);
      if (fragment >= kNear) return packed_[fragment * 32];
    }
    return fragment < kHeld ? held_[fragment]
                            : load_shared<Packet>(shared_ + (fragment - kHeld) * kStride);
  }

  JAXRNN_DEVICE float unscale() const { return T::kScaled ? unscale_ : 1.f; }

 private:
  static constexpr int kStride = 32 * kPacketBytes;

  // Shared memory holds the fragments as [warp][fragment][lane].
  static JAXRNN_DEVICE int before(const T& team, int warp) {
    return T::layout().shared_fragments(team.blocks, warp);
  }

  Packet held_[kHeld];
  const uint32_t shared_;
  float unscale_;
  const Packet* packed_;
};

}  // namespace jaxrnn::gpu
