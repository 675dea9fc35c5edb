// The portable recurrence against the float64 loop. It runs on a GPU, or on the emulated one.
#include <cstdio>

#include "../case.h"
#include "device_memory.h"
#include "gpu/portable/launch.h"

namespace {

using namespace jaxrnn;

struct Trial {
  const char* cell;
  Dtype dtype;
  Call call;
  int multiprocessors;
  bool cooperative;
  const char* plan;  // part of the description of both passes
};

constexpr Dtype kF16 = Dtype::kFloat16, kBf16 = Dtype::kBfloat16;
constexpr Dtype kF32 = Dtype::kFloat32, kF64 = Dtype::kFloat64;

// Where the teams are few, each takes several tiles.
constexpr Trial kTrials[] = {
    {"lstm", kF32, {2, 2, 15, 4, 5, false, false, true, true}, 4, true, "15 rows on 1 block,"},
    {"gru", kF16, {1, 1, 7, 3, 33, true, true, false, false}, 1, true, "7 rows on 1 block,"},
    {"rnn_relu", kF64, {1, 2, 3, 0, 1, false, false, true, true}, 2, true, "1 block,"},
    {"gru", kBf16, {1, 1, 2, 3, 112, false, false, true, true}, 1, false, "shared memory"},
    {"peephole_lstm", kF64, {1, 1, 3, 3, 90, true, false, true, true}, 2, false, "streamed"},
    {"lstm", kF32, {1, 2, 5, 4, 170, false, false, true, true}, 4, true, "blocks"},
    {"rnn_tanh", kF64, {1, 1, 9, 5, 261, true, true, true, true}, 6, true, "blocks"},
    {"gru", kF32, {1, 2, 2, 3, 259, false, false, true, true}, 2, false, "global memory"},
    {"lstm", kF64, {1, 1, 1, 2, 257, true, true, false, false}, 2, false, "global memory"},
};

// Prints whatever is wrong, and returns how many things are.
int check(const Trial& trial) {
  int failures = 0;
  const auto report = [&](const std::string& fault) {
    ++failures;
    std::printf("%s, H %d: %s\n", trial.cell, trial.call.hidden, fault.c_str());
  };
  const auto pass = [&](const Problem& p, auto arrays) {
    const PortablePlan plan =
        plan_portable(p, {trial.multiprocessors, 64 << 10, false, trial.cooperative, {}});
    const std::string detail = describe(plan, p).detail;
    if (detail.find(trial.plan) == std::string::npos) report("the plan is " + detail);
    launch_with_workspace(portable_workspace(p).bytes(p), arrays,
                          [&] { return gpu::launch_portable(p, plan, arrays, nullptr); });
  };

  Case test(*find_cell(trial.cell), trial.dtype, trial.call);
  const auto run = [&](Mode mode) { return test.run<DeviceMemory>(pass, mode); };
  for (const auto& fault : test.faults(run(Mode::kApart), run(Mode::kInPlace))) report(fault);
  return failures;
}

}  // namespace

int main() try {
  int failures = 0;
  for (const Trial& trial : kTrials) failures += check(trial);
  std::printf("portable kernel: %zu cases, %d faults\n", std::size(kTrials), failures);
  return failures > 0;
} catch (const std::exception& error) {
  std::printf("error: %s\n", error.what());
  return 1;
}
