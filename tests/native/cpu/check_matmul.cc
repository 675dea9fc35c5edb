// The matrix product in every layout, against three float64 loops.
#include <cstdio>

#include "array.h"
#include "checks.h"
#include "cpu/instruction_sets.h"
#include "cpu/matmul.h"
#include "placement.h"

namespace jaxrnn {
namespace {

// Sets, directions, rows, columns and depth: on both sides of a tile, a band, a block and a slab.
constexpr int64_t kSizes[][5] = {{1, 1, 1, 1, 1},     {2, 2, 2, 70, 5},   {2, 3, 19, 21, 17},
                                 {1, 1, 197, 131, 9}, {1, 2, 7, 33, 531}, {1, 1, 3, 1101, 6}};

Array expected_product(const cpu::MatmulShape& s, const Array& a, const Array& b) {
  Array out(Dtype::kFloat64, s.sets * s.directions * s.rows * s.columns);
  for (int64_t group = 0; group < s.sets * s.directions; ++group) {
    const auto element = [&](const Array& m, bool by_depth, int64_t i, int64_t size, int64_t k) {
      const int64_t v = group / s.directions, d = group % s.directions;
      return by_depth ? m[((v * s.depth + k) * s.directions + d) * size + i]
                      : m[((v * size + i) * s.directions + d) * s.depth + k];
    };
    for (int64_t i = 0; i < s.rows * s.columns; ++i) {
      double sum = 0;
      for (int64_t k = 0; k < s.depth; ++k) {
        sum += element(a, s.transposed_a, i / s.columns, s.rows, k) *
               element(b, !s.transposed_b, i % s.columns, s.columns, k);
      }
      out.set(group * s.rows * s.columns + i, sum);
    }
  }
  return out;
}

int check(const cpu::MatmulShape& s) {
  std::mt19937 random(1);
  const int64_t groups = s.sets * s.directions;
  Array a(s.dtype, groups * s.rows * s.depth, 1, random);
  Array b(s.dtype, groups * s.depth * s.columns, 1, random);
  const Array expected = expected_product(s, a, b);
  Memory host;
  SlicedMemory sliced(host);
  int failures = 0;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (!set.supported) continue;
    const auto run = [&](int threads, Memory& memory) {
      Array out(s.dtype, expected.size());
      const cpu::Matmul matmul(s, set.kernels(s.dtype), threads);
      void *left = memory.place_array(a), *right = memory.place_array(b),
           *product = memory.place_array(out);
      for (int64_t task = matmul.tasks(); task-- > 0;) matmul.run(left, right, product, task);
      memory.fetch();
      return out;
    };
    const Array out = run(1, host);
    const double error = relative_error(out, expected);
    const bool repeats = out.same_bits(run(7, sliced));
    if (error <= tolerance_of(s.dtype) && repeats) continue;
    ++failures;
    std::printf(
        "%s, dtype %d, %d by %d by %d, transposed %d and %d: the product has error %.2g%s\n",
        set.name, static_cast<int>(s.dtype), static_cast<int>(s.rows), static_cast<int>(s.depth),
        static_cast<int>(s.columns), s.transposed_a, s.transposed_b, error,
        repeats ? "" : ", and other bits from slices on seven threads");
  }
  return failures;
}

}  // namespace

int check_matmul() {
  int failures = 0;
  for (Dtype dtype : {Dtype::kFloat32, Dtype::kFloat64}) {
    for (const auto& [sets, directions, rows, columns, depth] : kSizes) {
      for (int layout = 0; layout < 4; ++layout) {
        failures +=
            check({sets, directions, rows, columns, depth, layout % 2 == 1, layout > 1, dtype});
      }
    }
  }
  return failures;
}

}  // namespace jaxrnn
