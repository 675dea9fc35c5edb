// Stops a row before the forward pass multiplies a float32 operand that float16 cannot hold.
//
// All blocks of a team must stop the row at the same step, and none has the whole operand in its
// cells. So a thread whose number would lose its digits sends NaN in its place. That reaches every
// product of the row, and of no other row, and each thread that receives it stops: it keeps the
// states from before the step, and stores nothing more. The portable kernel goes on from there
// (plan/hand_over.h). A row whose operand really is NaN goes the same way.
//
// For example, the state of a GRU with no bias and no input shrinks in every step. Once all of some
// warp's units are under 2^-27, the rest of that row runs in true float32.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

template <class T>
class RangeWatch {
 public:
  // An operand with a bound has one scale for the whole row. One in packets has a scale for each
  // part, but they share one in the product, which matters only between blocks of weights.
  static constexpr bool kExists = T::kBounded || (T::layout().packet_scales() && T::kPhases == 1);

  JAXRNN_DEVICE explicit RangeWatch(const T& team)
      : mixes_(T::kBounded ? team.mixing <= (kAligned ? Mixing::kBlocks : Mixing::kDense)
                           : team.mixing == Mixing::kBlocks) {}

  // What a warp knows of its operand, a bit for each lane.
  struct Votes {
    uint32_t small, large;

    // A small number does no harm if the weights mix it with a large one. `lanes` are those that
    // have units of one row, in one run of 32.
    JAXRNN_DEVICE bool lose_digits(uint32_t lanes) const {
      return small & lanes && !(large & lanes);
    }
  };

  // Takes kCount neighbouring units, already under the row's scale. The whole warp must call it.
  template <int kCount>
  JAXRNN_DEVICE Votes vote(const float* operand) const {
    bool small = false, large = false;
    for_each<kCount>([&](int i) {
      small |= operand[i] != 0 && ::fabsf(operand[i]) < kFloor;
      large |= ::fabsf(operand[i]) >= kFloor;
    });
    return {__ballot_sync(kAllLanes, small), __ballot_sync(kAllLanes, large && mixes_)};
  }

  // Votes, and puts NaN in the place of a number that would lose its digits.
  template <int kCount>
  JAXRNN_DEVICE void check(float* operand, uint32_t lanes) const {
    if (!active()) return;
    const bool too_large = !T::kBounded && ::fabsf(operand[0]) >= kLargestOperand;
    if (vote<kCount>(operand).lose_digits(lanes) | too_large) operand[0] = __uint_as_float(~0u);
  }

  JAXRNN_DEVICE bool stops(float product) const {
    return active() && magnitude(product) >= kInfinite;
  }

 private:
  // float16 has all its digits from 2^-14 up, and for 28 binades.
  static constexpr float kFloor = T::kBounded ? 0x1p-13f : 0x1p-16f;
  static constexpr bool kAligned = 32 % T::kUnits == 0 || T::kUnits % 32 == 0;

  JAXRNN_DEVICE bool active() const { return T::kBounded || (kExists && mixes_); }

  const bool mixes_;  // whether the weights mix the units within each run of 32, and need a watch
};

// The mask of the aligned run of kLanes lanes that this thread is in.
template <int kLanes>
JAXRNN_DEVICE uint32_t run_of_lanes() {
  return kAllLanes >> (32 - kLanes) << threadIdx.x % 32 / kLanes * kLanes;
}

}  // namespace jaxrnn::gpu
