// The CPU's recurrence as a back end of the checks.
#pragma once

#include <cstdio>

#include "cpu/instruction_sets.h"
#include "cpu/recurrence.h"
#include "pass.h"

namespace jaxrnn {

// It cuts a pass up for `threads`, misaligns the workspace, and runs the tasks in reverse. With
// several threads, the arrays are slices.
inline Backend cpu_backend(const cpu::InstructionSet& set, int threads) {
  static Memory host;
  static SlicedMemory sliced(host);
  return {threads > 1 ? sliced : host, [&set, threads](const Problem& p, Arrays arrays) {
            std::vector<uint8_t> workspace(cpu_workspace(p).bytes(p) + 1, 0xff);
            arrays.workspace = workspace.data() + 1;
            const cpu::Recurrence recurrence(p, arrays, set.kernels(p.dtype), threads);
            for (int64_t task = recurrence.tasks(); task-- > 0;) recurrence.run(task);
          }};
}

// Prints the faults that `check(set)` finds on each instruction set, and returns how many there
// are.
template <class Check>
int on_every_set(const std::string& title, const Call& call, Check check) {
  int failures = 0;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    for (const std::string& fault : set.supported ? check(set) : Faults{}) {
      std::printf("%s, %s, B %d, T %d, H %d: %s\n", set.name, title.c_str(), call.batch, call.steps,
                  call.hidden, fault.c_str());
      ++failures;
    }
  }
  return failures;
}

}  // namespace jaxrnn
