// Finds the columns of the gates' gradient that are far smaller than the others, as a saturated
// gate's is, and gives each the exponent that makes up for it.
//
// A sample of rows nearly always proves that none of a block's 32 columns is so *faint*. Only
// otherwise does the block read every row, so what it says of a faint column is exact.
#pragma once

#include "gpu/to_half/exponents.cuh"

namespace jaxrnn::gpu {

class ColumnSurvey {
 public:
  JAXRNN_DEVICE explicit ColumnSurvey(const ToHalf& a)
      : a_(a),
        set_(blockIdx.x / ceil_div(a.width, 32)),
        column_(blockIdx.x % ceil_div(a.width, 32) * 32 + lane_) {}

  JAXRNN_DEVICE void run() const {
    // A sample overstates the gaps, and one that is a little too wide costs less than reading on.
    int exponent = 0;
    if (__any_sync(kAllLanes, exponent_by<true>() < -4)) exponent = exponent_by<false>();
    if (warp_ == 0 && column_ < a_.width) a_.of_columns[set_ * a_.width + column_] = exponent;
  }

 private:
  static constexpr int kSampledRows = 256, kRowsAtOnce = kSampledRows / kSurveyingWarps;

  // Stepping by the golden ratio covers a range evenly, whatever period the data has.
  static JAXRNN_DEVICE int spread(uint32_t n, int range) {
    return uint64_t{n * 0x9e3779b9u} * range >> 32;
  }

  // It is zero for a number that is not finite.
  JAXRNN_DEVICE float magnitude_at(int row, int column) const {
    const float size =
        fabsf(a_.input[(set_ * a_.rows + row) * a_.width + min(column, int(a_.width) - 1)]);
    return size <= kLargestFloat ? size : 0;
  }

  // Each row gives the block its own columns, and 32 others that stand for the whole matrix.
  template <bool kSample>
  JAXRNN_DEVICE int exponent_by() const {
    const int rows = a_.rows;
    float own = 0, overall = 0;
#pragma unroll 1
    for (int first = warp_; first < (kSample ? kSampledRows : rows); first += kSampledRows) {
      for_each<kRowsAtOnce>([&](int i) {
        const int n = first + i * kSurveyingWarps,
                  row = kSample ? spread(n, rows) : min(n, rows - 1);
        own = fmaxf(own, magnitude_at(row, column_));
        overall = fmaxf(overall, magnitude_at(row, spread(1u * n * n, a_.width) / 32 * 32 + lane_));
      });
    }
    float* const parts = static_cast<float*>(shared_memory());  // [warp][33]
    parts[warp_ * 33 + lane_] = own;
    overall = bits_as<float>(__reduce_max_sync(kAllLanes, bits_as<uint32_t>(overall)));
    if (lane_ == 0) parts[warp_ * 33 + 32] = overall;
    __syncthreads();
    for_each<kSurveyingWarps>([&](int warp) {
      own = fmaxf(own, parts[warp * 33 + lane_]), overall = fmaxf(overall, parts[warp * 33 + 32]);
    });
    __syncthreads();  // before the parts of all rows
    const int below = exponent_of(overall) - exponent_of(own);
    return own == 0 ? kNoExponent : -min(max(below - kFaintBinades, 0), 126);
  }

  const ToHalf& a_;
  const int lane_ = threadIdx.x % 32, warp_ = threadIdx.x / 32;
  const int64_t set_;
  const int column_;
};

}  // namespace jaxrnn::gpu
