// Which cells of a tile a compute thread has.
#pragma once

#include "gpu/tensor/place.cuh"

namespace jaxrnn::gpu {

// A thread's cell i. With g = lane / 4 and c = lane % 4, the MMA leaves a thread the sums of its
// rows g and g + 8 in its columns 2c and 2c + 1. A tile of fewer than eight rows gives both columns
// to one row, so that all lanes have cells.
template <class T>
struct OwnCells {
  static constexpr bool kScatters = T::layout().scatters();
  static constexpr int kOwnRows = T::kRows == 8 && !kScatters ? 2 : 1;

  static JAXRNN_DEVICE int row_of_column(int column) {
    return T::kRows == 8 ? column : column / 2 % T::kRows;
  }
  static JAXRNN_DEVICE int row(const T& team, int i) {
    return kScatters ? team.tile_row : row_of_column(team.lane % 4 * 2 + i % kOwnRows);
  }
  // Forward, the lanes whose cell i is in the same row as that lane's.
  static JAXRNN_DEVICE uint32_t lanes_of_row(int lane) {
    return T::kBlock ? 0x55555555u << lane % 2 : 0x11111111u << lane % 4;
  }
  // In a lone block, whether it is in the MMA's row g + 8. In a cluster, that is another gate.
  static JAXRNN_DEVICE int lower(const T& team) { return team.lane / 2 % 2; }
  static JAXRNN_DEVICE int first_unit(const T& team) {
    return team.warp * T::layout().warp_units();
  }
  static JAXRNN_DEVICE int local_unit(const T& team, int i) {
    if (kScatters) return team.local_unit + i * T::kUnitStep;
    return first_unit(team) + (T::kBlock ? team.lane / 4 * 2 + lower(team) : team.lane / 4);
  }
};

}  // namespace jaxrnn::gpu
