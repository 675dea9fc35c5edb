// The scale under which a row's bounded operand travels. Every block derives the same one.
#pragma once

#include "gpu/tensor/place.cuh"

namespace jaxrnn::gpu {

// The largest magnitude among every kLanes-th unit of the initial states that bound the operand.
// What is not finite stays so under any scale, and must not decide that of the rest.
template <int kLanes, class T>
JAXRNN_DEVICE uint32_t largest_initial(const T& team, const TileRow<T>& row, int first) {
  // A kernel with many long rows would otherwise wait tens of microseconds for these loads.
  constexpr int kLoadsAtOnce = T::layout().grid() && T::layout().rows() > 8 ? 16 : 4;
  uint32_t largest = 0;
  for_each<T::kStates>([&](int s) {
    const void* initial = team.call.arrays.initial[s];
    if (!(T::Cell::kBounding >> s & 1) || !initial || !row.exists) return;
    const float* states = row.in(initial);
#pragma unroll kLoadsAtOnce
    for (int u = first; u < T::hidden; u += kLanes) {
      const uint32_t size = magnitude(states[u]);
      largest = max(largest, size < kInfinite ? size : 0);
    }
  });
  return largest;
}

// Whether a row that starts under this scale runs at all. What a step adds to a far larger state
// would lose its digits beside it.
template <class Cell>
JAXRNN_DEVICE bool starts_in_range(Scale first) {
  return first.exponent() < Scale(magnitude(largest_initial_state<Cell>())).exponent();
}

template <class Cell>
JAXRNN_DEVICE Scale after_step(Scale scale, const Work<Cell>& work) {
  const Scale least(magnitude(Cell::bound()));
  return work.restart ? least : scale.at_least(least);
}

}  // namespace jaxrnn::gpu
