// The argument of the kernels that turn float32 rows into float16, each under a power of two.
#pragma once

#include <cstdint>

namespace jaxrnn::gpu {

constexpr int kHeldPacks = 8;  // of a row, that one thread keeps in registers
constexpr int kMostRowThreads = 256;

// input · factors ≈ output · scales. A row's largest finite number comes to lie in [2^14, 2^15),
// unless its scale would then be no normal number.
struct ToHalf {
  int64_t sets, rows, width;
  const float* input;    // [sets, rows, width]
  const float* factors;  // [sets, width]; null: ones
  void* output;          // float16 [sets, rows, width]
  float* scales;         // [sets, rows]
};

struct ToHalfCall {
  ToHalf arrays;
  int row_threads;  // a power of two that divides the block
};

}  // namespace jaxrnn::gpu
