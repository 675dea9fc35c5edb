#include "cpu/instruction_sets.h"

#include <algorithm>
#include <atomic>
#include <string>

namespace jaxrnn::cpu {

// cmake/cpu_kernels.cmake compiles kernels/table.cc once for each of these.
namespace baseline {
extern const KernelTable kTable;
}
namespace avx2 {
extern const KernelTable kTable;
}
namespace avx512 {
extern const KernelTable kTable;
}

namespace {

std::vector<InstructionSet> detect() {
#if defined(__x86_64__)
  // These also check that the operating system saves the wider registers.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f");
  return {{"sse2", true, &baseline::kTable},
          {"avx2", has_avx2, &avx2::kTable},
          {"avx512", has_avx512, &avx512::kTable}};
#elif defined(__aarch64__)
  return {{"neon", true, &baseline::kTable}};
#else
  return {{"generic", true, &baseline::kTable}};
#endif
}

std::atomic<const InstructionSet*>& current() {
  static std::atomic<const InstructionSet*> set{
      &*std::find_if(instruction_sets().rbegin(), instruction_sets().rend(),
                     [](const InstructionSet& s) { return s.supported; })};
  return set;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const InstructionSet& current_instruction_set() { return *current().load(); }

Failure force_instruction_set(std::string_view name) {
  std::string usable;
  for (const InstructionSet& set : instruction_sets()) {
    if (!set.supported) continue;
    if (name == set.name) {
      current().store(&set);
      return std::nullopt;
    }
    usable += (usable.empty() ? "" : ", ") + std::string(set.name);
  }
  return "this machine cannot run the instruction set '" + std::string(name) + "'; it has " +
         usable;
}

}  // namespace jaxrnn::cpu
