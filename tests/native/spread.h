// Magnitudes for a case's operands and weights, beyond what float16 can hold under one scale.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

namespace jaxrnn {

enum class Spread {
  kNone,
  kRowsAndSteps,  // each from 1e-20 to 1e20, and runs of eight units up to 1e12 below that
  kFaintRows,     // a row is zeros for some steps, then near 1e-12, and may then become ordinary
  kUnits,         // each has a magnitude, and the weights match those
  kHeads,         // of 32 units that never meet, each either ordinary or near 1e-12
  kSmallHeads,    // likewise, of 1 to 20 units
  kLoneUnit,      // one unit near 1e-12, which meets no other
  kMingledHeads,  // two or three heads, whose units take turns or are in no order
  kDeadEnd,       // one unit that is 1e12 times the others, and in one pass reaches only itself
};
constexpr Spread kSpreads[] = {Spread::kRowsAndSteps, Spread::kFaintRows,  Spread::kUnits,
                               Spread::kHeads,        Spread::kSmallHeads, Spread::kLoneUnit,
                               Spread::kMingledHeads, Spread::kDeadEnd};

class Magnitudes {
 public:
  // A `scale_free` cell works alike at any scale. For others, no magnitude exceeds 1.
  Magnitudes(Spread spread, int hidden, bool scale_free, std::mt19937& random);

  // One row's, as [step][unit], with its initial state first.
  std::vector<std::vector<double>> of_row(int64_t steps, bool backward, std::mt19937& random) const;
  // The factor on a weight.
  double of_weight(int64_t from, int64_t to) const;
  // Of a unit's product, given its row's operand.
  double of_product(const std::vector<double>& operand, int64_t unit) const;
  // What each unit's errors are measured against. Empty if nothing is spread.
  std::vector<double> of_units(bool backward) const;

  std::string note() const;  // for a fault's message

 private:
  const Spread spread_;
  const bool scale_free_;
  std::vector<int> heads_;  // of each unit
  double gain_;             // makes up for the weights between heads
  const int dead_end_;
  bool ends_backward_ = false;
  std::vector<double> units_;
};

}  // namespace jaxrnn
