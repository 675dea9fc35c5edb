// One pass of a cell, as data: what one unit of one batch row computes in one step.
//
// A program knows nothing of derivatives. In either pass a step reads its states, vectors and
// inputs, and gives new states and outputs. The passes differ only around the products, each of
// which has a matrix R and some of the gates:
//
//   forward    steps run first to last, and so do products: gates = real(operand) · R. The first
//              operand is state 0, and each of the others may depend on the products before it.
//   backward   both run last to first. A product gives its operand `gradient` · Rᵀ, which for the
//              first is added to state 0. A kernel may round that gradient to real. A step also
//              adds `totals` to sums that start from zero.
//
// It crosses the FFI as 64-bit words, in the order of `read_program`. It holds only listed
// operations and numbers, so nothing that a user wrote reaches a compiler.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "program/failure.h"
#include "program/operations.h"
#include "program/sizes.h"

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
  std::vector<ProductShape> products;
  std::vector<Sequence> inputs, outputs;  // input i, for product i: real, a block for each gate
  std::vector<Operation> operations;

  // The values that a step gives.
  std::vector<int> states;
  std::vector<std::vector<int>> stores;  // [output][block]
  std::vector<int> operands;             // forward: of each product but the first
  std::vector<int> gradient;             // backward: one for each gate
  std::vector<int> totals;               // backward

  // Forward, where `cell.bounded`: no state whose bit is in `bounding`, state 0 among them, ever
  // exceeds both `bound` and the largest of them at the start. After a step in which `restart` is
  // true, none exceeds `bound`. `restart` is the same for all units of a row.
  uint32_t bounding;
  double bound;
  int restart;

  bool fits(int64_t hidden) const;  // whether the products' sizes are within that
  bool reads(size_t input) const;   // whether any operation does

  // The product whose gates a phase takes, or whose gradient it gives.
  int product_in(int phase) const { return backward ? cell.products - 1 - phase : phase; }
};

// Checks the words, and gives their program. It is kept for good, and equal words give one address.
Failure intern_program(const int64_t* words, size_t count, const Program*& program);

}  // namespace jaxrnn
