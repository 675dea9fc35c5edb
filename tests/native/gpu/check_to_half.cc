// The three kinds of float32 product that run in float16, as jaxrnn/_dense/half_matmul.py forms
// them. The kernels run on the card, and the host does XLA's part.
#include <algorithm>
#include <cmath>
#include <random>

#include "gpu/checks.h"
#include "gpu/to_half/to_half.h"

namespace jaxrnn {
namespace {

using gpu::Factor, gpu::kNoExponent;
using Floats = std::vector<float>;
using Exponents = std::vector<int32_t>;

double value_of_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, digits = bits & 1023;
  const double size = exponent == 31
                          ? (digits ? NAN : INFINITY)
                          : std::ldexp(digits + 1024 * !!exponent, std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

// The nearest float16 that is zero only if x is.
double nearest_half(double x) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int unit = std::max(std::ilogb(x), -14) - 10;
  return std::copysign(std::ldexp(std::max(std::rint(std::ldexp(std::abs(x), -unit)), 1.), unit),
                       x);
}

// How the magnitudes of an array spread: by how many binades for each row, for each column and for
// each number, and around which.
struct FactorSpread {
  const char* name;
  int rows, columns, numbers, middle;
  double zeros = 0, not_finite = 0;  // their shares
  bool ordinary = false;             // then next to nothing may be multiplied again
};

const FactorSpread kFactorSpreads[] = {
    {"even", 0, 0, 0, 0, 0, 0, true},
    {"rows", 50, 0, 0, 0, 1e-5, 0, true},
    {"columns", 0, 50, 0, 0},
    {"all", 25, 25, 25, 0, 0.2},
    {"sparse", 10, 10, 40, 0, 0.9},
    {"tiny", 10, 10, 10, -58},
    {"subnormal", 0, 0, 60, -75, 0.5},
    {"huge", 10, 10, 10, 45},
    {"not finite", 20, 20, 20, 0, 0.2, 0.002},
};

struct Sizes {
  int sets, directions, rows, columns, depth;
};

struct Converted {
  std::vector<double> values;
  Exponents exponents;
};

class Trial {
 public:
  Trial(const Sizes& sizes, const FactorSpread& spread, Memory& memory)
      : s_(sizes), spread_(spread), memory_(memory), random_(sizes.depth + spread.rows) {
    require(gpu::load_module(0, gpu::kToHalfSource, module_));
  }

  // x·W
  Faults gates() {
    a_ = draw(s_.rows, s_.depth), b_ = draw(s_.depth, s_.columns), b_across_ = true;
    Floats floors, scales;
    Converted w = convert(Factor::kWeights, b_, s_.columns, nullptr, nullptr, floors);
    Converted x = convert(Factor::kInputs, a_, s_.depth, &w.exponents, &floors, scales);
    w.exponents.clear();
    const int unfinished =
        x.exponents.size() - std::count(x.exponents.begin(), x.exponents.end(), kNoExponent);
    if (spread_.ordinary && !spread_.rows && unfinished) return {"ordinary rows need finishing"};
    return judge(x, w, {}, scales, 0);
  }

  // dG·Wᵀ
  Faults input_gradient() {
    a_ = draw(s_.rows, s_.depth), b_ = draw(s_.columns, s_.depth);
    Floats none, floors;
    Exponents shifts(s_.sets * s_.depth, 0);
    Converted d = convert(Factor::kGradient, a_, s_.depth, &shifts, nullptr, none);
    Converted w = convert(Factor::kWeights, b_, s_.depth, nullptr, nullptr, floors);
    return judge(d, w, {}, {}, 0);
  }

  // xᵀ·dG, with more rows in the float16 product than in the result
  Faults weight_gradient() {
    const int features = s_.directions * s_.rows, width = s_.directions * s_.columns;
    a_ = draw(s_.depth, features), b_ = draw(s_.depth, width), a_across_ = b_across_ = true;
    Exponents terms, shifts = column_exponents(b_, width, Exponents(s_.sets * s_.depth), terms);
    for (int32_t& shift : shifts) shift = std::clamp(20 - shift, 0, 127);
    Floats none;
    Converted d = convert(Factor::kGradient, b_, width, &shifts, nullptr, none, true);
    Converted x{{}, column_exponents(a_, features, d.exponents, terms)};
    for (int32_t& exponent : x.exponents) exponent -= exponent == kNoExponent ? 0 : 14;
    for (size_t i = 0; i < a_.size(); ++i) {
      const int own = x.exponents[i / features / s_.depth * features + i % features];
      const int shift = d.exponents[i / features] - (own == kNoExponent ? 0 : own);
      x.values.push_back(nearest_half(std::ldexp(double{a_[i]}, std::max(shift, -500))));
    }
    d.exponents = shifts;
    for (int32_t& exponent : d.exponents) exponent = -exponent;
    return judge(x, d, terms, {}, 3);
  }

