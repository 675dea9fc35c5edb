// What the time loops need from an instruction set. Only kernels/ is compiled for more than one.
#pragma once

#include <cstdint>
#include <tuple>

#include "plan/problem.h"

namespace jaxrnn::cpu {

// Row major. `stride` counts values from one row to the next.
struct Matrix {
  const void* data;
  int64_t rows, columns, stride;
};

// out = in · weights, or out += in · weights. `in` and `out` hold acc values.
struct Product {
  const void* weights;
  int64_t depth, columns;  // of the weights
  const void* in;
  void* out;
  int64_t in_stride, out_stride;  // in values
  bool padded;                    // whether `out` may be written up to a multiple of kWidestPanel
  bool accumulate;
};

// One step of one row. The pointers are to the fields of its record, as CpuLayout describes them.
struct RowStep {
  int64_t hidden;
  double clip;
  const void* vectors;  // the group's
  int64_t position;
  int64_t upcoming;  // the position that the next call will take, to prefetch
  void *h, *c, *product, *d_vectors;
  int64_t narrow;
};

// The kernels for one dtype that are the same for every cell.
struct ProductKernels {
  int64_t slab_depth;  // a product runs through the depth in slabs this deep

  // These lay out a real matrix, or its transpose, as the weights of `multiply`.
  void (*pack)(const Matrix&, void* packed);
  void (*pack_transposed)(const Matrix&, void* packed);
  // Writes the transpose of a real matrix as acc values.
  void (*transpose)(const Matrix&, void* out, int64_t out_stride);
  // A row's result does not depend on `rows` or on its place among them.
  void (*multiply)(const Product&, int rows);
  // For real weights as they came, and a padded result.
  void (*multiply_unpacked)(const Product&, int rows);
  // Rounds a padded row of acc values to real's precision.
  void (*round)(const void* in, int64_t count, void* out);
};

// The kernels for one cell and one dtype.
struct Kernels : ProductKernels {
  void (*forward)(const ForwardArrays&, const RowStep&);
  void (*backward)(const BackwardArrays&, const RowStep&);
};

struct KernelTable {
  struct {
    const char* name;
    Kernels dtypes[4];  // indexed by Dtype
  } cells[std::tuple_size_v<Cells>];
};

}  // namespace jaxrnn::cpu
