#include "spread.h"

#include <algorithm>
#include <cmath>

namespace jaxrnn {
namespace {

constexpr double kFaint = 1e-12;

double power_of_ten(double least, double most, std::mt19937& random) {
  return std::pow(10, std::uniform_real_distribution(least, most)(random));
}

}  // namespace

Magnitudes::Magnitudes(Spread spread, int hidden, bool scale_free, std::mt19937& random)
    : spread_(spread), scale_free_(scale_free), head_(hidden), units_(hidden, 1) {
  if (spread == Spread::kHeads) head_ = 32;
  if (spread == Spread::kSmallHeads) head_ = hidden % 2 ? 1 : std::min(2 + hidden % 19, hidden / 2);
  if (spread == Spread::kLoneUnit) head_ = hidden - 1;
  for (int unit = 0; unit < hidden; ++unit) {
    if (spread == Spread::kUnits)
      units_[unit] = scale_free ? power_of_ten(-4, 4, random) : power_of_ten(-12, 0, random);
    if (unit / head_ % 2) units_[unit] = kFaint;
  }
}

std::vector<std::vector<double>> Magnitudes::of_row(int64_t steps, bool backward,
                                                    std::mt19937& random) const {
  std::vector<std::vector<double>> row(steps, of_units(backward));
  const int64_t zeros = random() % (steps + 1) / 2, faint = zeros + random() % (steps + 1);
  for (int64_t step = 0; step < steps; ++step) {
    double whole = 1, run = 1;
    if (spread_ == Spread::kRowsAndSteps) whole = power_of_ten(-20, 20, random);
    if (spread_ == Spread::kFaintRows) whole = step < zeros ? 0 : step < faint ? kFaint : 1;
    for (size_t unit = 0; unit < units_.size(); ++unit) {
      if (spread_ == Spread::kRowsAndSteps && unit % 8 == 0)
        run = power_of_ten(random() % 2 ? -1 : -12, 0, random);
      row[step][unit] *= whole * run;
    }
  }
  return row;
}

double Magnitudes::of_weight(int64_t from, int64_t to) const {
  if (spread_ == Spread::kUnits) return units_[to] / (scale_free_ ? units_[from] : 1);
  return from / head_ == to / head_ ? std::sqrt(std::max(1., 1. * units_.size() / head_)) : 0;
}

double Magnitudes::of_product(const std::vector<double>& operand, int64_t unit) const {
  double largest = 0;
  for (size_t from = 0; from < operand.size(); ++from) {
    const double factor =
        spread_ == Spread::kUnits ? of_weight(from, unit) : of_weight(from, unit) > 0;
    largest = std::max(largest, std::abs(operand[from]) * factor);
  }
  return largest;
}

std::vector<double> Magnitudes::of_units(bool backward) const {
  if (spread_ == Spread::kNone) return {};
  std::vector<double> units = units_;
  if (backward && spread_ == Spread::kUnits) {
    for (double& unit : units) unit = scale_free_ ? 1 / unit : 1;
  }
  return units;
}

std::string Magnitudes::note() const {
  constexpr const char* kNotes[] = {"",
                                    ", spread over rows and steps",
                                    ", with faint rows",
                                    ", spread over units",
                                    ", with faint heads",
                                    ", with small faint heads",
                                    ", with a lone faint unit"};
  return kNotes[static_cast<int>(spread_)];
}

}  // namespace jaxrnn
