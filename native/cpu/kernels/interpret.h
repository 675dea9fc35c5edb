// The instructions of a routine, each as a loop over a block of vectors.
//
// The lanes past the last unit hold values that mean nothing, and never reach another lane.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/activations.h"
#include "cpu/kernels/logarithm.h"
#include "cpu/kernels/simd.h"
#include "plan/cpu_plan.h"

namespace jaxrnn::cpu::JAXRNN_ISA {

template <class Real>
void round_values(const void* in, int64_t count, void* out) {
  using Acc = typename Real::Acc;
  for (int64_t j = 0; j < count; j += Real::kLanes) {
    store<Acc>(out, j, Real::widen(Real::narrow(load<Acc>(in, j))));
  }
}

template <class Acc>
void reduce(bool sum, const void* in, int64_t count, void* out) {
  using T = typename Acc::Scalar;
  const auto by = [&](T none, auto join) JAXRNN_INLINE_LAMBDA {
    auto parts = splat<typename Acc::Vector>(none);
    int64_t j = 0;
    for (; j + Acc::kLanes <= count; j += Acc::kLanes) parts = join(parts, load<Acc>(in, j));
    T lanes[Acc::kLanes];
    __builtin_memcpy(lanes, &parts, sizeof lanes);
    for (int i = 0; j + i < count; ++i) lanes[i] = join(lanes[i], static_cast<const T*>(in)[j + i]);
    JAXRNN_UNROLL for (int half = Acc::kLanes / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) lanes[i] = join(lanes[i], lanes[i + half]);
    }
    *static_cast<T*>(out) = lanes[0];
  };
  if (sum) return by(0, [](auto a, auto b) JAXRNN_INLINE_LAMBDA { return a + b; });
  by(-__builtin_inff(), [](auto a, auto b) JAXRNN_INLINE_LAMBDA {
    return a != a ? a : a > b ? a : b;
  });
}

// Copies in moves of the largest size that fits, the last of which may overlap the one before.
template <bool kGather, int kMove = kVectorBytes>
void copy_pieces(const Pieces& pieces, char* block) {
  if constexpr (kMove > 1) {
    if (pieces.bytes < kMove) return copy_pieces<kGather, kMove / 2>(pieces, block);
  }
  typedef char Move __attribute__((vector_size(kMove), aligned(1), may_alias));
  const Pieces p = pieces;
  const int64_t last = p.bytes - kMove;
  for (int64_t i = 0; i < p.count; ++i, block += p.bytes) {
    char* piece = p.origin + p.rows[i] * p.stride;
    char *to = kGather ? block : piece, *from = kGather ? piece : block;
    for (int64_t j = 0; j < last; j += kMove) {
      *reinterpret_cast<Move*>(to + j) = *reinterpret_cast<Move*>(from + j);
    }
    *reinterpret_cast<Move*>(to + last) = *reinterpret_cast<Move*>(from + last);
  }
}

// One instruction on one block.
template <class Acc>
struct Loop {
  using T = typename Acc::Scalar;
  using V = typename Acc::Vector;

  const Instruction& instruction;
  const Operand* operands;
  int64_t units;

  JAXRNN_INLINE char* in(int i) const { return operands[instruction.in[i]].data; }
  JAXRNN_INLINE char* out(int i) const { return operands[instruction.out[i]].data; }

  // `f` takes kCount vectors, and gives a vector or a Sloped.
  template <int kCount, class From = Acc, class To = Acc, class F>
  JAXRNN_INLINE void map(F f) const {
    const char* from[kCount];
    JAXRNN_UNROLL for (int i = 0; i < kCount; ++i) from[i] = in(i);
    char *const to = out(0), *const second = out(1);
    const int64_t end = units;
    int64_t j = 0;
    do {
      V x[kCount];
      JAXRNN_UNROLL for (int i = 0; i < kCount; ++i) x[i] = load<From>(from[i], j);
      const auto y = f(x);
      if constexpr (sizeof y == sizeof(V)) {
        store<To>(to, j, y);
      } else {
        store<To>(to, j, y.value);
        store<To>(second, j, y.slope);
      }
    } while ((j += Acc::kLanes) < end);
  }