 private:
  Floats draw(int rows, int columns) {
    const auto binades = [&](int most) { return int(random_() % (2 * most + 1)) - most; };
    const auto chance = [&](double share) { return random_() % 100000 < share * 100000; };
    std::normal_distribution<float> normal;
    Exponents of_columns(columns);
    for (int32_t& exponent : of_columns) exponent = binades(spread_.columns);
    Floats array;
    for (int row = 0; row < s_.sets * rows; ++row) {
      const int own = spread_.middle + binades(spread_.rows);
      for (int32_t exponent : of_columns) {
        float x = std::ldexp(normal(random_), own + exponent + binades(spread_.numbers));
        if (chance(spread_.zeros) || (spread_.zeros && row % 7 == 3)) x = 0;
        array.push_back(chance(spread_.not_finite) ? x * (chance(0.3) ? NAN : INFINITY) : x);
      }
    }
    return array;
  }

  // The largest in each column of [sets, depth, width], and how many numbers have one.
  Exponents column_exponents(const Floats& array, int width, const Exponents& of_rows,
                             Exponents& counts) const {
    Exponents largest(s_.sets * width, kNoExponent);
    counts.assign(largest.size(), 0);
    for (size_t i = 0; i < array.size(); ++i) {
      if (array[i] == 0 || !std::isfinite(array[i]) || of_rows[i / width] == kNoExponent) continue;
      const size_t at = i / width / s_.depth * width + i % width;
      largest[at] = std::max(largest[at], std::ilogb(array[i]) + of_rows[i / width]), ++counts[at];
    }
    return largest;
  }

  template <class T>
  T* placed(std::vector<T>* array) {
    return array && !array->empty() ? memory_.place_array(*array) : nullptr;
  }

  Converted convert(Factor factor, Floats& input, int width, Exponents* exponents, Floats* floors,
                    Floats& summary, bool balanced = false) {
    const int rows = input.size() / width, copies = factor == Factor::kGradient ? 2 : 1;
    std::vector<uint16_t> halves[2];
    Exponents of_rows[2];
    for (int k = 0; k < copies; ++k) halves[k].resize(input.size()), of_rows[k].resize(rows);
    summary.resize(copies == 1 ? rows : 0);
    require(gpu::launch_to_half(*module_,
                                {factor,
                                 s_.sets,
                                 rows / s_.sets,
                                 width,
                                 placed(&input),
                                 placed(exponents),
                                 placed(floors),
                                 {placed(&halves[0]), placed(&of_rows[0])},
                                 {placed(&halves[1]), placed(&of_rows[1])},
                                 placed(&summary)},
                                nullptr));
    memory_.fetch();
    Converted converted{{}, of_rows[balanced]};
    for (uint16_t bits : halves[balanced]) converted.values.push_back(value_of_half(bits));
    return converted;
  }

  // Calls `visit(a's index, b's index)` for each term of one element.
  template <class Visit>
  void for_terms(int matrix, int row, int column, Visit visit) const {
    const int set = matrix / s_.directions, direction = matrix % s_.directions;
    const auto at = [&](bool across, int lines, int line, int k) {
      return across ? ((set * s_.depth + k) * s_.directions + direction) * lines + line
                    : ((set * lines + line) * s_.directions + direction) * s_.depth + k;
    };
    for (int k = 0; k < s_.depth; ++k)
      visit(at(a_across_, s_.rows, row, k), at(b_across_, s_.columns, column, k));
  }

