// The arguments of the kernels before and after a float32 product that runs in float16.
//
// A number x stands as a float16 x̂ and an integer exponent e, with x ≈ x̂ · 2^e. Numbers share
// exponents, which are chosen so that the largest finite x̂ of each row lies in [2^14, 2^15).
// Down to 2^-14, x̂ has the 11 bits that TF32 would have. A smaller one is *blurred*: it is off by
// up to 2^-24. It never becomes zero, so an infinity that meets it still gives an infinity.
//
// A blurred factor therefore adds at most 2^-24 · 2^15 to the error of a sum of products. TF32's
// own bound is 2^-10 of each term. So a sum of n terms is as good as TF32's if it, or any one of
// its terms, is at least 2n. `finish_product` computes every other element again, in TF32.
// jaxrnn/_dense/half_matmul.py puts these kernels together.
#pragma once

#include <cstdint>

namespace jaxrnn::gpu {

// The exponent of a row that has only zeros, infinities and NaN, or that needs no finishing.
constexpr int32_t kNoExponent = -4096;

// What is converted, and so which of a ToHalf's optional arrays are there.
enum class Factor {
  kWeights,   // W, a row for each feature. It gives `floors`.
  kInputs,    // x, for x·W. It takes W's `exponents` and `floors`, and gives `scales`.
  kGradient,  // of the gates. It takes the `exponents` of its columns, and gives a `balanced` copy.
};

struct HalfRows {
  void* values;        // float16 [sets, rows, width]
  int32_t* exponents;  // [sets, rows]
};

struct ToHalf {
  Factor factor;
  int64_t sets, rows, width;
  const float* input;  // [sets, rows, width]
  // [sets, width]. x, or the balanced gradient, is multiplied by 2 to these. The latter's are from
  // 0 to 127, and must not make it overflow.
  const int32_t* exponents;
  // [sets, width]: the least magnitude in each row of W's float16, or -1 if one is blurred.
  const float* floors;
  HalfRows output, balanced;
  // [sets, rows]: W's `floors`, or x's `scales`. A row of x·W is the float16 product times its
  // scale. Where the scale is no float32 or digits are in doubt, it is 1 and the row has an
  // exponent. All other rows have kNoExponent, so that `finish_product` does not read them.
  float* summary;
};

constexpr int kHeldPacks = 8;     // of a row, that one thread keeps in registers
constexpr int kLineNumbers = 32;  // the float32s of a cache line
constexpr int kMostRowThreads = 256;
constexpr int kRowSharedBytes = 2 * kMostRowThreads / 32 * sizeof(int32_t);  // for two reductions

struct ToHalfCall {
  ToHalf arrays;
  int row_threads;  // a power of two that divides the block
};

// A float32 operand of a product. Its *lines* are the rows of the left one, or the columns of the
// right one.
struct Lines {
  const float* values;  // [sets, depth, directions, count] if `across`, else [sets, count, ...]
  bool across;
  int64_t count;
  const int32_t* exponents;  // [sets, directions, count]; null: zeros
};

// result = product · 2^(the row's exponent + the column's), or else a · b.
struct Finish {
  int64_t sets, directions, depth;
  Lines a, b;
  const int32_t* terms;  // [sets, directions, rows]: how many are not zero; null: `depth`
  const float* product;  // [sets, directions, padded_rows, padded_columns]
  int64_t padded_rows, padded_columns;
  float* result;  // [sets, directions, rows, columns]; may be `product`
};

// A block takes a *band* of rows, a few square tiles at a time.
constexpr int kTile = 32, kTilesAtOnce = 4, kFinishWarps = 8;
constexpr int kFinishSharedBytes = kFinishWarps * (kTile * kTile + 2) * sizeof(float);

struct FinishCall {
  Finish arrays;
  int bands;   // of one matrix
  int shares;  // the blocks of one band
};

}  // namespace jaxrnn::gpu
