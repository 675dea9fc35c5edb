// jaxrnn._cpu
#include <nanobind/nanobind.h>

#include "cpu/instruction_sets.h"
#include "ffi/capsules.h"

namespace nb = nanobind;

NB_MODULE(_cpu, m) {
  using namespace jaxrnn;
  m.def("targets", &target_capsules);
  m.def("instruction_set", [] { return cpu::current_instruction_set().name; });

  // For tests: whether this machine can run each instruction set of the build, and choosing one.
  m.def("_instruction_sets", [] {
    nb::dict supported;
    for (const auto& set : cpu::instruction_sets()) supported[set.name] = set.supported;
    return supported;
  });
  m.def("_force_instruction_set", [](const char* name) {
    if (const Failure failure = cpu::force_instruction_set(name)) {
      throw nb::value_error(failure->c_str());
    }
  });
}
