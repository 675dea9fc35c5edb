// The three kinds of float32 product that run in float16, as jaxrnn/_dense/half_matmul.py forms
// them. The kernels run on the card, and the host multiplies.
#include <algorithm>
#include <cmath>
#include <random>

#include "gpu/checks.h"
#include "gpu/to_half/to_half.h"

namespace jaxrnn {
namespace {

using gpu::Factor, gpu::kNoExponent;
constexpr uint16_t kUnwritten = 0x7e00;  // NaN
using Floats = std::vector<float>;
using Exponents = std::vector<int32_t>;

double value_of_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, digits = bits & 1023;
  const double size = exponent == 31
                          ? (digits ? NAN : INFINITY)
                          : std::ldexp(digits + 1024 * !!exponent, std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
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
  Exponents exponents, of_columns = {};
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
    Converted d = convert(Factor::kGradient, a_, s_.depth, nullptr, nullptr, none);
    Converted w = convert(Factor::kWeights, b_, s_.depth, &d.of_columns, nullptr, floors);
    return judge(d, w, {}, {}, 0);
  }

  // xᵀ·dG, with more rows in the float16 product than in the result
  Faults weight_gradient() {
    const int features = s_.directions * s_.rows, width = s_.directions * s_.columns;
    a_ = draw(s_.depth, features), b_ = draw(s_.depth, width), a_across_ = b_across_ = true;
    Exponents terms;
    Floats none;
    Converted d = convert(Factor::kGradient, b_, width, nullptr, nullptr, none);
    Converted x = convert_columns(d.exponents, terms);
    d.exponents = d.of_columns;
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

  template <class T>
  T* placed(std::vector<T>* array) {
    return array && !array->empty() ? memory_.place_array(*array) : nullptr;
  }

  Converted convert(Factor factor, Floats& input, int width, Exponents* exponents, Floats* floors,
                    Floats& summary) {
    const int rows = input.size() / width;
    const bool gradient = factor == Factor::kGradient;
    const int padded_rows = rows / s_.sets + (factor == Factor::kWeights ? 3 : 0),
              padded_width = factor == Factor::kInputs ? padded(width) : width;
    std::vector<uint16_t> halves(s_.sets * padded_rows * padded_width, kUnwritten);
    Converted converted{{}, Exponents(rows), Exponents(gradient ? s_.sets * width : 0)};
    summary.resize(gradient ? 0 : rows);
    require(gpu::launch_to_half(
        *module_,
        gpu::ToHalf{factor, s_.sets, rows / s_.sets, width, padded_rows, padded_width,
                    placed(&input), placed(exponents), placed(floors), placed(&halves),
                    placed(&converted.exponents), placed(&converted.of_columns), placed(&summary)},
        nullptr));
    memory_.fetch();
    converted.values = unpadded(halves, rows / s_.sets, padded_rows, width, padded_width);
    return converted;
  }

  Converted convert_columns(Exponents& of_rows, Exponents& terms) {
    const int columns = s_.sets * s_.directions * s_.rows, padded_features = padded(s_.rows);
    std::vector<uint16_t> halves(a_.size() / s_.rows * padded_features, kUnwritten);
    Converted converted{{}, Exponents(columns)};
    Exponents notes(2 * gpu::kMostStretches * columns, INT32_MAX);
    terms.resize(columns);
    const gpu::ColumnsToHalf arrays{s_.sets,          s_.depth,        s_.directions,
                                    s_.rows,          padded_features, placed(&a_),
                                    placed(&of_rows), placed(&halves), placed(&converted.exponents),
                                    placed(&terms),   placed(&notes)};
    require(gpu::launch_to_half(*module_, arrays, nullptr));
    memory_.fetch();
    converted.values = unpadded(halves, 1, 1, s_.rows, padded_features);
    return converted;
  }

  static int padded(int length) { return length / 8 * 8 + 8; }

  // The values of some matrices, whose padding must be zeros.
  static std::vector<double> unpadded(const std::vector<uint16_t>& halves, size_t rows,
                                      int padded_rows, size_t width, int padded_width) {
    std::vector<double> values;
    for (size_t i = 0; i < halves.size(); ++i) {
      if (i / padded_width % padded_rows < rows && i % padded_width < width) {
        values.push_back(value_of_half(halves[i]));
      } else if (halves[i]) {
        require("the padding of a float16 copy is not zeros");
      }
    }
    return values;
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
    // The gradient of W has an exponent for each column of both operands.
    const bool ordinary = spread_.ordinary || (a_across_ && !spread_.rows && !spread_.numbers);
    if (ordinary && s_.depth > 30 && again > result.size() / 1000)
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
                      add({1, 2, 4, 5, 700}, spread, card_memory());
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
