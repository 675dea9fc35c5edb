// A cluster's backward product, which is that of the packet kernels.
#pragma once

#include "gpu/tensor/packet/sum_receiver.cuh"

namespace jaxrnn::gpu {

template <class T>
class Scatter {
 public:
  JAXRNN_DEVICE explicit Scatter(const T& team) : writer_(team), receiver_(team), product_(team) {}

  JAXRNN_DEVICE void give(Turn turn, const float (&given)[T::kWidth][T::kGates]) {
    writer_.put(turn, given);
    multiply(turn);
  }
  // All that a warp does whose row the tile lacks.
  JAXRNN_DEVICE void multiply(Turn turn) { product_.run(turn, 0); }

  template <class Meanwhile>
  JAXRNN_DEVICE void take(Turn turn, float (&taken)[T::kWidth][1], Meanwhile meanwhile) {
    meanwhile();
    float sums[T::kWidth];
    receiver_.total(turn, sums);
    for_each<T::kWidth>([&](int i) { taken[i][0] = sums[i]; });
  }
  JAXRNN_DEVICE void rearm(Turn turn) const { receiver_.rearm(turn); }

 private:
  const GradientWriter<T> writer_;
  SumReceiver<T> receiver_;
  BackwardProduct<T> product_;
};

}  // namespace jaxrnn::gpu
