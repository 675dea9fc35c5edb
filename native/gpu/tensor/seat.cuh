// A cell thread's units and row of one tile, as the arrays that are used outside the loop see them.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// It is made anew where it is needed, so that the loop keeps no registers for it.
template <class T>
class Seat {
 public:
  JAXRNN_DEVICE Seat(const T& team, int tile)
      : call_(team.call),
        place_(team.call, team.blocks),
        unit_(place_.rank * T::kUnits + team.local_unit),
        row_(place_.first_row + tile * team.rows + team.tile_row),
        has_row(team.tile_row < team.rows && row_ < call_.problem.batch),
        occupied(has_row && unit_ < call_.problem.hidden) {}

  JAXRNN_DEVICE Row row() const {
    return {call_.problem, call_.arrays.lengths, place_.group, row_};
  }

  // The row's start, and this thread's unit i, in a float array of shape [V, D, B, blocks, H].
  JAXRNN_DEVICE float* row_in(const void* array, int blocks = 1) const {
    const Problem& p = call_.problem;
    return static_cast<float*>(const_cast<void*>(array)) +
           (place_.group * p.batch + row_) * blocks * p.hidden;
  }
  JAXRNN_DEVICE float* unit_in(const void* array, int i, int blocks = 1) const {
    return row_in(array, blocks) + unit_ + i * T::kUnitStep;
  }

  // Calls `visit(i)` for those of the thread's units that exist.
  template <class Visit>
  JAXRNN_DEVICE void for_units(Visit visit) const {
    for_each<T::kWidth>([&](int i) {
      if (has_row && unit_ + i * T::kUnitStep < call_.problem.hidden) visit(i);
    });
  }

  using States = State<float>[T::kWidth];
  JAXRNN_DEVICE void load_state(const void* h, const void* c, States& states) const {
    for_each<T::kWidth>([&](int i) { states[i] = {}; });
    for_units([&](int i) { states[i] = {h ? *unit_in(h, i) : 0, c ? *unit_in(c, i) : 0}; });
  }
  JAXRNN_DEVICE void store_state(void* h, void* c, const States& states) const {
    for_units([&](int i) {
      *unit_in(h, i) = states[i].h;
      if (T::Cell::kHasC) *unit_in(c, i) = states[i].c;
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
  const Launch<typename T::Arrays>& call_;
  const BlockPlace place_;
  const int unit_, row_;

 public:
  const bool has_row, occupied;
};

}  // namespace jaxrnn::gpu
