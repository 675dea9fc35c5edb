// Finds patterns of zeros that keep units apart and that neighbouring weights do not show.
// survey.cuh counts the rest.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

template <class T>
class ZeroPatterns {
  using Cell = typename T::Cell;

 public:
  JAXRNN_DEVICE ZeroPatterns(const TensorLaunch& call, int64_t group)
      : call_(call), group_(group) {}

  // A *dead end* is a number of the operand that reaches next to no other unit, such as a counter
  // that feeds only itself. If it is large it sets the scale, and yet hides no error in the
  // results. This looks at the numbers `first`, `first + stride`, and so on.
  JAXRNN_DEVICE bool has_dead_end(int first, int stride) const {
    bool found = false;
    for_indices<Cell::sizes().products>([&](auto product) {
      constexpr ProductShape kShape = Cell::product(decltype(product)::value);
      constexpr int kRows = kShape.rows(T::hidden), kUnits = kShape.units(T::hidden);
#pragma unroll 1
      for (int n = first; n < kShape.gates * (T::kBackward ? kUnits : kRows); n += stride) {
        found |= is_dead_end<T::kBackward ? kRows : kUnits>(n / kShape.gates,
                                                            kShape.first_gate + n % kShape.gates);
      }
    });
    return found;
  }

  // Whether the zeros lie as dropout would leave them. The whole warp must call it.
  //
  // It draws rectangles of two rows and two columns. If a share z of the weights are zeros by
  // chance, 4z(1 - z)³ of the rectangles have exactly one zero at their corners. Between heads none
  // has, in whatever order the units are: if a feeds c and d, and b feeds c, then b feeds d too.
  JAXRNN_DEVICE bool zeros_are_random() const {
    bool random = true;
    for_indices<Cell::sizes().products>(
        [&](auto product) { random &= rectangles_are_random<decltype(product)::value>(); });
    return random;
  }

 private:
  static constexpr uint32_t kRectangles = 1024;
  static constexpr int kFewestReached = 4;

  struct Count {
    int zeros = 0, others = 0;
  };

  JAXRNN_DEVICE void add(Count& count, int from, int gate, int to) const {
    const auto weight = find_weight<Cell, float>(call_.arrays, T::hidden, group_, from, gate, to);
    const bool zero =
        magnitude(from_bits<float>(load_bits_if<float>(weight.exists, weight.address))) == 0;
    count.zeros += weight.exists && zero, count.others += !zero;
  }

  template <int kProduct>
  JAXRNN_DEVICE bool rectangles_are_random() const {
    constexpr ProductShape kShape = Cell::product(kProduct);
    constexpr int kRows = kShape.rows(T::hidden), kUnits = kShape.units(T::hidden);
    int rectangles = 0, zeros = 0, with_one_zero = 0;
#pragma unroll 4
    for (uint32_t n = threadIdx.x % 32 + 1; n <= kRectangles; n += 32) {
      // The multipliers are the fractions of √2, √3, √5, √7 and √11.
      const auto draw = [&](uint32_t multiplier, int count) {
        return int(uint64_t{n * multiplier} * count >> 32);
      };
      const int from[] = {draw(0x6a09e667, kRows), draw(0xbb67ae85, kRows)},
                to[] = {draw(0x3c6ef372, kUnits), draw(0xa54ff53a, kUnits)},
                gate = kShape.first_gate + draw(0x510e527f, kShape.gates);
      Count corners;
      for_each<4>([&](int i) { add(corners, from[i / 2], gate, to[i % 2]); });
      if (from[0] == from[1] || to[0] == to[1]) continue;
      ++rectangles, zeros += corners.zeros, with_one_zero += corners.zeros == 1;
    }
    const auto total = [](int count) { return float(__reduce_add_sync(kAllLanes, count)); };
    const float all = total(rectangles), z = total(zeros) / ::fmaxf(4 * all, 1),
                expected = all * 4 * z * (1 - z) * (1 - z) * (1 - z),
                miss = expected - total(with_one_zero);
    return miss <= 2 || miss * miss <= 16 * expected;  // four standard deviations
  }

  // It starts with the nearest units, which share a head with this one. So one turn is the rule.
  template <int kReachable>
  JAXRNN_DEVICE bool is_dead_end(int unit, int gate) const {
    Count count;
#pragma unroll 1
    for (int k = 1; k < 2 * kReachable && count.others < kFewestReached; k += kFewestReached) {
      for_each<kFewestReached>([&](int i) {
        const int other = unit % kReachable ^ (k + i);
        T::kBackward ? add(count, other, gate, unit) : add(count, unit, gate, other);
      });
    }
    return count.zeros > 0 && count.others < kFewestReached;
  }

  const TensorLaunch& call_;
  const int64_t group_;
};

}  // namespace jaxrnn::gpu
