#include "gpu/to_half/to_half.h"

#include <algorithm>

#include "program/sizes.h"

namespace jaxrnn::gpu {
namespace {

// The kernels count, and give strides in bytes, in 32 bits.
constexpr int64_t kLargestSize = INT32_MAX / 2;

uintptr_t bits(const void* address) { return reinterpret_cast<uintptr_t>(address); }

}  // namespace

Failure launch_to_half(const Module& module, const ToHalf& a, Stream stream) {
  const uintptr_t read = bits(a.input) | bits(a.exponents) | bits(a.floors) | bits(a.of_columns);
  const bool aligned = (read | 2 * bits(a.output) | 4 * (a.width | a.padded_width)) % 16 == 0;
  const int64_t packs = a.width / (aligned ? 4 : 1);
  ToHalfCall call{a, kLineNumbers / (aligned ? 4 : 1)};
  while (call.row_threads < kMostRowThreads && call.row_threads * held_packs(a.factor) < packs)
    call.row_threads *= 2;
  const int threads = std::max(call.row_threads, 128);
  const int64_t blocks = ceil_div(a.sets * a.padded_rows, threads / call.row_threads);
  if (a.sets * std::max(a.padded_rows, a.padded_width) > kLargestSize)
    return "the array is too large";
  if (a.factor == Factor::kGradient) {
    const Geometry columns{a.sets * ceil_div(a.width, 32), 32 * kSurveyingWarps,
                           kSurveyingSharedBytes};
    if (Failure failure = launch_kernel(module, "survey_columns", columns, stream, &call))
      return failure;
  }
  constexpr const char* kNames[][2] = {{"weights_to_half_1", "weights_to_half_4"},
                                       {"inputs_to_half_1", "inputs_to_half_4"},
                                       {"gradient_to_half_1", "gradient_to_half_4"}};
  return launch_kernel(module, kNames[static_cast<int>(a.factor)][aligned],
                       {blocks, threads, kRowSharedBytes}, stream, &call);
}

Failure launch_to_half(const Module& module, const ColumnsToHalf& a, Stream stream) {
  const uintptr_t words = bits(a.input) | bits(a.of_columns) | bits(a.terms) | bits(a.notes);
  const bool aligned =
      (words | 2 * bits(a.output) | 4 * (a.features | a.padded_features)) % 16 == 0;
  const int64_t width = a.directions * a.padded_features,
                groups = ceil_div(width, aligned ? 128 : 32);
  if (a.sets * std::max(a.rows, width) > kLargestSize) return "the array is too large";
  const int64_t stretches = std::min<int64_t>(
      {kMostStretches, ceil_div(a.rows, kStretchRows), ceil_div(1024, a.sets * groups)});
  const ColumnsCall call{a, static_cast<int>(groups), static_cast<int>(stretches)};
  const Geometry geometry{a.sets * stretches * groups, 32 * kStretchWarps, kStretchSharedBytes};
  for (const char* name : {aligned ? "measure_stretches_4" : "measure_stretches_1",
                           aligned ? "convert_stretches_4" : "convert_stretches_1"}) {
    if (Failure failure = launch_kernel(module, name, geometry, stream, &call)) return failure;
  }
  return {};
}

Failure launch_finish(const Module& module, const Finish& f, Stream stream) {
  // With no exponents for its columns the product is x·W, of which a block seldom has anything to
  // do. Few blocks then end the launch soon. Otherwise many small ones keep the memory busy.
  const int64_t wanted = f.b.exponents ? 8192 : 256;
  const int64_t bands = f.sets * f.directions * ceil_div(f.a.count, kTile);
  // A small product is spread over the whole card, in case its tiles must be multiplied. The
  // deeper it is, the longer a block would take for each.
  const int64_t blocks = std::max<int64_t>(384, f.depth / 16);
  const int tiles =
      std::min<int64_t>(kMostTiles, ceil_div(bands * ceil_div(f.b.count, kTile), blocks));
  const int64_t shares = std::min(ceil_div(wanted, bands), ceil_div(f.b.count, kTile * tiles));
  if (std::max({bands * shares, f.directions * f.padded_rows, f.directions * f.padded_columns,
                f.directions * f.depth}) > kLargestSize)
    return "the product is too large";
  const FinishCall call{f, static_cast<int>(ceil_div(f.a.count, kTile)), static_cast<int>(shares),
                        tiles};
  return launch_kernel(module, "finish_product",
                       {bands * shares, 32 * kFinishWarps, kFinishSharedBytes}, stream, &call);
}

}  // namespace jaxrnn::gpu
