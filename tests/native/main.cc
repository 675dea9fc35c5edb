// Checks the CPU kernels without XLA. run.sh builds this with sanitizers, or for another processor.
#include <cstdio>

#include "checks.h"
#include "cpu/instruction_sets.h"

int main(int count, char** arguments) try {
  using namespace jaxrnn;
  if (count != 2) require("usage: check_kernels PROGRAMS");
  const std::vector<TestCell> cells = read_cells(arguments[1]);
  const int failures = check_recurrence(cells) + check_random_programs() +
                       check_malformed_programs(cells) + check_helper(cells) + check_matmul() +
                       check_expand();
  for (const auto& set : cpu::instruction_sets()) {
    std::printf("%s: %s\n", set.name, set.supported ? "ran" : "skipped, since this host lacks it");
  }
  std::printf("%d wrong results\n", failures);
  return failures > 0;
} catch (const std::exception& error) {
  std::printf("error: %s\n", error.what());
  return 1;
}
