// The kernels before and after a float32 product that runs in float16. See call.h.
#pragma once

#include "gpu/to_half/columns.cuh"
#include "gpu/to_half/faint_columns.cuh"
#include "gpu/to_half/finish.cuh"
#include "gpu/to_half/rows.cuh"

namespace jaxrnn::gpu {

// How many blocks share a multiprocessor: as many as leave each enough registers.
constexpr int row_blocks(Factor factor, int count) {
  return count == 1 ? 5 : factor == Factor::kWeights ? 4 : 3;
}

#define JAXRNN_TO_HALF_KERNEL(name, factor, count)                                         \
  extern "C" __global__ void __launch_bounds__(kMostRowThreads, row_blocks(factor, count)) \
      name##_to_half_##count(const __grid_constant__ ToHalfCall call) {                    \
    RowConverter<factor, count>(call.arrays, call.row_threads).run();                      \
  }
JAXRNN_TO_HALF_KERNEL(weights, Factor::kWeights, 1)
JAXRNN_TO_HALF_KERNEL(weights, Factor::kWeights, 4)
JAXRNN_TO_HALF_KERNEL(inputs, Factor::kInputs, 1)
JAXRNN_TO_HALF_KERNEL(inputs, Factor::kInputs, 4)
JAXRNN_TO_HALF_KERNEL(gradient, Factor::kGradient, 1)
JAXRNN_TO_HALF_KERNEL(gradient, Factor::kGradient, 4)

extern "C" __global__ void __launch_bounds__(32 * kSurveyingWarps, 1)
    survey_columns(const __grid_constant__ ToHalfCall call) {
  ColumnSurvey(call.arrays).run();
}

#define JAXRNN_COLUMNS_KERNEL(stage, count)                                 \
  extern "C" __global__ void __launch_bounds__(32 * kStretchWarps, 2)       \
      stage##_stretches_##count(const __grid_constant__ ColumnsCall call) { \
    ColumnConverter<count>(call).stage();                                   \
  }
JAXRNN_COLUMNS_KERNEL(measure, 1)
JAXRNN_COLUMNS_KERNEL(measure, 4)
JAXRNN_COLUMNS_KERNEL(convert, 1)
JAXRNN_COLUMNS_KERNEL(convert, 4)

// Outside Hopper, three blocks would leave it too few registers.
extern "C" __global__ void __launch_bounds__(32 * kFinishWarps, JAXRNN_PTX_ARCH == 900 ? 3 : 2)
    finish_product(const __grid_constant__ FinishCall call) {
  finish_band(call);
}

}  // namespace jaxrnn::gpu
