// The instruction sets of this build, and the choice among them.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernels.h"
#include "program/failure.h"

namespace jaxrnn::cpu {

struct InstructionSet {
  const char* name;
  bool supported;  // by this host
  const KernelTable* table;

  const Kernels& kernels(Dtype dtype) const { return table->dtypes[static_cast<int>(dtype)]; }
};

// From the slowest, which every host supports, to the fastest.
const std::vector<InstructionSet>& instruction_sets();

// The fastest that the host supports, unless a test has forced another.
const InstructionSet& current_instruction_set();

Failure force_instruction_set(std::string_view name);

}  // namespace jaxrnn::cpu
