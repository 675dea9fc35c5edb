// A real program, cut short or with any one word changed, is refused with a reason. Or else it is
// another program, which can be planned, printed and run. The sanitizers watch all that.
#include <climits>

#include "checks.h"
#include "cpu/backend.h"
#include "plan/kernel_source.h"

namespace jaxrnn {
namespace {

using Words = std::vector<int64_t>;

void use(const Program& program) {
  constexpr int kHidden = 12;
  if (!program.fits(kHidden)) return;
  const Problem p = problem_of(program, Dtype::kFloat32, {1, 1, 2, 2, kHidden}, false);
  kernel_source(p, plan_gpu(p, kTypicalCudaDevice), kTypicalCudaDevice);
  std::mt19937 random;
  run_pass(cpu_backend(cpu::current_instruction_set(), 1), p, draw_operands(p, false, random),
           false);
}

// `words` is a copy with no slack. Returns whether it was treated wrongly.
bool mistreated(const Words words, bool must_fail, const char* change, size_t at) {
  const Program* program = nullptr;
  const Failure failure = intern_program(words.data(), words.size(), program);
  if (!failure) use(*program);
  if (failure ? failure->find("program is malformed: ") != std::string::npos : !must_fail)
    return false;
  std::printf("a program %s at word %zu: %s\n", change, at, failure.value_or("accepted").c_str());
  return true;
}

int check(const Words& words) {
  int failures = 0;
  for (size_t at = 0; at < words.size(); ++at) {
    failures += mistreated({words.begin(), words.begin() + at}, true, "cut", at);
    const int64_t word = words[at];
    for (int64_t other : {word - 1, word + 1, word ^ 32, word ^ int64_t{1} << 32, int64_t{0},
                          int64_t{-1}, int64_t{INT_MAX}, INT64_MIN, INT64_MAX}) {
      Words changed = words;
      changed[at] = other;
      failures += mistreated(changed, false, "changed", at);
    }
  }
  Words longer = words;
  longer.push_back(0);
  return failures + mistreated(longer, true, "continued", words.size());
}

}  // namespace

int check_malformed_programs(const std::vector<TestCell>& cells) {
  int failures = 0;
  for (const char* name : {"adaptive", "bottleneck"}) {
    const TestCell& cell = find_cell(cells, name, Dtype::kFloat32, false);
    failures += check(cell.words[0]) + check(cell.words[2]);  // forward and backward
  }
  return failures;
}

}  // namespace jaxrnn
