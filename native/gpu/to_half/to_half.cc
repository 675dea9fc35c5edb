#include "gpu/to_half/to_half.h"

#include <algorithm>

#include "program/sizes.h"

namespace jaxrnn::gpu {

constexpr int64_t kLargestSize =
    INT32_MAX / 2;  // the kernels count, and give strides in bytes, in 32 bits

Failure launch_to_half(const Module& module, const ToHalf& a, Stream stream) {
  const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  const uintptr_t read = bits(a.input) | bits(a.exponents) | bits(a.floors),
                  written = bits(a.output.values) | bits(a.balanced.values);
  const bool aligned = (read | 2 * written | 4 * a.width) % 16 == 0;
  const int64_t packs = a.width / (aligned ? 4 : 1);
  ToHalfCall call{a, kLineNumbers / (aligned ? 4 : 1)};
  while (call.row_threads < kMostRowThreads && call.row_threads * kHeldPacks < packs)
    call.row_threads *= 2;
  const int threads = std::max(call.row_threads, 128);
  const int64_t blocks = ceil_div(a.sets * a.rows, threads / call.row_threads);
  if (std::max(blocks, packs) > kLargestSize) return "the array is too large";
  constexpr const char* kNames[][2] = {{"weights_to_half_1", "weights_to_half_4"},
                                       {"inputs_to_half_1", "inputs_to_half_4"},
                                       {"gradient_to_half_1", "gradient_to_half_4"}};
  return launch_kernel(module, kNames[static_cast<int>(a.factor)][aligned],
                       {blocks, threads, kRowSharedBytes}, stream, &call);
}

Failure launch_finish(const Module& module, const Finish& f, Stream stream) {
  // With no exponents for its columns the product is x·W, of which a block seldom has anything to
  // do. Few blocks then end the launch soon. Otherwise many small ones keep the memory busy.
  const int64_t wanted = f.b.exponents ? 8192 : 256;
  const int64_t bands = f.sets * f.directions * ceil_div(f.a.count, kTile);
  const int64_t shares =
      std::min(ceil_div(wanted, bands), ceil_div(f.b.count, kTile * kTilesAtOnce));
  if (std::max({bands * shares, f.directions * f.padded_rows, f.directions * f.padded_columns,
                f.directions * f.depth}) > kLargestSize)
    return "the product is too large";
  const FinishCall call{f, static_cast<int>(ceil_div(f.a.count, kTile)), static_cast<int>(shares)};
  return launch_kernel(module, "finish_product",
                       {bands * shares, 32 * kFinishWarps, kFinishSharedBytes}, stream, &call);
}

}  // namespace jaxrnn::gpu
