// One pass of any program on any back end: its random operands, its run, and its faults.
#pragma once

#include <string>

#include "placement.h"
#include "reference.h"

namespace jaxrnn {

struct Call {
  int sets = 1, directions = 1, batch = 0, steps = 0, hidden = 0;
  bool time_major = false, reverse = false;
  bool ragged = false;    // with lengths
  bool stateful = false;  // with the optional states and cotangents
};

Problem problem_of(const Program& program, Dtype real, const Call& call, bool exact);

constexpr double kGateScale = 1.5;

// With every initial state.
Operands draw_operands(const Problem& p, bool ragged, std::mt19937& random);

struct Factors {
  Array x, weights;
};

// Replaces the gates in `in` with the product of these.
Factors draw_factors(const Problem& p, Operands& in, std::mt19937& random);

struct Backend {
  Memory& memory;
  std::function<void(const Problem&, Arrays)> run;  // supplies the workspace
};

// The padding of the inputs is NaN or garbage. `in_place`, the gates are output and input, and
// their padding is zeros.
Results run_pass(const Backend& backend, const Problem& p, Operands operands, bool in_place);

using Faults = std::vector<std::string>;

// Adds those of `results` that miss the accuracy table. If `units` has a magnitude for each, every
// unit is measured against that, and every row at its own scale.
void find_errors(const Problem& p, const Results& results, const Results& expected,
                 const std::vector<double>& units, Faults& faults);

// Adds those that differ in a bit. The outputs of `again` stand for the last of `results`.
void find_changes(const Problem& p, const Results& results, const Results& again, Faults& faults);

}  // namespace jaxrnn
