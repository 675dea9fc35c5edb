// The recurrence on a CPU, as independent tasks: each takes some rows of one group through time.
#pragma once

#include <cstdint>
#include <deque>

#include "cpu/helper.h"
#include "cpu/kernels.h"
#include "cpu/routine.h"
#include "cpu/weights.h"
#include "plan/cpu_plan.h"
#include "plan/problem.h"

namespace jaxrnn::cpu {

class Recurrence {
 public:
  // Cuts the rows into tasks for that many threads.
  Recurrence(const Problem& p, const Arrays& arrays, const Kernels& kernels, int64_t threads);
  Recurrence(const Recurrence&) = delete;  // its members refer to each other

  int64_t tasks() const { return tiles() + helpers_.size(); }

  // Tasks may run in any order, or at once. The results do not depend on how the rows were cut.
  // Helpers come last, since they gain only while the task that they help is running.
  void run(int64_t task) const;

 private:
  class Tile;

  using Block = CpuLayout::Block;

  int64_t tiles() const { return p_.groups * tasks_per_group_; }
  void run_steps(Tile& tile) const;

  // Each works on the tile's first rows.
  void reduce(const Tile& tile, int rows, int segment) const;
  void multiply_input(const Tile& tile, int rows, const int64_t* positions) const;
  void multiply_forward(const Tile& tile, int rows, int product) const;
  void multiply_backward(const Tile& tile, int rows, int product) const;
  // out = in · the block, or backward, in · its transpose. Both are offsets of fields.
  void multiply(const Tile& tile, int rows, const Block& block, int64_t in, int64_t out,
                bool accumulate) const;

  Problem p_;
  Arrays a_;
  const Translation& translation_;
  CpuWeights packing_;
  CpuLayout layout_;
  const Kernels& kernels_;
  int64_t tasks_per_group_;
  bool helped_;
  Weights weights_;
  mutable std::deque<Helper> helpers_;  // one for each tile, or none
};

}  // namespace jaxrnn::cpu
