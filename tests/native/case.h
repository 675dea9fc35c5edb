// A random call of a cell, forward and then backward, and what the float64 loop makes of it.
#pragma once

#include "cells.h"
#include "pass.h"
#include "spread.h"

namespace jaxrnn {

enum class Mode {
  kApart,
  kInPlace,    // the gates, what is saved of them and their gradient share one buffer
  kInference,  // only the forward pass, which saves nothing
};

// The passes that a mode runs, in order.
std::vector<Problem> problems_of(const TestCell& cell, const Call& call, bool exact, Mode mode);

class Case {
 public:
  Case(const TestCell& cell, const Call& call, bool exact, Spread spread = Spread::kNone);

  // Holds a run in place on `first` to the float64 loop, and one on `second` to the same bits.
  Faults check(const Backend& first, const Backend& second, std::vector<Mode> again) const;

 private:
  void apply_spread(const Problem& p);
  void draw_gates(const Problem& p, int64_t position, int64_t unit, double scale);
  Operands backward_operands(const Results& forward) const;
  std::vector<Results> run(const Backend& backend, Mode mode) const;

  const TestCell& cell_;
  const Call call_;
  const bool exact_;
  std::mt19937 random_{1};
  const Magnitudes magnitudes_;
  Operands forward_, backward_;
  std::vector<double> scales_;  // of the gates, for each position and unit
  std::vector<Results> expected_;
};

}  // namespace jaxrnn
