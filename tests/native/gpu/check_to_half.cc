#include <algorithm>
#include <cmath>
#include <random>

#include "gpu/checks.h"
#include "gpu/to_half/to_half.h"

namespace jaxrnn {
namespace {

double value_of_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, digits = bits & 1023;
  const double size = exponent == 31
                          ? (digits ? NAN : INFINITY)
                          : std::ldexp(digits + 1024 * !!exponent, std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

// Rows of every magnitude, one of zeros, and some with numbers that are not finite.
bool is_right(int sets, int rows, int width, bool with_factors, Memory& memory) {
  std::mt19937 random(width);
  std::normal_distribution<float> normal;
  std::vector<float> input(sets * rows * width), factors(sets * width, 1), scales(sets * rows);
  std::vector<uint16_t> output(input.size());
  for (int row = 0; row < sets * rows; ++row) {
    const float size = row == 1 ? 0 : std::ldexp(1, int(random() % 200) - 100);
    for (int i = 0; i < width; ++i) input[row * width + i] = normal(random) * size;
    input[row * width + random() % width] *= row % 4 == 2 ? INFINITY : row % 4 == 3 ? NAN : 64;
  }
  if (with_factors) {
    for (float& factor : factors) factor = std::ldexp(1, random() % 16);
  }

  const auto placed = [&](auto& v) { return memory.place_array(v); };
  const gpu::Module* module = nullptr;
  require(gpu::load_module(0, gpu::kToHalfSource, module));
  const float* by = with_factors ? placed(factors) : nullptr;
  require(gpu::launch_to_half(
      *module, {sets, rows, width, placed(input), by, placed(output), placed(scales)}, nullptr));
  memory.fetch();

  for (int row = 0; row < sets * rows; ++row) {
    double largest = std::ldexp(1, -112);
    for (int i = 0; i < width; ++i) {
      const double exact = double{input[row * width + i]} * factors[row / rows * width + i];
      const double found = value_of_half(output[row * width + i]) * scales[row];
      const double error =
          std::max(std::ldexp(std::abs(exact), -11), std::ldexp(double{scales[row]}, -25));
      if (std::isfinite(exact)) largest = std::max(largest, std::abs(exact));
      const bool near = std::isfinite(exact) && std::abs(found - exact) <= error;
      if (std::isnan(exact) ? !std::isnan(found) : found != exact && !near) return false;
    }
    if (scales[row] != std::ldexp(1, std::ilogb(largest) - 14)) return false;
  }
  return true;
}

}  // namespace

void add_to_half_jobs(Jobs& jobs) {
  jobs.push_back({"to_half", "rows of up to three pieces", [] {
                    Faults faults;
                    for (int width : {1, 4, 63, 260, 650, 1024, 2052, 4099, 8200, 17000}) {
                      if (!is_right(1, width < 1000 ? 19 : 5, width, false, card_memory()) ||
                          !is_right(2, 3, width, true, card_memory()))
                        faults.push_back("width " + std::to_string(width));
                    }
                    if (!is_right(2, 3, 260, true, sliced_card_memory()))
                      faults.push_back("slices");
                    return faults;
                  }});
}

}  // namespace jaxrnn
