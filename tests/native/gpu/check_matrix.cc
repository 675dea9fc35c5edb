// The portable kernel on each vendor's matrix cores, by the plans of small devices.
#include "gpu/checks.h"

namespace jaxrnn {
namespace {

struct MatrixTrial {
  const char* cell;
  Call call;
  int multiprocessors;
  int units;         // of a block
  int slices;        // where the pass can have several
  const char* plan;  // part of the description of every pass, on every card
};

// Where the teams are few, each takes several tiles. Five steps use both slots under both tags.
constexpr MatrixTrial kTrials[] = {
    {"lstm", {2, 2, 19, 4, 13, false, false, true, true}, 4, 14, 1, "1 block,"},
    {"gru", {1, 1, 7, 3, 67, true, true, false, false}, 1, 68, 2, "7 rows on 1 block,"},
    {"lstm", {1, 2, 11, 5, 100, false, false, true, true}, 3, 40, 4, "3 blocks"},
    {"gru", {1, 1, 3, 5, 150, true, true, true, true}, 10, 16, 2, "10 blocks"},
    {"tanh", {1, 1, 2, 3, 261, false, true, true, true}, 7, 40, 4, "7 blocks"},
    {"peephole", {1, 1, 2, 3, 210, true, false, true, true}, 1, 210, 1, "streamed"},
    {"adaptive", {1, 2, 5, 4, 120, true, false, true, true}, 4, 64, 1, "5 rows on 2 blocks"},
    {"six_gates", {1, 1, 3, 4, 101, false, false, true, true}, 4, 32, 2, "4 blocks"},
    {"early_gru", {1, 2, 5, 4, 110, false, false, true, true}, 4, 56, 2, "2 blocks"},
    {"normed", {1, 1, 7, 3, 99, true, false, true, true}, 2, 56, 1, "7 rows on 2 blocks"},
    {"bottleneck", {2, 1, 5, 4, 18, true, false, true, true}, 2, 18, 1, "1 block,"},
    {"relu", {1, 2, 3, 0, 1, false, false, true, true}, 2, 2, 1, "1 block,"},
};

constexpr MatrixCores kForms[] = {MatrixCores::kMma, MatrixCores::kMfma, MatrixCores::kWmma11,
                                  MatrixCores::kWmma12};

Faults check(const TestCell& cell, const MatrixTrial& trial, MatrixCores cores) {
  Device device{trial.multiprocessors, 64 << 10, false, true, {}};
  device.matrix_cores = cores;
  device.only = {trial.units, trial.slices};
  Faults faults;
  const auto plan_of = [&](const Problem& p) {
    const PortablePlan plan = plan_portable(p, device);
    const std::string detail = describe(plan, p).detail;
    if (plan.kind != PortableKind::kMatrix || detail.find(trial.plan) == std::string::npos)
      faults.push_back("the plan is " + detail);
    return plan;
  };
  const Faults wrong =
      check_on_card(cell, trial.call, /*exact=*/false, Mode::kApart, device, plan_of);
  return wrong.empty() ? faults : wrong;
}

}  // namespace

// With a stride of 1, every trial runs on every form in both types. Otherwise they take turns.
void add_matrix_jobs(const std::vector<TestCell>& cells, int stride, unsigned seed, Jobs& jobs) {
  for (const MatrixTrial& trial : kTrials) {
    const unsigned turn = (&trial - kTrials) * 5 + seed;
    for (unsigned i = 0; i < 2 * std::size(kForms); ++i) {
      const MatrixCores cores = kForms[i % std::size(kForms)];
      if (!card_runs(cores) || (stride > 1 && i != turn % (2 * std::size(kForms)))) continue;
      const Dtype dtype = i < std::size(kForms) ? Dtype::kBfloat16 : Dtype::kFloat16;
      const TestCell& cell = find_cell(cells, trial.cell, dtype, trial.call.ragged);
      jobs.push_back({cell.title() + " matrix " + kMatrixCoresNames[static_cast<int>(cores)],
                      "H " + std::to_string(trial.call.hidden),
                      [&, cores] { return check(cell, trial, cores); }});
    }
  }
}

}  // namespace jaxrnn
