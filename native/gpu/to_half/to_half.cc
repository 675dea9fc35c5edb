#include "gpu/to_half/to_half.h"

#include <algorithm>

#include "plan/problem.h"

namespace jaxrnn::gpu {

Failure launch_to_half(const Module& module, const ToHalf& a, Stream stream) {
  const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  const bool aligned =
      (bits(a.input) | bits(a.factors) | 2 * bits(a.output) | 4 * a.width) % 16 == 0;
  const int64_t packs = a.width / (aligned ? 4 : 1);
  // Fewer than eight threads would not read whole lines.
  ToHalfCall call{a, 8};
  while (call.row_threads < kMostRowThreads && call.row_threads * kHeldPacks < packs)
    call.row_threads *= 2;
  const int threads = std::max(call.row_threads, 128);
  const int64_t blocks = ceil_div(a.sets * a.rows, threads / call.row_threads);
  if (std::max(blocks, 2 * packs) > INT32_MAX) return "the array is too large";
  return launch_kernel(module, aligned ? "to_half_4" : "to_half_1",
                       {blocks, threads, threads / 32 * int{sizeof(uint32_t)}}, stream, &call);
}

}  // namespace jaxrnn::gpu
