#include "expansion.h"

#include <numeric>

#include "array.h"

namespace jaxrnn {
namespace {

struct Sizes {
  int groups, planes, sequences, rows, width, total;  // no sequences: every row is one
};

// Three levels of sums, rows wider than a tile or a strip, several chunks of starts, and nothing.
constexpr Sizes kSizes[] = {
    {1, 1, 0, 3, 1, 300000}, {2, 2, 5, 19, 8, 9000},   {1, 2, 0, 7, 3, 5000},
    {1, 1, 2, 3, 8200, 70},  {2, 1, 0, 9000, 1, 9000}, {1, 1, 70000, 40, 2, 900},
    {2, 1, 8, 30, 5, 63},    {1, 1, 2, 0, 2, 5},       {1, 1, 0, 4, 2, 0},
};

// Rows that aligned arrays would move 16 bytes at a time, with two levels of sums.
constexpr Sizes kWholeVectors = {2, 2, 5, 19, 8, 900};

std::mt19937 random_bits;

int draw(int least, int most) { return std::uniform_int_distribution(least, most)(random_bits); }

// The nearest float16, ties to even.
double round_to_half(double value) {
  int exponent;
  const double digits = std::ldexp(std::frexp(value, &exponent), 11);
  return std::ldexp(std::rint(digits), exponent - 11);
}

void check(Dtype dtype, const Sizes& s, Memory& memory, const Expander& run,
           std::vector<std::string>& faults) {
  const int count = s.sequences ? s.sequences : s.rows, planes = s.groups * s.planes;
  std::vector<int32_t> repeats(s.groups * count), offsets(s.groups * (count + 1));
  Array x(dtype, planes * s.rows * s.width), dy(dtype, planes * s.total * s.width);
  Array dx = x, y = dy;
  std::vector<double> sums(x.size());
  for (int64_t i = 0; i < x.size(); ++i) x.set(i, draw(1, 200));
  for (int64_t i = 0; i < y.size(); ++i) y.set(i, 0), dy.set(i, draw(-2, 2));

  for (int group = 0; group < s.groups; ++group) {
    int32_t *copies = &repeats[group * count], *cuts = &offsets[group * (count + 1)];
    std::generate_n(copies, count, [&] { return draw(-1, count > 1000 ? 2 : 80); });
    copies[draw(0, count - 1)] = draw(0, 2) ? draw(s.total / 8, s.total) : INT32_MAX;
    std::generate_n(cuts, count + 1, [&] { return draw(-1, s.rows + 1); });
    std::sort(cuts, cuts + count + 1);
    if (!s.sequences) std::iota(cuts, cuts + count + 1, 0);

    for (int i = 0, to = 0; i < count; ++i) {
      const int begin = std::clamp(cuts[i], 0, s.rows), end = std::clamp(cuts[i + 1], 0, s.rows);
      for (int64_t n = 0; n < int64_t{copies[i]} * (end - begin) && to < s.total; ++n, ++to) {
        for (int k = 0; k < s.planes * s.width; ++k) {
          const int plane = group * s.planes + k / s.width, row = begin + n % (end - begin);
          const int packed = (plane * s.rows + row) * s.width + k % s.width;
          const int expanded = (plane * s.total + to) * s.width + k % s.width;
          y.set(expanded, x[packed]);
          sums[packed] += dy[expanded];
        }
      }
    }
  }

  for (int64_t i = 0; i < dx.size(); ++i)
    dx.set(i, dtype == Dtype::kFloat16 ? round_to_half(sums[i]) : sums[i]);

  const auto place = [&](auto& v) {
    return static_cast<decltype(v.data())>(memory.place(v.data(), v.size() * sizeof(v[0])));
  };
  for (const bool gradient : {false, true}) {
    Array &input = gradient ? dy : x, &expected = gradient ? dx : y;
    if (!expected.size()) continue;
    Array output(dtype, expected.size());
    std::vector<int64_t> starts(offsets.size(), -1);
    Expansion e{s.groups,
                s.planes,
                count,
                s.rows,
                s.total,
                s.width * size_of(dtype),
                dtype,
                {memory.place_array(repeats), false},
                {s.sequences ? memory.place_array(offsets) : nullptr, false},
                memory.place_array(input),
                memory.place_array(output),
                place(starts),
                nullptr};
    std::vector<uint8_t> scratch(gpu_scratch_bytes(e, gradient), 0xff);
    e.scratch = place(scratch);
    run(e, gradient);
    memory.fetch();
    if (relative_error(output, expected) == 0) continue;
    faults.push_back(std::string(gradient ? "the gradient" : "the expansion") + " of " +
                     std::to_string(s.rows) + " rows of " + std::to_string(e.row_bytes) +
                     " bytes to " + std::to_string(s.total) + " rows");
  }
}

}  // namespace

std::vector<std::string> check_expansions(Dtype dtype, Memory& memory, const Expander& run) {
  random_bits.seed(static_cast<int>(dtype));
  std::vector<std::string> faults;
  for (const Sizes& sizes : kSizes) check(dtype, sizes, memory, run, faults);
  SlicedMemory sliced(memory);
  check(dtype, kWholeVectors, sliced, run, faults);
  return faults;
}

}  // namespace jaxrnn
