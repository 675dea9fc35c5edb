// Every operation that a program may hold. Python takes their numbers from this list, and exported
// programs store them, so a new operation goes at the end.
#pragma once

// X(code, name, operands). Every value is a number of the type acc. A truth value is 1 or 0, and
// anything but 0 counts as true.
//
// A leaf takes no operands. Its fields say what it reads.
#define JAXRNN_LEAVES(X)                                          \
  X(kConstant, "constant", 0) /* `number` */                      \
  X(kInput, "input", 0)       /* block b of input sequence a */   \
  X(kVector, "vector", 0)     /* vector a */                      \
  X(kState, "state", 0)       /* state a, as the step finds it */ \
  X(kProduct, "product", 0)   /* forward, gate a; backward, the gradient of operand a */

// Over all H units of the row, each of which gets the result.
#define JAXRNN_REDUCTIONS(X) \
  X(kSum, "sum", 1)          \
  X(kLargest, "largest", 1) /* NaN if any is */

// These give truth values.
#define JAXRNN_PREDICATES(X)     \
  X(kLess, "less", 2)            \
  X(kLessEqual, "less_equal", 2) \
  X(kEqual, "equal", 2)          \
  X(kNot, "not", 1)              \
  X(kAnd, "and", 2)              \
  X(kOr, "or", 2)

// Each back end has its own fast form of these.
#define JAXRNN_ARITHMETIC(X)                                                 \
  X(kAdd, "add", 2)                                                          \
  X(kSubtract, "subtract", 2)                                                \
  X(kMultiply, "multiply", 2)                                                \
  X(kDivide, "divide", 2)                                                    \
  X(kNegate, "negate", 1)                                                    \
  X(kAbs, "abs", 1)                                                          \
  X(kMin, "min", 2)       /* NaN if either is */                             \
  X(kMax, "max", 2)       /* likewise */                                     \
  X(kSelect, "select", 3) /* a ? b : c */                                    \
  X(kSigmoid, "sigmoid", 1)                                                  \
  X(kComplement, "complement", 1) /* 1 - sigmoid(a), with no cancellation */ \
  X(kTanh, "tanh", 1)                                                        \
  X(kTanhSlope, "tanh_slope", 1) /* 1 - tanh(a)^2, with no cancellation */   \
  X(kExp, "exp", 1)                                                          \
  X(kSqrt, "sqrt", 1)

// X(code, function, operands): functions of C's <math.h>. A new one is a line at the end.
//
// Stored programs fix the place of one OTHER operation among them: `a` with a shorter mantissa,
// rounded to the nearest even, where `b` is the next such number after 1.
#define JAXRNN_FUNCTIONS(X, OTHER) \
  X(kLog, log, 1)                  \
  X(kLog1p, log1p, 1)              \
  X(kExpm1, expm1, 1)              \
  X(kExp2, exp2, 1)                \
  X(kPow, pow, 2)                  \
  X(kCbrt, cbrt, 1)                \
  X(kSin, sin, 1)                  \
  X(kCos, cos, 1)                  \
  X(kTan, tan, 1)                  \
  X(kAsin, asin, 1)                \
  X(kAcos, acos, 1)                \
  X(kAtan, atan, 1)                \
  X(kAtan2, atan2, 2)              \
  X(kSinh, sinh, 1)                \
  X(kCosh, cosh, 1)                \
  X(kAsinh, asinh, 1)              \
  X(kAcosh, acosh, 1)              \
  X(kAtanh, atanh, 1)              \
  X(kErf, erf, 1)                  \
  X(kErfc, erfc, 1)                \
  X(kFloor, floor, 1)              \
  X(kCeil, ceil, 1)                \
  X(kRint, rint, 1)                \
  X(kRound, round, 1)              \
  X(kFmod, fmod, 2)                \
  X(kCopysign, copysign, 2)        \
  OTHER(kShorten, "shorten", 2)

#define JAXRNN_SKIP(code, name, operands)
#define JAXRNN_LIBRARY(X) JAXRNN_FUNCTIONS(X, JAXRNN_SKIP)

namespace jaxrnn {

// "largest_of_few" is "largest" with two promises: the result lies among the first kFewUnits units,
// and only those use it. A kernel may then skip the exchange between its warps.
#define JAXRNN_OPERATIONS(X, FUNCTION) \
  JAXRNN_LEAVES(X)                     \
  JAXRNN_REDUCTIONS(X)                 \
  JAXRNN_PREDICATES(X)                 \
  JAXRNN_ARITHMETIC(X) JAXRNN_FUNCTIONS(FUNCTION, X) X(kLargestOfFew, "largest_of_few", 1)

#define JAXRNN_CODE(code, name, operands) code,
enum class Code { JAXRNN_OPERATIONS(JAXRNN_CODE, JAXRNN_CODE) };
#undef JAXRNN_CODE

struct CodeInfo {
  const char* name;
  int operands;
};

#define JAXRNN_NAMED(code, name, operands) {name, operands},
#define JAXRNN_FUNCTION(code, function, operands) {#function, operands},
inline constexpr CodeInfo kCodes[] = {JAXRNN_OPERATIONS(JAXRNN_NAMED, JAXRNN_FUNCTION)};
#undef JAXRNN_FUNCTION
#undef JAXRNN_NAMED

constexpr const CodeInfo& info(Code code) { return kCodes[static_cast<int>(code)]; }
constexpr bool is_reduction(Code code) {
  return code == Code::kSum || code == Code::kLargest || code == Code::kLargestOfFew;
}
constexpr bool is_predicate(Code code) { return code >= Code::kLess && code < Code::kAdd; }
constexpr bool is_library(Code code) { return code >= Code::kLog && code < Code::kShorten; }

}  // namespace jaxrnn
