// When a step computes each of its program's values.
#pragma once

#include <vector>

#include "program/program.h"

namespace jaxrnn {

// When a value is known: before the loop, once the step's inputs are, or only with its states.
enum class Stage { kFixed, kEarly, kLate };
std::vector<Stage> stages_of(const Program& program);

// The early values that late operations or the results use. A time loop computes them while it
// waits for the product.
std::vector<int> prepared_values(const Program& program);

// Where values wait between segments. A slot serves several in turn, but not in one segment.
struct Carried {
  std::vector<int> slots;  // for each value; -1 if it does not wait
  int count = 0;
};

// Cuts a step into as few segments as its reductions allow. States and outputs change only in the
// last. Anything else is computed in the first segment that needs it.
class Schedule {
 public:
  explicit Schedule(const Program& program);

  // Of the `kept` values, those that a later segment than their own uses.
  Carried carry(const std::vector<bool>& kept) const;
  // What a GPU's thread must keep: all that it has not prepared, and that is not a state.
  std::vector<bool> in_registers() const;

  std::vector<Segment> segments;
  std::vector<std::vector<int>> reduced;  // for each segment: the reductions that follow it
  // And what it gives to the exchange after it: their terms, an operand, or a product's gradient.
  std::vector<std::vector<int>> given;
  std::vector<int> segment_of, last_use;  // for each value
  bool causal = true;                     // false if a product needs what comes after it

 private:
  void cut();
  void place_values();

  const Program& p_;
};

}  // namespace jaxrnn
