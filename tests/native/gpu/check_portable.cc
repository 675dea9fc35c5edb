// The portable kernels, resident and general, by the plans of small devices.
#include "gpu/checks.h"

namespace jaxrnn {
namespace {

struct Trial {
  const char* cell;
  Dtype dtype;
  Call call;
  int multiprocessors;
  bool cooperative;
  const char* plan;  // part of the description of every pass
};

constexpr Dtype kF16 = Dtype::kFloat16, kBf16 = Dtype::kBfloat16;
constexpr Dtype kF32 = Dtype::kFloat32, kF64 = Dtype::kFloat64;

// Where the teams are few, each takes several tiles.
constexpr Trial kTrials[] = {
    {"lstm", kF32, {2, 2, 15, 4, 5, false, false, true, true}, 4, true, "15 rows on 1 block,"},
    {"gru", kF16, {1, 1, 7, 3, 33, true, true, false, false}, 1, true, "7 rows on 1 block,"},
    {"relu", kF64, {1, 2, 3, 0, 1, false, false, true, true}, 2, true, "1 block,"},
    {"gru", kBf16, {1, 1, 2, 3, 112, false, false, true, true}, 1, false, "shared memory"},
    {"peephole", kF64, {1, 1, 3, 3, 90, true, false, true, true}, 2, false, "streamed"},
    {"lstm", kF32, {1, 2, 5, 4, 170, false, false, true, true}, 4, true, "blocks"},
    {"tanh", kF64, {1, 1, 9, 5, 261, true, true, true, true}, 6, true, "blocks"},
    {"gru", kF32, {1, 2, 2, 3, 259, false, false, true, true}, 2, false, "global memory"},
    {"lstm", kF64, {1, 1, 1, 2, 257, true, true, false, false}, 2, false, "global memory"},
    {"adaptive", kF32, {1, 2, 5, 4, 190, true, false, true, true}, 4, true, "blocks"},
    {"adaptive", kBf16, {2, 1, 2, 3, 261, false, true, true, true}, 2, false, "global memory"},
    {"minimal", kF16, {1, 2, 6, 4, 21, false, false, true, true}, 2, true, "1 block,"},
    {"six_gates", kF32, {1, 1, 3, 4, 141, false, false, true, true}, 4, true, "blocks"},
    {"early_gru", kF32, {1, 2, 5, 4, 170, false, false, true, true}, 4, true, "blocks"},
    {"normed", kF32, {1, 1, 2, 3, 261, true, false, true, true}, 8, true, "blocks"},
    {"normed", kF64, {1, 2, 7, 3, 21, false, false, true, true}, 2, true, "1 block,"},
    {"bottleneck", kF32, {1, 1, 3, 3, 150, false, true, true, true}, 4, true, "blocks"},
    {"bottleneck", kBf16, {2, 1, 5, 4, 18, true, false, true, true}, 2, true, "1 block,"},
    {"bottleneck", kF64, {1, 1, 2, 3, 260, false, false, true, true}, 2, false, "global memory"},
    {"normed", kF32, {1, 2, 1, 2, 263, false, false, true, true}, 2, false, "global memory"},
    {"balanced", kF32, {1, 1, 3, 4, 70, true, true, true, true}, 2, true, "global memory"},
    {"filter", kF32, {2, 2, 3, 45, 23, false, false, true, true}, 2, true, "each unit"},
    {"filter", kF32, {1, 1, 5, 19, 90, false, true, true, true}, 1, true, "each unit"},
    {"filter", kF16, {1, 2, 7, 11, 61, true, false, true, true}, 1, true, "each unit"},
    {"filter", kBf16, {1, 1, 2, 70, 1, true, true, false, false}, 2, true, "each unit"},
};

Faults check(const TestCell& cell, const Trial& trial) {
  const Device device{trial.multiprocessors, 64 << 10, false, trial.cooperative, {}};
  const auto plan_of = [&](const Problem& p) {
    const PortablePlan plan = plan_portable(p, device);
    const std::string detail = describe(plan, p).detail;
    if (detail.find(trial.plan) == std::string::npos) require("the plan is " + detail);
    return plan;
  };
  const Mode again = cell.name == "adaptive" ? Mode::kInference : Mode::kApart;
  return check_on_card(cell, trial.call, /*exact=*/true, again, device, plan_of);
}

}  // namespace

void add_portable_jobs(const std::vector<TestCell>& cells, Jobs& jobs) {
  for (const Trial& trial : kTrials) {
    const TestCell& cell = find_cell(cells, trial.cell, trial.dtype, trial.call.ragged);
    jobs.push_back({cell.title() + " portable", "H " + std::to_string(trial.call.hidden),
                    [&] { return check(cell, trial); }});
  }
}

}  // namespace jaxrnn
