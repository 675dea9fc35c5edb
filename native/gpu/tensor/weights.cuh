// A product warp's share of the recurrent weights, which stays on chip for all steps.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

template <class T>
class HeldWeights {
  static constexpr int kFragments = T::layout().fragments(),
                       kHeld = T::layout().register_fragments();

 public:
  JAXRNN_DEVICE explicit HeldWeights(const T& team)
      : shared_(team.at(T::layout().slab_at(team.tiles), team.thread * kPacketBytes)) {
    const int slabs = T::kGrid ? T::layout().slabs(team.blocks) : 1,
              holder = team.rank * kWarps + team.warp;
    const Packet* packed = team.call.weights + team.group * T::layout().weight_packets(team.blocks);
    const Packet* own = packed + holder * slabs * kFragments * 32 + team.lane;
#pragma unroll 8
    for (int f = kHeld; f < slabs * kFragments; ++f)
      store_shared(shared_ + (f - kHeld) * kStride, own[f * 32]);
    for_each<kHeld>([&](int f) { held_[f] = own[f * 32]; });
    if constexpr (T::kScaled) {
      unscale_ = reinterpret_cast<const float*>(packed + team.blocks * kWarps * slabs * kFragments *
                                                             32)[holder];
    }
  }

  // The later fragments come from shared memory, where only this thread reads them.
  JAXRNN_DEVICE Packet operator[](int fragment) const {
    return fragment < kHeld ? held_[fragment]
                            : load_shared<Packet>(shared_ + (fragment - kHeld) * kStride);
  }

  JAXRNN_DEVICE float unscale() const { return T::kScaled ? unscale_ : 1.f; }

 private:
  static constexpr int kStride = kThreads * kPacketBytes;

  Packet held_[kHeld];
  const uint32_t shared_;
  float unscale_;
};

}  // namespace jaxrnn::gpu
