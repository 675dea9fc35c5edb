// The wide kernel's product. The rows are the MMA's M, and the weights its B.
//
// The weights are packed in an order of units such that a thread's results are its own units, and
// its own units of two rows are its share of an A operand. So the operand passes through shared
// memory as [warp][gate][lane], a packet each, and the results never leave their registers.
#pragma once

#include "gpu/tensor/weights.cuh"
#include "gpu/tensor/wide/block.cuh"

namespace jaxrnn::gpu {

template <class T>
class WideProduct {
  static constexpr int kGiven = T::layout().operand_packets(), kTaken = T::kGates / kGiven;
  static constexpr int kUsed = T::layout().used_fragments(),
                       kHeld = T::layout().register_fragments();
  static constexpr int kStride = 32 * kPacketBytes, kBuffers = T::layout().buffers();
  static constexpr int kOperandAt = T::layout().operand_at(),
                       kOperandBytes = T::layout().operand_bytes();
  static constexpr int kMaximaAt = T::layout().maxima_at(), kWeightsAt = T::layout().weights_at();

 public:
  // [half][unit][gate]. Forward, one number of a unit gives one for each gate. Backward, the
  // reverse.
  using Given = float[2][T::kWidth][kGiven];
  using Taken = float[2][T::kWidth][kTaken];

  JAXRNN_DEVICE explicit WideProduct(const T& block) : block_(block) {
    const PackedWeights packed(block);
#pragma unroll 8
    for (int f = kHeld; f < kUsed; ++f) store_shared(shared_fragment(f), packed[f]);
    for_each<kHeld>([&](int f) { held_[f] = packed[f]; });
    weights_unscale_ = packed.unscale();
  }

  // float32 has a scale for each row. A barrier must lie between this and `put`.
  JAXRNN_DEVICE void measure(const Given& given) const {
    uint32_t largest[2] = {};
    for_each<2>([&](int half) {
      uint32_t& own = largest[half];
      for_each<T::kWidth * kGiven>(
          [&](int n) { own = max(own, magnitude(given[half][n / kGiven][n % kGiven])); });
      for_each<2>([&](int i) { own = max(own, __shfl_xor_sync(kAllLanes, own, 1 << i)); });
    });
    if (block_.lane % 4 == 0) store_shared(maxima(block_.warp), uint2{largest[0], largest[1]});
  }

  // A barrier must lie between this and `multiply`.
  JAXRNN_DEVICE void put(uint32_t round, const Given& given) {
    if constexpr (T::kScaled) {
      uint2 largest = {};
      for_each<T::kBlockWarps>([&](int warp) {
        const uint2 part = load_shared<uint2>(maxima(warp));
        largest = {max(largest.x, part.x), max(largest.y, part.y)};
      });
      scales_[0] = Scale(largest.x), scales_[1] = Scale(largest.y);
    }
    for_each<kGiven>([&](int k) {
      const auto pair = [&](int half, int i) {
        const float scale = T::kScaled ? scales_[half].apply() : 1.f;
        return pack_pair<typename T::Operand>(scale * given[half][i][k],
                                              scale * given[half][i + 1][k]);
      };
      store_shared(operand(round, block_.warp * kGiven + k),
                   Packet{pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)});
    });
  }

  JAXRNN_DEVICE void multiply(uint32_t round, Taken& taken) const {
    // Backward, a single chain of MMAs would leave the tensor cores waiting for its results.
    constexpr int kChains = T::kBackward ? 2 : kTaken;
    float d[kChains][2][4] = {};
    Packet a;
    for_each<kUsed>([&](int f) {
      if (f % kTaken == 0) a = load_shared<Packet>(operand(round, f / kTaken));
      const Packet b = f < kHeld ? held_[f] : load_shared<Packet>(shared_fragment(f));
      mma<typename T::Operand>(d[f % kChains][0], a, b.x, b.y);
      mma<typename T::Operand>(d[f % kChains][1], a, b.z, b.w);
    });
    for_each<2>([&](int half) {
      for_each<T::kWidth * kTaken>([&](int n) {
        const int i = n / kTaken, k = n % kTaken;
        const auto sum = [&](int chain) { return d[chain][i / 2][2 * half + i % 2]; };
        const float whole = T::kBackward ? sum(0) + sum(kChains - 1) : sum(k);
        taken[half][i][k] =
            T::kScaled ? rounded_product(whole, weights_unscale_ * scales_[half].undo()) : whole;
      });
    });
  }

 private:
  JAXRNN_DEVICE uint32_t operand(uint32_t round, int packet) const {
    return block_.shared + kOperandAt + round % kBuffers * kOperandBytes + packet * kStride +
           block_.lane * kPacketBytes;
  }
  JAXRNN_DEVICE uint32_t maxima(int warp) const {
    return block_.shared + kMaximaAt + (warp * 8 + block_.own_row(0)) * sizeof(uint2);
  }
  // Only this thread reads it.
  JAXRNN_DEVICE uint32_t shared_fragment(int f) const {
    return block_.shared + kWeightsAt +
           ((f - kHeld) * T::kBlockThreads + block_.thread) * kPacketBytes;
  }

  const T& block_;
  Packet held_[room_for(kHeld)];
  float weights_unscale_;
  Scale scales_[2];
};

}  // namespace jaxrnn::gpu
