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
  kWeights,   // W, a row for each feature. It gives `floors`. For the gradient of x, it takes the
              // `exponents` that the gates' gradient has for its columns.
  kInputs,    // x, for x·W. It takes W's `exponents` and `floors`, and gives `scales`.
  kGradient,  // of the gates. It gives exponents `of_columns` too.
};

struct ToHalf {
  Factor factor;
  int64_t sets, rows, width, padded_rows, padded_width;
  const float* input;  // [sets, rows, width]
  // [sets, width], of the product's other operand. The input is multiplied by 2 to these.
  const int32_t* exponents;
  // [sets, width]: the least magnitude in each row of W's float16, or -1 if one is blurred.
  const float* floors;
  void* output;      // float16 [sets, padded_rows, padded_width], with zeros as its padding
  int32_t* of_rows;  // [sets, rows]: the exponents
  // [sets, width], from -126 to 0. The gradient is divided by 2 to these, which brings each
  // column's largest number within kFaintBinades of the matrix's. Ordinary columns have 0.
  int32_t* of_columns;
  // [sets, rows]: W's `floors`, or x's `scales`. A row of x·W is the float16 product times its
  // scale. Where the scale is no float32 or digits are in doubt, it is 1 and the row has an
  // exponent. All other rows have kNoExponent, so that `finish_product` does not read them.
  float* summary;
};

// How many packs of a row one thread keeps in registers. The gates' gradient has long rows.
constexpr int held_packs(Factor factor) { return factor == Factor::kGradient ? 8 : 4; }
constexpr int kLineNumbers = 32;  // the float32s of a cache line
constexpr int kMostRowThreads = 256;
constexpr int kRowSharedBytes = 2 * kMostRowThreads / 32 * sizeof(int32_t);  // for two reductions

// A column this far below the others is still multiplied only once. Lifting it no further spares
// the rows in which it is not faint, because the other columns have vanished there.
constexpr int kFaintBinades = 8;
constexpr int kSurveyingWarps = 32, kSurveyingSharedBytes = kSurveyingWarps * 33 * sizeof(float);

struct ToHalfCall {
  ToHalf arrays;
  int row_threads;  // a power of two that divides the block
};

// x or h, for the gradient of its weights. Its rows take the exponents of the gates' gradient.
struct ColumnsToHalf {
  int64_t sets, rows, directions, features, padded_features;
  const float* input;      // [sets, rows, directions, features]
  const int32_t* of_rows;  // [sets, rows]. The input is multiplied by 2 to these.
  void* output;  // float16 [sets, rows, directions, padded_features], with zeros as its padding
  int32_t* of_columns;  // [sets, directions, features]: the exponents
  int32_t* terms;       // likewise: how many of a column's products are not zero
  int32_t* notes;       // [sets, kMostStretches, 2, directions, features], as scratch memory
};

constexpr int kMostStretches = 64, kStretchWarps = 8;
constexpr int kStretchRows = 64;  // that a block reads at once
constexpr int kStretchSharedBytes = 2 * kStretchWarps * 32 * 4 * sizeof(int32_t);

struct ColumnsCall {
  ColumnsToHalf arrays;
  int groups;     // of 32 packs, in a padded row
  int stretches;  // of rows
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
constexpr int kTile = 32, kMostTiles = 6, kFinishWarps = 8;
constexpr int kFinishSharedBytes = kFinishWarps * (kTile * kTile + 2) * sizeof(float);

struct FinishCall {
  Finish arrays;
  int bands;   // of one matrix
  int shares;  // the blocks of one band
  int tiles;   // that a block takes at once
};

}  // namespace jaxrnn::gpu
