// Stops a row before the forward pass multiplies a float32 operand that float16 cannot hold.
//
// All blocks of a team must stop the row at the same step, and none has the whole operand in its
// cells. So a thread whose number would lose its digits sends NaN in its place. That spoils
// every product of the row, and of no other row, and each thread that receives it stops: it keeps
// the states from before the step, and stores nothing more. The backup goes on from there
// (plan/hand_over.h). A row whose operand really is not finite goes the same way.
//
// For example, the state of a GRU with no bias and no input shrinks in every step. Once all of some
// warp's units are under 2^-27, the backup runs the rest of that row.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

template <class T>
class RangeWatch {
 public:
  static constexpr bool kExists = stops_rows(T::layout());

  // `lanes` are those that have units of this thread's row, in its run of 32.
  JAXRNN_DEVICE RangeWatch(const T& team, uint32_t lanes)
      : mixes_(T::kBounded ? team.mixing <= (kAligned ? Mixing::kBlocks : Mixing::kDense)
                           : team.mixing == Mixing::kBlocks),
        mixed_with_(pinned(mixes_ ? lanes : 0)) {}

  // Takes kCount neighbouring units, already under the row's scale, and puts NaN in the place
  // of one that would lose its digits. A small number does no harm if the weights mix it with a
  // large one. The whole warp must call this.
  template <int kCount>
  JAXRNN_DEVICE void check(float* operand) const {
    if (!active()) return;
    bool small = false, large = false;
    for_each<kCount>([&](int i) {
      const bool holds = ::fabsf(operand[i]) >= kFloor;
      small |= (operand[i] != 0) & !holds, large |= holds;
    });
    const bool harmless = __ballot_sync(kAllLanes, large) & mixed_with_;
    const bool too_large = !T::kBounded && ::fabsf(operand[0]) >= kLargestOperand;
    if ((small & !harmless) | too_large) operand[0] = __uint_as_float(~0u);
  }

  JAXRNN_DEVICE bool stops(float product) const {
    return active() && !(::fabsf(product) < __uint_as_float(kInfinite));
  }

 private:
  // float16 has all its digits from 2^-14 up, and for 28 binades.
  static constexpr float kFloor = T::kBounded ? 0x1p-13f : 0x1p-16f;
  static constexpr bool kAligned = 32 % T::kUnits == 0 || T::kUnits % 32 == 0;

  JAXRNN_DEVICE bool active() const { return T::kBounded || (kExists && mixes_); }

  const bool mixes_;  // whether the weights mix the units within each run of 32, and need a watch
  const uint32_t mixed_with_;
};

// The mask of the aligned run of kLanes lanes that this thread is in.
template <int kLanes>
JAXRNN_DEVICE uint32_t run_of_lanes() {
  return kAllLanes >> (32 - kLanes) << threadIdx.x % 32 / kLanes * kLanes;
}

}  // namespace jaxrnn::gpu
