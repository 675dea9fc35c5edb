// Fills in a RowOrder. The lengths alone decide it, so the bits of a call repeat.
#pragma once

#include "gpu/tensor/numbers.cuh"
#include "plan/tensor_launch.h"

namespace jaxrnn::gpu {

template <class V>
JAXRNN_DEVICE V sum_of_lanes(V value) {
  for_each<5>([&](int i) { value += __shfl_xor_sync(kAllLanes, value, 1 << i); });
  return value;
}

// A row's place is the count of those that come before it. That takes quadratic time, so a very
// wide batch is ordered in windows.
JAXRNN_DEVICE void place_row(const TensorLaunch& call, int index) {
  constexpr int kMostInWindow = 4096;
  const int batch = call.problem.batch, steps = call.problem.steps, row = index % batch;
  const int32_t* lengths = call.arrays.lengths + (index - row);
  const int window = ceil_div(batch, ceil_div(batch, kMostInWindow));
  const int first = row - row % window, count = min(window, batch - first);
  const int own = clamped(lengths[row], steps);
  int before = 0;
#pragma unroll 8
  for (int i = threadIdx.x % 32; i < count; i += 32) {
    const int other = clamped(lengths[first + i], steps);
    before += other > own || (other == own && first + i < row);
  }
  before = sum_of_lanes(before);
  if (threadIdx.x % 32 == 0) call.order.rows[index - row + first + before] = row;
}

JAXRNN_DEVICE void choose_plan(const TensorLaunch& call, int rows) {
  const int steps = call.problem.steps;
  uint32_t longest = 0, total = 0;  // the planner keeps all positions under 2³¹
#pragma unroll 8
  for (int i = threadIdx.x; i < rows; i += 32) {
    const uint32_t length = clamped(call.arrays.lengths[i], steps);
    longest = max(longest, length), total += length;
  }
  const float most = largest_of_lanes<32>(longest), mean = 1.f * sum_of_lanes(total) / rows;
  const RowOrder& order = call.order;
  if (threadIdx.x == 0)
    *order.choice = order.paces[1].at(most, mean) < order.paces[0].at(most, mean);
}

JAXRNN_DEVICE void order_rows(const TensorLaunch& call) {
  const Problem& p = call.problem;
  const int rows = p.groups / p.directions * p.batch,
            index = blockIdx.x * (RowOrder::kThreads / 32) + threadIdx.x / 32;
  if (index < rows) place_row(call, index);
  if (index == 0 && call.order.choice) choose_plan(call, rows);
}

#if JAXRNN_ORDERED
extern "C" __global__ __launch_bounds__(RowOrder::kThreads, 1) void tensor_order(
    const __grid_constant__ TensorLaunch call) {
  order_rows(call);
}
#endif

}  // namespace jaxrnn::gpu
