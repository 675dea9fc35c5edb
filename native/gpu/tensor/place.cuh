// A cell thread's units and row of one tile, as the arrays that are used outside the loop see them.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// It is made anew where it is needed, so that the loop keeps no registers for it.
template <class T>
class ThreadPlace {
 public:
  JAXRNN_DEVICE ThreadPlace(const T& team, int tile)
      : call_(team.call),
        block_(team.call, T::blocks, T::kOrdered, T::layout().grid()),
        unit_(block_.rank * T::kUnits + team.local_unit),
        row_(block_.first_row + tile * team.rows + team.tile_row),
        has_row(team.tile_row < team.rows && row_ < call_.problem.batch),
        occupied(has_row && unit_ < T::hidden) {
    if (has_row) row_ = team.row_at(block_.group, row_);
  }

  JAXRNN_DEVICE Row row() const {
    return {call_.problem, call_.arrays.lengths, block_.group, row_};
  }

  // The row's start, and this thread's unit i, in a float array of shape [V, D, B, blocks, H].
  JAXRNN_DEVICE float* row_in(const void* array, int blocks = 1) const {
    return static_cast<float*>(const_cast<void*>(array)) +
           (block_.group * call_.problem.batch + row_) * blocks * T::hidden;
  }
  JAXRNN_DEVICE float* unit_in(const void* array, int i, int blocks = 1) const {
    return row_in(array, blocks) + unit_ + i * T::kUnitStep;
  }

  // Calls `visit(i)` for those of the thread's units that exist.
  template <class Visit>
  JAXRNN_DEVICE void for_units(Visit visit) const {
    for_each<T::kWidth>([&](int i) {
      if (has_row && unit_ + i * T::kUnitStep < T::hidden) visit(i);
    });
  }

  using States = float[T::kWidth][T::kStates];
  JAXRNN_DEVICE void load_states(States& states) const {
    for_each<T::kStates>([&](int s) {
      for_each<T::kWidth>([&](int i) { states[i][s] = 0; });
      const void* initial = call_.arrays.initial[s];
      if (initial) for_units([&](int i) { states[i][s] = *unit_in(initial, i); });
    });
  }
  JAXRNN_DEVICE void store_states(const States& states) const {
    for_units([&](int i) {
      for_each<T::kStates>([&](int s) { *unit_in(call_.arrays.final[s], i) = states[i][s]; });
    });
  }

  // Calls `clear(position)` for each position past the row's length.
  template <class Clear>
  JAXRNN_DEVICE void for_padding(Clear clear) const {
    const Row r = row();
#pragma unroll 1
    for (int64_t t = r.length; t < call_.problem.steps; ++t)
      clear(static_cast<uint32_t>(r.position(t)));
  }

 private:
  const TensorLaunch& call_;
  const BlockPlace block_;
  const int unit_;
  int row_;

 public:
  const bool has_row, occupied;
};

}  // namespace jaxrnn::gpu
