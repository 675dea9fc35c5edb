// What the time loops need from an instruction set. Only kernels/ is compiled for more than one.
#pragma once

#include <cstdint>

#include "plan/problem.h"
#include "program/operations.h"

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
  // One or two rows then take the columns from last to first, with the same result. Steps
  // alternate, so that each begins with the weights that the one before left in the cache.
  bool descending = false;
};

// A program's operations under their own numbers, and then the interpreter's. Some do more here:
//
//   kAdd, kMultiply           take up to three and four operands, from left to right
//   the four activations      take the sum of up to three operands
//   kComplement, kTanhSlope   give the sigmoid or the tanh, and their own value second
#define JAXRNN_CODE(code, name, operands) code,
// clang-format off
enum class Op : uint16_t {
  JAXRNN_OPERATIONS(JAXRNN_CODE, JAXRNN_CODE)
  kCopy,
  kMultiplyAdd,  // the last operand plus the product of the two or three before it
  kMultiplyTwice,  // gives the product as its second value too
  kWiden,        // from real
  kNarrow,       // to real
  kFromByte,
  kPrefetch,
};
// clang-format on
#undef JAXRNN_CODE

struct Instruction {
  Op op;
  uint16_t count;          // of `in`
  uint16_t out[2], in[4];  // indices of Operands
};

// The numbers of one block, with room for whole vectors.
struct Operand {
  char* data;
  int64_t fetch;  // for kPrefetch: the bytes of a unit
};

// Some bytes of each of several rows of an array. In a block they follow one another.
struct Pieces {
  char* origin;
  const int64_t* rows;  // piece i is at origin + rows[i] · stride
  int64_t stride, count, bytes;
};

// The kernels for one dtype.
struct Kernels {
  int64_t lanes;          // acc values in a vector
  int64_t slab_depth;     // a product runs through the depth in slabs this deep
  int64_t panel_columns;  // and through the columns in panels this wide

  // These lay out a real matrix, or its transpose, as the weights of `multiply`.
  void (*pack)(const Matrix&, void* packed);
  void (*pack_transposed)(const Matrix&, void* packed);
  // Writes the transpose of a real matrix as acc values.
  void (*transpose)(const Matrix&, void* out, int64_t out_stride);
  // A row's result does not depend on `rows` or on its place among them.
  void (*multiply)(const Product&, int rows);
  // Only those panels of one row's result, with the same bits.
  void (*multiply_panels)(const Product&, int64_t first, int64_t end);
  // For real weights as they came, and a padded result.
  void (*multiply_unpacked)(const Product&, int rows);
  // Rounds a padded row of acc values to real's precision.
  void (*round)(const void* in, int64_t count, void* out);
  // Runs the instructions in turn, each over so many units, at least one.
  void (*interpret)(const Instruction*, int64_t count, const Operand*, int64_t units);
  // The sum, or else the largest, of at least one acc value of a padded row.
  void (*reduce)(bool sum, const void* in, int64_t count, void* out);
  void (*gather)(const Pieces&, char* block);
  void (*scatter)(const Pieces&, char* block);
};

struct KernelTable {
  Kernels dtypes[4];  // indexed by Dtype
};

}  // namespace jaxrnn::cpu
