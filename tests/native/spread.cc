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
    : spread_(spread),
      scale_free_(scale_free),
      heads_(hidden),
      dead_end_(hidden / 3),
      units_(hidden, 1) {
  int head = hidden;  // its units
  if (spread == Spread::kHeads) head = 32;
  if (spread == Spread::kSmallHeads) head = hidden % 2 ? 1 : std::min(2 + hidden % 19, hidden / 2);
  if (spread == Spread::kLoneUnit) head = hidden - 1;
  if (spread == Spread::kDeadEnd) ends_backward_ = random() % 2;
  const bool in_turn = hidden % 3 != 0;
  const int mingled = 2 + hidden % 2;
  for (int unit = 0; unit < hidden; ++unit) {
    heads_[unit] = unit / head;
    if (spread == Spread::kMingledHeads) heads_[unit] = (in_turn ? unit : random()) % mingled;
    if (spread == Spread::kUnits)
      units_[unit] = scale_free ? power_of_ten(-4, 4, random) : power_of_ten(-12, 0, random);
    if (heads_[unit] % 2 || (spread == Spread::kDeadEnd && unit != dead_end_))
      units_[unit] = kFaint;
  }
  gain_ = std::sqrt(1. * hidden / std::count(heads_.begin(), heads_.end(), heads_[0]));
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
  if (spread_ == Spread::kDeadEnd) return from == to || (ends_backward_ ? to : from) != dead_end_;
  return heads_[from] == heads_[to] ? gain_ : 0;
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
  if (spread_ == Spread::kDeadEnd && backward != ends_backward_) units.assign(units.size(), 1);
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
                                    ", with a lone faint unit",
                                    ", with mingled faint heads",
                                    ", with a dead end"};
  return kNotes[static_cast<int>(spread_)];
}

}  // namespace jaxrnn
