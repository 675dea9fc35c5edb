// Runs a routine over the rows of one task, a block of units at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/routine.h"

namespace jaxrnn::cpu {

// Where a place lies for each row and unit.
struct Address {
  enum By { kRow, kPosition };

  char* origin;
  By by;
  int64_t stride;       // bytes from one row, or position, to the next
  int64_t item;         // bytes of a number
  bool shared = false;  // all units have one number
};

// The whole vectors of a wide row are read and written where they lie. The units that are left, and
// all those of narrow rows, are copied into blocks that several rows share. The arithmetic is the
// same either way.
class Interpreter {
 public:
  // `locate` is asked about every place that is not the routine's own.
  Interpreter(const Routine& routine, const Kernels& kernels, const Problem& p, int most_rows,
              const std::function<Address(const Place&)>& locate);

  // `positions` has one for each row, and then the one that the next call will begin with.
  void run(const int64_t* positions, int rows);

 private:
  struct Bound : Address {
    int place;
    char* copy;  // its slot
  };

  void run_in_place(const int64_t* positions, int row, int64_t first, int64_t units);
  void run_copies(const int64_t* positions, int first_row, int rows, int64_t first, int64_t units);

  const Routine& routine_;
  const Kernels& kernels_;
  int64_t hidden_;
  int64_t capacity_;  // of a slot, in units
  int64_t in_place_;  // how many of a row's units
  int64_t block_;     // and how many of those at a time
  int repeated_ = 0;  // for how many rows the slots already hold what all rows share
  Scratch scratch_;
  std::vector<Bound> bound_, upcoming_, shared_results_;
  std::vector<Operand> direct_, copies_;  // for each place
};

}  // namespace jaxrnn::cpu
