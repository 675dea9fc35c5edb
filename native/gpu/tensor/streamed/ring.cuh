// The ring in shared memory through which the stages of a slab and of its operand pass.
//
// Stage s takes slot s % kSlots. Even rounds go up the depth and odd ones down, so each begins with
// the weights that the one before left in the ring, and goes on with those that it left in L2.
#pragma once

#include "gpu/tensor/streamed/copies.cuh"

namespace jaxrnn::gpu {

// The whole block calls each of these, and the warps that copy with kCopies.
template <class T>
class StreamRing {
  static constexpr uint32_t kSlots = T::kSlots;

 public:
  JAXRNN_DEVICE StreamRing(const T& team, uint32_t round)
      : shared_(team.shared),
        operand_(team, round),
        weights_(team),
        first_round_(round == 0),
        step_(round % 2 ? -1 : 1),
        coming_(round % 2 ? Slab<T>::kStages - 1 : 0),
        slot_(coming_ % kSlots) {}

  // Makes the round's first stage current.
  template <bool kCopies>
  JAXRNN_DEVICE void start() {
    if constexpr (kCopies) {
#pragma unroll 1
      for (uint32_t n = 0; n < kSlots; ++n) fill(first_round_), move_on();
      await_copy_groups<kSlots - 1>();
    }
    wait_at_barrier(0, kThreads);
  }

  JAXRNN_DEVICE uint32_t weights() const { return current<WeightCopies<T>>(); }
  JAXRNN_DEVICE uint32_t operand() const { return current<OperandCopies<T>>(); }

  // Gives up the current stage, and makes the next one current.
  template <bool kCopies>
  JAXRNN_DEVICE void advance() {
    if (kCopies) await_copy_groups<kSlots - 2>();
    wait_at_barrier(0, kThreads);
    if (kCopies) fill(true);
    move_on();
  }

 private:
  template <class Copies>
  JAXRNN_DEVICE uint32_t current() const {
    return shared_ + Copies::kFirstSlot + slot_ * Copies::kBytes;
  }

  // Starts the coming stage's copies into the current slot. Past either end there are none.
  JAXRNN_DEVICE void fill(bool with_weights) {
    operand_.start(coming_, slot_);
    if (with_weights) weights_.start(coming_, slot_);
    end_copy_group();
  }
  JAXRNN_DEVICE void move_on() {
    coming_ += step_, slot_ += step_;
    if (slot_ >= kSlots) slot_ -= step_ * kSlots;
  }

  const uint32_t shared_;
  const OperandCopies<T> operand_;
  const WeightCopies<T> weights_;
  const bool first_round_;
  const uint32_t step_;
  uint32_t coming_, slot_;
};

}  // namespace jaxrnn::gpu