  // `f` takes the sum of the operands.
  template <class F>
  JAXRNN_INLINE void map_sum(F f) const {
    if (instruction.count == 1) return map<1>([f](V* x) JAXRNN_INLINE_LAMBDA { return f(x[0]); });
    if (instruction.count == 2)
      return map<2>([f](V* x) JAXRNN_INLINE_LAMBDA { return f(x[0] + x[1]); });
    map<3>([f](V* x) JAXRNN_INLINE_LAMBDA { return f(x[0] + x[1] + x[2]); });
  }

  // For a function of <math.h>, in its two precisions.
  template <int kCount, class Single, class Double>
  JAXRNN_INLINE void map_lanes(Single single, Double twice) const {
    const T *a = reinterpret_cast<T*>(in(0)), *b = reinterpret_cast<T*>(in(kCount - 1));
    T* to = reinterpret_cast<T*>(out(0));
    for (int64_t j = 0; j < units; ++j) {
      if constexpr (sizeof(T) == 4) {
        to[j] = single(a[j], b[j]);
      } else {
        to[j] = twice(a[j], b[j]);
      }
    }
  }
};

#define JAXRNN_MAP(count, value) \
  return loop.template map<count>([=](V* x) JAXRNN_INLINE_LAMBDA { return value; })
#define JAXRNN_MAP_SUM(value) return loop.map_sum([](V x) JAXRNN_INLINE_LAMBDA { return value; })
#define JAXRNN_CALL_1(function) [](auto a, auto) { return function(a); }
#define JAXRNN_CALL_2(function) [](auto a, auto b) { return function(a, b); }
#define JAXRNN_LANES(code, function, count)                                             \
  case Op::code:                                                                        \
    return loop.template map_lanes<count>(JAXRNN_CALL_##count(__builtin_##function##f), \
                                          JAXRNN_CALL_##count(__builtin_##function));

// The bits of `after_one` exceed those of 1 by the last bit that is kept.
template <class V>
JAXRNN_INLINE V shortened(V value, V after_one) {
  using Bits = decltype(bits_of(value));
  const Bits bits = Bits(value), last = Bits(after_one) - Bits(V{} + 1), half = last >> 1;
  const V rounded = V(((bits & last) == 0 ? bits + half - 1 : bits + half) & -last);
  return value == value ? rounded : value;
}

// The functions that few cells use stay out of the main loop, and leave it the registers.
template <class Acc>
__attribute__((noinline)) void call_library(const Loop<Acc> loop) {
  using V = typename Acc::Vector;
  const Op op = loop.instruction.op;
  if (op == Op::kShorten) JAXRNN_MAP(2, shortened(x[0], x[1]));
  if (op == Op::kExp) JAXRNN_MAP(1, Activations<Acc>::exp(x[0]));
  if (op == Op::kExpm1) JAXRNN_MAP(1, Activations<Acc>::expm1(x[0]));
  if (op == Op::kLog) JAXRNN_MAP(1, Logarithm<Acc>::log(x[0]));
  if (op == Op::kLog1p) JAXRNN_MAP(1, Logarithm<Acc>::log1p(x[0]));
  if constexpr (sizeof(typename Acc::Scalar) == 4) {
    if (op == Op::kErf) JAXRNN_MAP(1, erf(x[0]));
  }
  switch (op) {
    JAXRNN_LANES(kSqrt, sqrt, 1)
    JAXRNN_LIBRARY(JAXRNN_LANES)
    default:
      return;
  }
}

template <class Real>
JAXRNN_INLINE void execute(const Loop<typename Real::Acc>& loop) {
  using Acc = typename Real::Acc;
  using V = typename Acc::Vector;
  using M = Activations<Acc>;
  const V no{}, yes = no + 1;
  const auto same = [](V* x) JAXRNN_INLINE_LAMBDA { return x[0]; };
  const auto twice = [](V x) JAXRNN_INLINE_LAMBDA { return Sloped<V>{x, x}; };
  const int count = loop.instruction.count;
  // clang-format off
  switch (loop.instruction.op) {
    case Op::kLess:       JAXRNN_MAP(2, x[0] < x[1] ? yes : no);
    case Op::kLessEqual:  JAXRNN_MAP(2, x[0] <= x[1] ? yes : no);
    case Op::kEqual:      JAXRNN_MAP(2, x[0] == x[1] ? yes : no);
    case Op::kNot:        JAXRNN_MAP(1, x[0] == 0 ? yes : no);
    case Op::kAnd:        JAXRNN_MAP(2, x[0] == 0 ? no : x[1] == 0 ? no : yes);
    case Op::kOr:         JAXRNN_MAP(2, x[0] != 0 ? yes : x[1] != 0 ? yes : no);
    case Op::kSubtract:   JAXRNN_MAP(2, x[0] - x[1]);
    case Op::kDivide:     JAXRNN_MAP(2, x[0] / x[1]);
    case Op::kNegate:     JAXRNN_MAP(1, -x[0]);
    case Op::kAbs:        JAXRNN_MAP(1, magnitude(x[0]));
    case Op::kMin:        JAXRNN_MAP(2, x[0] != x[0] ? x[0] : x[0] < x[1] ? x[0] : x[1]);
    case Op::kMax:        JAXRNN_MAP(2, x[0] != x[0] ? x[0] : x[0] > x[1] ? x[0] : x[1]);
    case Op::kSelect:     JAXRNN_MAP(3, x[0] != 0 ? x[1] : x[2]);
    case Op::kSigmoid:    JAXRNN_MAP_SUM(M::sigmoid(x));
    case Op::kComplement: JAXRNN_MAP_SUM(M::sigmoid_and_complement(x));
    case Op::kTanh:       JAXRNN_MAP_SUM(M::tanh(x));
    case Op::kTanhSlope:  JAXRNN_MAP_SUM(M::tanh_and_slope(x));
    case Op::kCopy:       JAXRNN_MAP(1, x[0]);
    case Op::kWiden:      return loop.template map<1, Real>(same);
    case Op::kNarrow:     return loop.template map<1, Acc, Real>(same);
    case Op::kFromByte:   return loop.template map<1, Truth<Acc>>(same);
    case Op::kAdd:
      if (count == 2) JAXRNN_MAP(2, x[0] + x[1]);
      JAXRNN_MAP(3, x[0] + x[1] + x[2]);
    case Op::kMultiply:
      if (count == 2) JAXRNN_MAP(2, x[0] * x[1]);
      if (count == 3) JAXRNN_MAP(3, x[0] * x[1] * x[2]);
      JAXRNN_MAP(4, x[0] * x[1] * x[2] * x[3]);
    case Op::kMultiplyTwice:
      if (count == 2) JAXRNN_MAP(2, twice(x[0] * x[1]));
      if (count == 3) JAXRNN_MAP(3, twice(x[0] * x[1] * x[2]));
      JAXRNN_MAP(4, twice(x[0] * x[1] * x[2] * x[3]));
    case Op::kMultiplyAdd:
      if (count == 3) JAXRNN_MAP(3, x[0] * x[1] + x[2]);
      JAXRNN_MAP(4, x[0] * x[1] * x[2] + x[3]);
    case Op::kPrefetch: {
      const Operand upcoming = loop.operands[loop.instruction.in[0]];
      for (int64_t i = 0; i < loop.units * upcoming.fetch; i += kCacheLine)
        __builtin_prefetch(upcoming.data + i);
      return;
    }
    default: return call_library(loop);
  }
  // clang-format on
}

#undef JAXRNN_LANES
#undef JAXRNN_CALL_2
#undef JAXRNN_CALL_1
#undef JAXRNN_MAP_SUM
#undef JAXRNN_MAP

template <class Real>
void interpret(const Instruction* instructions, int64_t count, const Operand* operands,
               int64_t units) {
  for (int64_t i = 0; i < count; ++i) execute<Real>({instructions[i], operands, units});
}

}  // namespace jaxrnn::cpu::JAXRNN_ISA
