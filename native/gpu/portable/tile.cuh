// Which rows a block of the resident kernel takes, and which units each of its threads owns.
#pragma once

#include "gpu/vendor.h"
#include "plan/portable_launch.h"

namespace jaxrnn::gpu::portable {

struct Tile {
  int64_t group, first_row;
  int64_t steps = 0;  // of the longest row
  int rows;
  int member;  // this block's place in its team

  static __device__ __forceinline__ int64_t count(const Problem& p, const PortablePlan& plan) {
    return p.groups * ceil_div(p.batch, plan.rows);
  }

  __device__ __forceinline__ Tile(const Problem& p, const PortablePlan& plan, const Arrays& arrays,
                                  int64_t index) {
    const int64_t per_group = ceil_div(p.batch, plan.rows);
    group = index / per_group;
    first_row = index % per_group * plan.rows;
    rows = static_cast<int>(p.batch - first_row < plan.rows ? p.batch - first_row : plan.rows);
#pragma unroll 1
    for (int r = 0; r < rows; ++r) {
      const int64_t length = Row(p, arrays, group, first_row + r).length;
      if (length > steps) steps = length;
    }
    member = blockIdx.x % plan.team;
  }
};

// The nth of a thread's places in the block's [row, unit].
struct Place {
  int tile_row, local;  // `local` counts the block's own units
  int unit;
  bool owner;  // false in the padding, past the last row or the last unit

  __device__ __forceinline__ Place(const Problem& p, const PortablePlan& plan, const Tile& tile,
                                   int nth) {
    const unsigned index = threadIdx.x + nth * kPortableThreads;
    tile_row = precomputed(index / plan.units);
    local = precomputed(index % plan.units);
    unit = tile.member * plan.units + local;
    owner = tile_row < tile.rows && unit < p.hidden;
  }
};

}  // namespace jaxrnn::gpu::portable
