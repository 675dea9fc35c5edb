// The product of a streamed shape, in both passes: the slab by the operand of all tiles.
#pragma once

#include "gpu/tensor/streamed/ring.cuh"
#include "gpu/tensor/streamed/sums.cuh"

namespace jaxrnn::gpu {

template <class T>
class StreamedProduct {
  static constexpr int kFragments = T::layout().warp_fragments(), kSets = T::kLines / 8;
  static constexpr int kDepthWarps = T::layout().depth_warps(),
                       kSteps = kStageDepth / 16 / kDepthWarps;  // of a warp, in a stage
  static constexpr int kProductWarps = T::layout().product_warps();
  using Sums = float[kFragments][kSets][4];

 public:
  JAXRNN_DEVICE StreamedProduct(const T& team, uint32_t round) : team_(team), ring_(team, round) {}

  // The whole block calls this. It leaves the sums in shared memory.
  JAXRNN_DEVICE void run() {
    if (kProductWarps == kWarps || team_.warp < kProductWarps) {
      multiply_all</*kCopies=*/kProductWarps == kWarps>();
    } else {
      ring_.template start<true>();
#pragma unroll 1
      for (int stage = 0; stage < Slab<T>::kStages; ++stage) ring_.template advance<true>();
      for_each<kDepthWarps>([&](int) { wait_at_barrier(0, kThreads); });  // those of `join`
    }
    __syncthreads();
  }

 private:
  template <bool kCopies>
  JAXRNN_DEVICE void multiply_all() {
    ring_.template start<kCopies>();
    Sums sums = {};
    // A stage's last step waits for the next stage, so that its MMAs cover that one's first loads.
    // The barrier ends the loop's body, or the assembler would move those MMAs in front of it.
    Factors next = {};
#pragma unroll 1
    for (int stage = 0; stage < Slab<T>::kStages; ++stage) {
      for_each<kSteps>([&](int step) {
        const Factors current = next;
        next = load(step);
        multiply(sums, current);
      });
      ring_.template advance<kCopies>();
    }
    multiply(sums, next);
    join(sums);
  }

  // What one MMA step needs. A packet of the operand has two sets of eight lines.
  struct Factors {
    Packet weights[kFragments], operand[kSets / 2];
  };

  JAXRNN_DEVICE uint32_t first_column() const { return team_.warp / kDepthWarps * kFragments * 16; }

  JAXRNN_DEVICE Factors load(int step) const {
    const uint32_t lane = team_.lane, within = lane % 8, odd = lane / 8 % 2 * 8,
                   late = lane / 16 * 8, depth = (team_.warp % kDepthWarps * kSteps + step) * 16;
    Factors factors;
    for_each<kFragments>([&](int f) {
      const uint32_t column = first_column() + 16 * f + odd;
      const Piece<T> piece = T::kBackward ? Piece<T>{column + within, depth + late}
                                          : Piece<T>{column, depth + late + within};
      factors.weights[f] =
          load_four_matrices<!T::kBackward>(ring_.weights() + piece.byte_in_stage());
    });
    const uint32_t first = ring_.operand() + byte_in_lines(late + within, depth + odd);
    for_each<kSets / 2>([&](int n) {
      factors.operand[n] = load_four_matrices<false>(first + byte_in_lines(16 * n, 0));
    });
    return factors;
  }

  static JAXRNN_DEVICE void multiply(Sums& sums, const Factors& factors) {
    for_each<kSets>([&](int set) {
      const Packet& b = factors.operand[set / 2];
      for_each<kFragments>([&](int f) {
        mma<typename T::Operand>(sums[f][set], factors.weights[f], set % 2 ? b.z : b.x,
                                 set % 2 ? b.w : b.y);
      });
    });
  }

  // The warps that split the depth take turns at each share of the lines, in a fixed order.
  JAXRNN_DEVICE void join(const Sums& sums) const {
    const uint32_t first = sum_address(team_, team_.lane % 4 * 2, first_column() + team_.lane / 4);
    for_indices<kDepthWarps>([&](auto turn) {
      wait_at_barrier(0, kThreads);
      for_each<kDepthWarps>([&](int share) {
        if ((share + team_.warp) % kDepthWarps != turn.value) return;
        for_each<kFragments>([&](int f) { add(first + 16 * f * 4, sums[f], share, turn.value); });
      });
    });
  }

  JAXRNN_DEVICE void add(uint32_t first, const float (&sums)[kSets][4], int share,
                         bool begun) const {
    constexpr int kPitch = T::layout().sums_pitch(), kCount = 4 * kSets / kDepthWarps;
    const auto address = [&](int n) {
      return first + ((n / 4 * 8 + n % 2) * kPitch + n / 2 % 2 * 8) * 4;
    };
    uint32_t before[kCount];
    for_each<kCount>([&](int i) {
      if (begun) before[i] = load_shared<uint32_t>(address(share * kCount + i));
    });
    for_each<kCount>([&](int i) {
      const int n = share * kCount + i;
      const float own = unscale_ * sums[n / 4][n % 4];
      store_shared(address(n), __float_as_uint(begun ? __uint_as_float(before[i]) + own : own));
    });
  }

  JAXRNN_DEVICE float weight_unscale() const {
    if (!T::kScaled) return 1;
    const Packet* words = survey_words<T>(team_.call, team_.group);
    return reinterpret_cast<const SurveyWord*>(words)[team_.rank].unscale();
  }

  const T& team_;
  StreamRing<T> ring_;
  const float unscale_ = weight_unscale();
};

}  // namespace jaxrnn::gpu
