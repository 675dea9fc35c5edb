// What the time loops need from an instruction set. Only kernels/ is compiled for more than one.
#pragma once

#include <cstdint>
#include <tuple>

#include "plan/problem.h"

namespace jaxrnn::cpu {

// out = in · weights, or out += in · weights, where `in` and `out` are fields of row records.
struct Product {
  const void* weights;
  int64_t depth, columns;  // of the weights
  const void* in;
  void* out;       // written up to the end of its padding
  int64_t stride;  // bytes from one record to the next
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

// The kernels for one cell and one dtype.
struct Kernels {
  // Lays out a real [depth, columns] matrix for `multiply`, from itself or from its transpose.
  void (*pack)(const void* matrix, int64_t depth, int64_t columns, void* packed);
  void (*pack_transposed)(const void* transpose, int64_t depth, int64_t columns, void* packed);
  // A row's result does not depend on `rows` or on its place among them.
  void (*multiply)(const Product&, int rows);
  void (*multiply_unpacked)(const Product&, int rows);
  // Rounds a field of acc values to real's precision.
  void (*round)(const void* in, int64_t count, void* out);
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
