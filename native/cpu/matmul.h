// The matrix products around the time loop, in float32 or float64, as independent tasks.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"

namespace jaxrnn::cpu {

// out = a · b, for each of V sets and D directions.
struct MatmulShape {
  int64_t sets, directions, rows, columns, depth;
  bool transposed_a;  // a is [V, depth, D, rows], not [V, rows, D, depth]
  bool transposed_b;  // b is [V, columns, D, depth], not [V, depth, D, columns]
  Dtype dtype;        // out is [V, D, rows, columns]

  // A rough time on one thread.
  double nanoseconds() const { return 0.025 * sets * directions * rows * columns * depth; }
};

class Matmul {
 public:
  // Cuts the result into blocks for that many threads. No size may be 0.
  Matmul(const MatmulShape& shape, const Kernels& kernels, int64_t threads);

  int64_t tasks() const { return s_.sets * s_.directions * row_blocks_ * column_blocks_; }

  // Tasks may run in any order, or at once. The result does not depend on how it was cut.
  void run(const void* a, const void* b, void* out, int64_t task) const;

 private:
  MatmulShape s_;
  const Kernels& kernels_;
  int64_t row_blocks_, column_blocks_;
};

}  // namespace jaxrnn::cpu
