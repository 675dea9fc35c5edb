// Both passes of every cell and dtype, against the float64 loop.
#include <cstdio>

#include "case.h"
#include "checks.h"
#include "cpu/instruction_sets.h"
#include "cpu/recurrence.h"

namespace {

using namespace jaxrnn;

// Widths on both sides of a vector, a panel and a slab, and batches for every height of tile.
constexpr Call kCalls[] = {
    {1, 1, 8, 3, 1, false, false, false, true},   {1, 1, 1, 1, 37, false, false, false, true},
    {2, 2, 2, 2, 18, true, false, true, true},    {1, 1, 1, 33, 64, false, true, false, false},
    {1, 2, 2, 35, 35, false, false, false, true}, {2, 2, 11, 6, 13, false, false, true, true},
    {1, 1, 9, 5, 33, true, true, true, true},     {1, 1, 101, 3, 5, true, false, true, false},
    {1, 1, 3, 2, 259, true, false, false, true},  {1, 2, 3, 0, 7, false, false, true, true},
    {1, 2, 4, 1, 133, false, false, true, true},  {1, 1, 0, 4, 7, false, false, true, true},
};

// A pass that is cut up for `threads`, with a misaligned workspace, and its tasks in reverse.
auto pass_on(const cpu::Kernels& kernels, int threads) {
  return [&kernels, threads](const Problem& p, auto arrays) {
    std::vector<uint8_t> workspace(cpu_workspace(p).bytes(p) + 1, 0xff);
    arrays.workspace = workspace.data() + 1;
    const cpu::Recurrence recurrence(p, arrays, kernels, threads);
    for (int64_t task = recurrence.tasks(); task-- > 0;) recurrence.run(arrays, task);
  };
}

// Prints each result that is wrong, and returns how many are.
int check(const CellInfo& cell, Dtype dtype, const Call& call) {
  Case test(cell, dtype, call);
  int failures = 0;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (!set.supported) continue;
    const cpu::Kernels& kernels = set.kernels(cell, dtype);
    for (const std::string& fault : test.faults(test.run(pass_on(kernels, 1), Mode::kApart),
                                                test.run(pass_on(kernels, 5), Mode::kInPlace))) {
      ++failures;
      std::printf("%s, %s, dtype %d, B %d, T %d, H %d: %s\n", set.name, cell.name,
                  static_cast<int>(dtype), call.batch, call.steps, call.hidden, fault.c_str());
    }
  }
  return failures;
}

}  // namespace

int check_recurrence() {
  int failures = 0;
  for (const auto& cell : cpu::current_instruction_set().table->cells) {
    for (Dtype dtype : {Dtype::kFloat16, Dtype::kBfloat16, Dtype::kFloat32, Dtype::kFloat64}) {
      for (const Call& call : kCalls) failures += check(*find_cell(cell.name), dtype, call);
    }
  }
  return failures;
}
