// Stops a row before the forward pass multiplies a float32 operand that float16 cannot hold.
//
// All blocks of a team must stop the row at the same step, and none has the whole operand in its
// cells. So a thread whose number would lose its digits sends NaN in its place. That reaches every
// product of the row, and of no other row, and each thread that receives it stops: it keeps the
// states from before the step, and stores nothing more. The portable kernel goes on from there
// (plan/hand_over.h). A row whose operand really is NaN goes the same way.
//
// For example, a GRU with no bias and no input shrinks by half in each step. After about 27 steps,
// all of some warp's units are under 2^-27, and the rest of that row runs in true float32.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

template <class T>
class RangeWatch {
 public:
  // An operand with a bound has one scale for the whole row. One in packets has a scale for each
  // part, but they share one in the product, which matters only between blocks of weights.
  static constexpr bool kExists = T::kBounded || (T::layout().packet_scales() && T::kPhases == 1);

  // `neighbours` are the lanes that have units of the same row, in the same run of 32.
  JAXRNN_DEVICE RangeWatch(const T& team, uint32_t neighbours) {
    constexpr bool kAligned = 32 % T::kUnits == 0 || T::kUnits % 32 == 0;
    const bool mixed = team.mixing <= (kAligned ? Mixing::kBlocks : Mixing::kDense);
    witnesses_ = (T::kBounded ? mixed : team.mixing == Mixing::kBlocks) ? neighbours : 0;
  }

  // Takes neighbouring units, already under the row's scale. The whole warp must call it. A small
  // number does no harm if the weights mix it with a neighbour that is not small.
  template <int kCount>
  JAXRNN_DEVICE void check(float* operand) const {
    if (!active()) return;
    uint32_t largest = 0, smallest = ~0u;  // less one, so that zeros are not the smallest
    for_each<kCount>([&](int i) {
      largest = max(largest, magnitude(operand[i]));
      smallest = min(smallest, magnitude(operand[i]) - 1);
    });
    const bool drowned = __ballot_sync(kAllLanes, largest >= kFloor) & witnesses_;
    if ((smallest < kFloor - 1 && !drowned) || (!T::kBounded && largest >= kCeiling))
      operand[0] = __uint_as_float(~0u);
  }

  JAXRNN_DEVICE bool stops(float product) const {
    return active() && magnitude(product) >= kInfinite;
  }

 private:
  // float16 has all its digits from 2^-14 up, and for 28 binades.
  static constexpr uint32_t kFloor = (127 - (T::kBounded ? 13 : 16)) << 23, kCeiling = (127 + 12)
                                                                                       << 23;

  JAXRNN_DEVICE bool active() const { return T::kBounded || (kExists && witnesses_); }

  uint32_t witnesses_;
};

// The mask of the aligned run of kLanes lanes that this thread is in.
template <int kLanes>
JAXRNN_DEVICE uint32_t run_of_lanes() {
  return kAllLanes >> (32 - kLanes) << threadIdx.x % 32 / kLanes * kLanes;
}

}  // namespace jaxrnn::gpu
