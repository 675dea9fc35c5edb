#include <cstdio>

#include "checks.h"
#include "cpu/expand.h"
#include "expansion.h"

namespace jaxrnn {

int check_expand() {
  const auto run = [](const Expansion& e, bool gradient) {
    cpu::find_starts(e);
    const cpu::ExpansionTasks tasks(e, gradient, 3);
    for (int64_t task = tasks.count(); task-- > 0;) tasks.run(task);
  };
  int failures = 0;
  Memory host;
  for (Dtype dtype : kExpandedTypes) {
    for (const std::string& fault : check_expansions(dtype, host, run)) {
      std::printf("sequence_expand: %s is wrong\n", fault.c_str());
      ++failures;
    }
  }
  return failures;
}

}  // namespace jaxrnn
