// Where a tile's rows, and a cell thread's units of one, lie in the arrays.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// One batch row as a thread walks it. A thread with no row or no unit has length 0.
struct Cursor {
  uint32_t start;  // the position of step 0
  uint32_t length;

  JAXRNN_DEVICE bool runs(uint32_t step) const { return step < length; }
};

// From one step's position to the next. It wraps around going backwards.
template <class T>
JAXRNN_DEVICE uint32_t stride_of(const T& team) {
  const Row row(team.call.problem, nullptr, team.group, 0);
  return static_cast<uint32_t>(row.reversed ? -row.stride : row.stride);
}

// Zeros for a unit past H.
template <class T, int kRoom>
JAXRNN_DEVICE void load_vectors(const T& team, int unit, float (&vectors)[kRoom]) {
  constexpr int kVectors = T::Cell::sizes().vectors;
  const float* source = static_cast<const float*>(team.call.arrays.vectors);
  for_each<kVectors>([&](int k) {
    vectors[k] =
        unit < T::hidden ? source[(int64_t{team.group} * kVectors + k) * T::hidden + unit] : 0;
  });
}

// One row of one tile. It is made anew where it is needed, so the loop keeps no registers for it.
template <class T>
class TileRow {
 public:
  JAXRNN_DEVICE TileRow(const T& team, int tile, int row)
      : call_(team.call),
        block_(team.call, T::blocks, T::kOrdered, T::layout().grid()),
        runs_(takes_weights(team)),
        row_(block_.first_row + tile * call_.plan.rows + row),
        exists(row < call_.plan.rows && row_ < call_.problem.batch) {
    if constexpr (T::kOrdered) {
      if (exists) row_ = team.row_at(block_.group, row_);
    }
  }

  JAXRNN_DEVICE Row row() const {
    return {call_.problem, call_.arrays.lengths, block_.group, row_};
  }
  JAXRNN_DEVICE Cursor cursor() const {
    if (!exists) return {0, 0};
    return {static_cast<uint32_t>(row().position(0)),
            runs_ ? static_cast<uint32_t>(row().length) : 0};
  }
  // One thread calls this for each row that exists, with the count of the steps that it has run.
  JAXRNN_DEVICE void hand_over(uint32_t steps) const {
    if constexpr (T::kScaled) {
      const int left = static_cast<int>(row().length - steps);
      call_.arrays.unfinished[1 + block_.group * call_.problem.batch + row_] = left;
      if (left) call_.arrays.unfinished[0] = 1;
    }
  }
  // Its start in a float array of shape [V, D, B, blocks, H].
  JAXRNN_DEVICE float* in(const void* array, int blocks = 1) const {
    return static_cast<float*>(const_cast<void*>(array)) +
           (block_.group * call_.problem.batch + row_) * blocks * T::hidden;
  }

 protected:
  const TensorLaunch& call_;
  const BlockPlace block_;
  const bool runs_;
  int row_;

 public:
  const bool exists;
};

template <class T>
class ThreadPlace : public TileRow<T> {
 public:
  using TileRow<T>::exists, TileRow<T>::row;

  JAXRNN_DEVICE ThreadPlace(const T& team, int tile)
      : TileRow<T>(team, tile, team.tile_row),
        unit_(T::unit_of(this->block_.rank, team.local_unit)),
        occupied(exists && unit_ < T::hidden) {}

  // This thread's unit i in such an array.
  JAXRNN_DEVICE float* unit_in(const void* array, int i, int blocks = 1) const {
    return this->in(array, blocks) + unit_ + i * T::kUnitStep;
  }

  // Calls `visit(i)` for those of the thread's units that exist.
  template <class Visit>
  JAXRNN_DEVICE void for_units(Visit visit) const {
    for_each<T::kWidth>([&](int i) {
      if (exists && unit_ + i * T::kUnitStep < T::hidden) visit(i);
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
  using TileRow<T>::call_;
  const int unit_;

 public:
  const bool occupied;
};

}  // namespace jaxrnn::gpu
