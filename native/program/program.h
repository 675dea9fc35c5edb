// One pass of a cell, as data: what one unit of one batch row computes in one step.
//
// A program knows nothing of derivatives. In either pass a step reads its states, vectors and
// inputs, and gives new states and outputs. The passes differ only around the product:
//
//   forward    steps run first to last. Each begins with product = real(state 0) · R.
//   backward   steps run last to first. Each ends with state 0 += `gradient` · Rᵀ, and adds
//              `totals` to sums that start from zero. A kernel may round that gradient to real.
//
// It crosses the FFI as 64-bit words, in the order of `read_program`. It holds only listed
// operations and numbers, so nothing that a user wrote reaches a compiler.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "plan/failure.h"
#include "plan/problem.h"
#include "program/operations.h"

namespace jaxrnn {

constexpr int kProgramFormat = 1;
constexpr int kMostOperations = 4096;

// An operation's value is known by its index. Its operands come before it.
struct Operation {
  Code code;
  int a, b, c;
  double number;

  int operand(int i) const { return i == 0 ? a : i == 1 ? b : c; }
};

struct Program {
  bool backward;
  CellSizes cell;
  std::vector<Sequence> inputs, outputs;  // the first input is real, and has a block for each gate
  std::vector<Operation> operations;

  // The values that a step gives.
  std::vector<int> states;
  std::vector<std::vector<int>> stores;  // [output][block]
  std::vector<int> gradient;             // backward: one for each gate
  std::vector<int> totals;               // backward

  // Forward, where `cell.bounded`: no state whose bit is in `bounding`, state 0 among them, ever
  // exceeds both `bound` and the largest of them at the start. After a step in which `restart` is
  // true, none exceeds `bound`. `restart` is the same for all units of a row.
  uint32_t bounding;
  double bound;
  int restart;
};

// Checks the words, and gives their program. It is kept for good, and equal words give one address.
Failure intern_program(const int64_t* words, size_t count, const Program*& program);

// Every value that a step gives.
std::vector<int> results_of(const Program& program);

// When a value is known: before the loop, once the step's inputs are, or only with its states.
enum class Stage { kFixed, kEarly, kLate };
std::vector<Stage> stages_of(const Program& program);

// The early values that late operations or the results use. A time loop computes them while it
// waits for the product.
std::vector<int> prepared_values(const Program& program);

}  // namespace jaxrnn
