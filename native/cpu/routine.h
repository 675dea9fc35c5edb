// A program in the form that the CPU interprets: each instruction runs over a block of units.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels.h"
#include "plan/problem.h"

namespace jaxrnn::cpu {

// Where an instruction finds a number for each unit, or leaves one.
struct Place {
  enum Kind {
    kInput,     // block b of sequence a
    kOutput,    // likewise
    kVector,    // the rest take only a
    kFixed,     // what the routine before the loop left
    kState,     // of the row
    kProduct,   // a gate of a product, or backward, its gradient
    kReceived,  // backward: the gradient of a later product's operand
    kKept,      // from one segment to another, or to an exchange
    kReduced,   // one number for the whole row
    kTotal,     // the row's sum so far
    kSlot,      // an intermediate value; one slot serves many in turn
    kConstant,  // a slot that is filled with `number`
    kUpcoming,  // where place a will be for the next row, to prefetch
  };

  Kind kind;
  int a = 0, b = 0;
  double number = 0;
  bool read = false, written = false;  // whether its value before the routine is, and is replaced
};

struct Routine {
  std::vector<Place> places;
  std::vector<Instruction> instructions;
  int slots = 0;
};

// The first kKept places take what a segment gives to a reduction, or as a later operand.
// Reduction i after segment s leaves its result in kReduced place `kMostReduced * s + i`.
struct Translation {
  Routine before;  // once a task: the values that depend only on vectors and constants
  std::vector<Routine> routines;  // of the segments
  std::vector<Segment> segments;
  int fixed = 0, kept = 0;  // how many such places there are
};

// Translates a program the first time that it is asked to, and keeps the result for good.
const Translation& translation_of(const Program& program, Dtype dtype);

}  // namespace jaxrnn::cpu
