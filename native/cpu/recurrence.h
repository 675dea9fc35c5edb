// The recurrence on a CPU, as independent tasks: each takes some rows of one group through time.
#pragma once

#include <cstdint>

#include "cpu/kernels.h"
#include "plan/cpu_plan.h"
#include "plan/problem.h"

namespace jaxrnn::cpu {

class Recurrence {
 public:
  // Packs the weights into the workspace, and cuts the rows into tasks for that many threads.
  Recurrence(const Problem& p, const SharedArrays& arrays, const Kernels& kernels, int64_t threads);

  int64_t tasks() const { return p_.groups * tasks_per_group_; }

  // Tasks may run in any order, or at once. The results do not depend on how the rows were cut.
  void run(const ForwardArrays& a, int64_t task) const;
  void run(const BackwardArrays& a, int64_t task) const;

 private:
  class Tile;

  // What `Kernels::multiply` or, if nothing was packed, `multiply_unpacked` reads.
  const void* weights(const SharedArrays& a, int64_t group) const;

  Problem p_;
  CpuLayout layout_;
  const Kernels& kernels_;
  int64_t tasks_per_group_;
  char *packed_, *records_;
};

}  // namespace jaxrnn::cpu
