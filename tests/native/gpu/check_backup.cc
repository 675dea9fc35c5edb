// The TF32 backup, on problems so small that the planner would give them the portable kernel.
#include "gpu/checks.h"
#include "plan/backup_plan.h"

namespace jaxrnn {
namespace {

struct Trial {
  const char* cell;
  Call call;
  BackupTile tile;
  int multiprocessors;
  int batches;  // at least, into which a lack of room cuts the rows
};

// The first two are enough for the emulator.
constexpr Trial kTrials[] = {
    {"gru", {1, 2, 21, 4, 70, false, false, true, true}, {128, 16, 3, true}, 5, 2},
    {"normed", {1, 1, 9, 3, 68, true, true, true, true}, {256, 32, 4, false}, 3, 1},
    {"lstm", {1, 1, 150, 3, 128, true, false, true, true}, {256, 128, 3, false}, 3, 1},
    {"tanh", {2, 2, 75, 6, 300, true, false, true, true}, {128, 64, 3, false}, 7, 3},
    {"linear", {1, 1, 40, 5, 257, false, true, false, false}, {256, 32, 3, true}, 6, 1},
    {"bottleneck", {1, 2, 5, 4, 150, false, false, true, true}, {128, 32, 6, true}, 4, 1},
    {"early_gru", {1, 1, 33, 4, 132, false, false, true, true}, {128, 128, 3, false}, 8, 1},
    {"adaptive", {1, 2, 5, 4, 190, true, false, true, true}, {256, 16, 3, true}, 4, 1},
};

Faults check(const TestCell& cell, const Trial& trial, const Device& device) {
  Device small = device;
  small.multiprocessors = trial.multiprocessors;
  Launcher launcher(device, [&](const Problem& p, int64_t words) {
    BackupPlan plan = plan_backup(p, small, words).value();
    while (ceil_div(p.batch, plan.batch) < trial.batches)
      plan = plan_backup(p, small, words -= words / 8).value();
    plan.tile = trial.tile;
    return plan;
  });
  const auto run = [&](const Problem& p, Arrays arrays) {
    launcher.launch(p, plan_tensor(p, device).value(), arrays);
  };
  const Backend card{card_memory(), run};
  Faults faults;
  // The first hands over every row at once. The second stops some rows, each at a step of its own.
  for (const Spread spread : {Spread::kUnits, Spread::kFaintRows}) {
    for (const auto& fault :
         Case(cell, trial.call, false, spread).check(card, card, {Mode::kApart}))
      faults.push_back(fault);
    if (!launcher.handed_over() && spread == Spread::kUnits)
      faults.push_back("the backup did not run");
  }
  return faults;
}

}  // namespace

void add_backup_jobs(const std::vector<TestCell>& cells, const Device& device, int stride,
                     Jobs& jobs) {
  for (const Trial& trial : kTrials) {
    if (&trial - kTrials >= std::max<int>(2, std::size(kTrials) / stride)) break;
    const TestCell& cell = find_cell(cells, trial.cell, Dtype::kFloat32, trial.call.ragged);
    jobs.push_back({cell.title() + " backup", "H " + std::to_string(trial.call.hidden),
                    [&cell, &trial, device] { return check(cell, trial, device); }});
  }
}

}  // namespace jaxrnn
