// sequence_expand and its gradient on the CPU, in independent tasks.
#pragma once

#include "plan/expansion.h"

namespace jaxrnn::cpu {

// Fills `e.starts`. It must come before any task.
void find_starts(const Expansion& e);

// A task writes one piece of the output, whole. So no result depends on the number of tasks.
class ExpansionTasks {
 public:
  ExpansionTasks(const Expansion& e, bool gradient, int64_t threads);

  int64_t count() const { return e_.groups * e_.planes * ranges_ * strips_; }
  void run(int64_t task) const;

 private:
  Expansion e_;
  bool gradient_;
  int64_t rows_per_range_, ranges_, strips_;
};

}  // namespace jaxrnn::cpu
