// Checks the CPU kernels without XLA. run.sh builds this with sanitizers, or for another processor.
#include <cstdio>

#include "checks.h"
#include "cpu/instruction_sets.h"

int main() {
  const int failures = check_recurrence() + check_matmul();
  for (const auto& set : jaxrnn::cpu::instruction_sets()) {
    std::printf("%s: %s\n", set.name, set.supported ? "ran" : "skipped, since this host lacks it");
  }
  std::printf("%d wrong results\n", failures);
  return failures > 0;
}
