// One pass of a program as a plain loop in float64. It shares no code with the kernels. The Python
// suite holds the programs themselves to their cells' equations.
#pragma once

#include <functional>
#include <vector>

#include "array.h"
#include "program/program.h"

namespace jaxrnn {

// What a pass reads, as `Arrays` describes it. What is absent is empty.
struct Operands {
  std::vector<Array> recurrent;
  Array vectors;
  std::vector<int32_t> lengths;
  std::vector<Array> initial, inputs;
};

struct Results {
  std::vector<Array> outputs, final;
  Array totals;
};

int64_t length_of(const Problem& p, const Operands& operands, int64_t group, int64_t row);
int64_t position_of(const Problem& p, int64_t group, int64_t row, int64_t time);

// One unit's step, just computed.
struct UnitStep {
  int64_t position, unit;
  const std::vector<double>& operand;  // of its row
  double nearest_kink;                 // the least gap between two numbers that it ordered
};

// A unit's step is computed again for as long as `redraw` says that it changed the inputs.
Results evaluate(const Problem& p, const Operands& operands,
                 const std::function<bool(const UnitStep&)>& redraw = {});

}  // namespace jaxrnn