  // Holds each element to TF32's bound: 2^-10 of its terms' magnitudes, and as much again.
  Faults judge(Converted& a, Converted& b, Exponents terms, const Floats& scales, int more_rows) {
    const int matrices = s_.sets * s_.directions, padded_rows = s_.rows + more_rows;
    Floats product(matrices * padded_rows * s_.columns), apart;
    for (size_t i = 0; i < product.size(); ++i) {
      const int row = i / s_.columns % padded_rows;
      if (row >= s_.rows) continue;
      for_terms(i / s_.columns / padded_rows, row, i % s_.columns,
                [&](int l, int r) { product[i] += a.values[l] * b.values[r]; });
    }
    const Floats before = product;
    apart.resize(more_rows ? matrices * s_.rows * s_.columns : 0);
    float* const given = placed(&product);
    require(gpu::launch_finish(*module_,
                               {s_.sets,
                                s_.directions,
                                s_.depth,
                                {placed(&a_), a_across_, s_.rows, placed(&a.exponents)},
                                {placed(&b_), b_across_, s_.columns, placed(&b.exponents)},
                                placed(&terms),
                                given,
                                padded_rows,
                                s_.columns,
                                more_rows ? placed(&apart) : given},
                               nullptr));
    memory_.fetch();

    const Floats& result = more_rows ? apart : product;
    size_t wrong = 0, again = 0;
    for (size_t i = 0; i < result.size(); ++i) {
      const int line = i / s_.columns, matrix = line / s_.rows, column = i % s_.columns;
      double exact = 0, magnitudes = 0, subnormal = 0x1p-149 * s_.depth;
      for_terms(matrix, line % s_.rows, column, [&](int l, int r) {
        const double x = std::abs(a_[l]), y = std::abs(b_[r]);
        exact += double{a_[l]} * b_[r], magnitudes += x * y;
        subnormal += 0x1p-136 * (x * (y && y < 0x1p-126) + y * (x && x < 0x1p-126));  // as in TF32
      });
      const float found = result[i] * (scales.empty() ? 1 : scales[line]);
      if (!std::isfinite(exact)) {
        wrong += std::isnan(exact) ? !std::isnan(found) : found != exact;
      } else if (magnitudes < 0x1p127) {
        wrong += !(std::abs(found - exact) <= 0x1p-9 * magnitudes + (magnitudes ? subnormal : 0));
      }
      const int exponent =
          a.exponents[line] + (b.exponents.empty() ? 0 : b.exponents[matrix * s_.columns + column]);
      const float first = before[i + matrix * more_rows * s_.columns];
      again += result[i] != std::ldexp(first, exponent < kNoExponent / 2 ? 0 : exponent);
    }
    if (wrong) return {std::to_string(wrong) + " elements are wrong"};
    if (spread_.ordinary && s_.depth > 30 && again > result.size() / 1000)
      return {std::to_string(again) + " ordinary elements were multiplied again"};
    return {};
  }

  Sizes s_;
  const FactorSpread& spread_;
  Memory& memory_;
  std::mt19937 random_;
  const gpu::Module* module_ = nullptr;
  Floats a_, b_;
  bool a_across_ = false, b_across_ = false;
};

Faults check(Sizes sizes, const FactorSpread& spread, Memory& memory) {
  Faults faults;
  const auto add = [&](const char* product, const Faults& found) {
    for (const std::string& fault : found) {
      faults.push_back(std::string(product) + ", " + spread.name + ", " +
                       std::to_string(sizes.rows) + " by " + std::to_string(sizes.depth) + " by " +
                       std::to_string(sizes.columns) + ": " + fault);
    }
  };
  add("the gradient of W", Trial(sizes, spread, memory).weight_gradient());
  sizes.directions = 1;
  add("x·W", Trial(sizes, spread, memory).gates());
  add("the gradient of x", Trial(sizes, spread, memory).input_gradient());
  return faults;
}

}  // namespace

void add_to_half_jobs(Jobs& jobs) {
  jobs.push_back({"to_half", "every spread of magnitudes, and rows of up to three pieces", [] {
                    Faults faults;
                    const auto add = [&](const Sizes& sizes, const FactorSpread& spread,
                                         Memory& memory) {
                      for (const auto& fault : check(sizes, spread, memory))
                        faults.push_back(fault);
                    };
                    for (const FactorSpread& spread : kFactorSpreads) {
                      add({1, 1, 37, 140, 68}, spread, card_memory());
                      add({2, 2, 5, 33, 7}, spread, card_memory());
                    }
                    for (int width : {1, 260, 650, 2052, 4099, 17000}) {
                      add({1, 1, 3, 2, width}, kFactorSpreads[3], card_memory());
                      add({2, 1, 2, width, 3}, kFactorSpreads[1], card_memory());
                    }
                    add({2, 2, 8, 40, 12}, kFactorSpreads[3], sliced_card_memory());
                    return faults;
                  }});
}

}  // namespace jaxrnn
