// A helper on a real thread, in each order in which it and its leader can meet. Either is held up
// inside the product kernel until the other has come far enough.
#include <atomic>
#include <cstdio>
#include <thread>

#include "array.h"
#include "checks.h"
#include "cpu/helper.h"
#include "cpu/instruction_sets.h"
#include "pass.h"

namespace jaxrnn {
namespace {

enum class Timing { kEarly, kHalfway, kTooLate, kAbsent, kUnforced };
constexpr const char* kNames[] = {"early", "halfway", "too late", "absent", "unforced"};

// A kernel is a plain function, so what it shares with the check is global.
const cpu::Kernels* real_kernels;
Timing timing;
thread_local bool leading;
std::atomic<bool> offered, held, left;
std::atomic<int64_t> leader_panels;

template <class Condition>
void wait_until(Condition met) {
  while (!met()) std::this_thread::yield();
}

bool forced() { return timing < Timing::kAbsent; }

void timed_panels(const cpu::Product& product, int64_t first, int64_t end) {
  leader_panels += leading * (end - first);
  if (!leading) {
    offered = true;
    wait_until([] { return !held; });
  } else if (forced()) {
    // Until the helper is there, products are skipped: it would not outwait a slow one.
    if (first == 0 && end * real_kernels->panel_columns >= product.columns) return;
    wait_until([] { return offered || left; });
    if (timing == (first == 0 ? Timing::kEarly : Timing::kHalfway)) {
      held = false;
      wait_until([] { return left.load(); });  // with no further offer it leaves, having answered
    }
  }
  real_kernels->multiply_panels(product, first, end);
}

Faults check(const Problem& p, const cpu::Kernels& kernels) {
  const int64_t depth = p.backward ? 4 * p.hidden : p.hidden;
  const int64_t columns = p.backward ? p.hidden : 4 * p.hidden;
  const int64_t padded = round_up(columns, kWidestPanel / size_of(p.dtype));
  const int64_t panels = ceil_div(columns, kernels.panel_columns);
  std::mt19937 random(1);
  Array weights(p.dtype, depth * columns, 1, random), packed(p.dtype, depth * padded);
  Array in(p.dtype, depth, 1, random), start(p.dtype, padded, 1, random);
  kernels.pack({weights.data(), depth, columns, columns}, packed.data());
  const auto product = [&](Array& out) {
    return cpu::Product{packed.data(),
                        depth,
                        columns,
                        in.data(),
                        out.data(),
                        0,
                        0,
                        /*padded=*/true,
                        /*accumulate=*/p.backward};
  };
  Array alone = start, expected(Dtype::kFloat64, columns);
  kernels.multiply(product(alone), 1);
  for (int64_t n = 0; n < columns; ++n) {
    double sum = p.backward ? start[n] : 0;
    for (int64_t k = 0; k < depth; ++k) sum += in[k] * weights[k * columns + n];
    expected.set(n, sum);
  }
  Faults faults;
  if (!(relative_error(alone, expected) <= tolerance_of(p.dtype))) faults.push_back("is wrong");

  cpu::Kernels timed = kernels;
  timed.multiply_panels = timed_panels, real_kernels = &kernels, leading = true;
  for (int t = 0; t < static_cast<int>(std::size(kNames)); ++t) {
    timing = static_cast<Timing>(t);
    bool same;
    do {  // a helper that the system holds up may lose patience before its first offer
      cpu::Helper helper(timed, p, CpuLayout(p));
      offered = left = false, held = forced();
      std::thread thread([&] {
        if (timing != Timing::kAbsent) helper.serve();
        left = true;
      });
      const auto multiply = [&] {
        Array out = start;
        leader_panels = 0;
        helper.multiply(product(out), 0);
        return out.same_bits(alone);
      };
      do {
        same = multiply();
      } while (forced() && !offered && !left);
      for (int i = 0; timing == Timing::kUnforced && i < 20; ++i) same &= multiply();
      helper.dismiss();
      held = false;
      thread.join();
    } while (forced() && !offered);

    const std::string name = kNames[t];
    if (!same) faults.push_back("has other bits with a helper that is " + name);
    const bool helped = leader_panels < panels;
    if (timing != Timing::kUnforced && helped != (timing < Timing::kTooLate))
      faults.push_back("leaves the wrong panels to a helper that is " + name);
  }
  return faults;
}

}  // namespace

int check_helper(const std::vector<TestCell>& cells) {
  int failures = 0;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    for (const bool backward : {false, true}) {
      const Dtype dtype = backward ? Dtype::kFloat64 : Dtype::kFloat32;
      const TestCell& cell = find_cell(cells, "lstm", dtype, /*resets=*/false);
      // Even the widest panels are then so many that a leader goes on into only some of a share.
      const Call call{1, 1, 1, 33, backward ? 259 : 131};
      const Problem p = problem_of(backward ? *cell.backward : *cell.forward, dtype, call, true);
      for (const std::string& fault : set.supported ? check(p, set.kernels(dtype)) : Faults{}) {
        std::printf("%s, backward %d: one row's product %s\n", set.name, backward, fault.c_str());
        ++failures;
      }
    }
  }
  return failures;
}

}  // namespace jaxrnn
