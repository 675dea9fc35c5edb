// Runs sequence_expand and its gradient without XLA, on the CPU and on the emulated GPU, with any
// counts. Values are small whole numbers, so every order of summation gives the same result.
#include <cstdio>
#include <numeric>
#include <random>

#include "cpu/expand.h"
#include "gpu/expand/expand.h"

namespace {

using namespace jaxrnn;

struct Shape {
  int groups, planes, sequences, rows, width, total;  // no sequences: every row is one
};

// Three levels of sums, rows wider than a tile or a strip, several chunks of starts, and nothing.
constexpr Shape kShapes[] = {
    {1, 1, 0, 3, 1, 300000}, {2, 2, 5, 19, 8, 9000},   {1, 2, 0, 7, 3, 5000},
    {1, 1, 2, 3, 8200, 70},  {2, 1, 0, 9000, 1, 9000}, {1, 1, 70000, 40, 2, 900},
    {2, 1, 8, 30, 5, 63},    {1, 1, 2, 0, 2, 5},       {1, 1, 0, 4, 2, 0},
};

std::mt19937 random_bits;

int draw(int least, int most) { return std::uniform_int_distribution(least, most)(random_bits); }

bool run(const Expansion& e, bool gradient, bool on_gpu) {
  if (on_gpu) return !(gradient ? gpu::launch_sum_copies : gpu::launch_expand)(e, nullptr);
  cpu::find_starts(e);
  const cpu::ExpansionTasks tasks(e, gradient, 3);
  for (int64_t task = tasks.count(); task-- > 0;) tasks.run(task);
  return true;
}

// Returns how many results are wrong.
template <class Real>
int check(Dtype dtype, const Shape& s) {
  const int count = s.sequences ? s.sequences : s.rows, planes = s.groups * s.planes;
  std::vector<int32_t> repeats(s.groups * count), offsets(s.groups * (count + 1));
  std::vector<Real> x(planes * s.rows * s.width), dy(planes * s.total * s.width), y(dy.size());
  std::vector<double> sums(x.size());
  for (Real& value : x) value = draw(1, 200);
  for (Real& value : dy) value = draw(-2, 2);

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
          y[expanded] = x[packed];
          sums[packed] += dy[expanded];
        }
      }
    }
  }

  const std::vector<Real> dx(sums.begin(), sums.end());
  int failures = 0;
  for (const bool on_gpu : {false, true}) {
    for (const bool gradient : {false, true}) {
      const std::vector<Real>& expected = gradient ? dx : y;
      if (expected.empty()) continue;
      std::vector<Real> output(expected.size(), NAN);
      std::vector<int64_t> starts(offsets.size(), -1);
      Expansion e{s.groups,
                  s.planes,
                  count,
                  s.rows,
                  s.total,
                  s.width * size_of(dtype),
                  dtype,
                  {repeats.data(), false},
                  {s.sequences ? offsets.data() : nullptr, false},
                  (gradient ? dy : x).data(),
                  output.data(),
                  starts.data(),
                  nullptr};
      std::vector<uint8_t> scratch(gpu_scratch_bytes(e, gradient), 0xff);
      e.scratch = scratch.data();
      if (run(e, gradient, on_gpu) && output == expected) continue;
      ++failures;
      std::printf("%s %s of %d rows of %d x %d bytes to %d rows is wrong\n", on_gpu ? "GPU" : "CPU",
                  gradient ? "gradient" : "expansion", s.rows, s.width, size_of(dtype), s.total);
    }
  }
  return failures;
}

}  // namespace

int main() {
  int failures = 0;
  for (const Shape& shape : kShapes) {
    failures += check<gpu::Half>(Dtype::kFloat16, shape) + check<float>(Dtype::kFloat32, shape) +
                check<double>(Dtype::kFloat64, shape);
  }
  std::printf("sequence_expand: %zu cases, %d wrong results\n", 3 * std::size(kShapes), failures);
  return failures > 0;
}
