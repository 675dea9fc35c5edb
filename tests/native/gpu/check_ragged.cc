// The order in which teams take ragged rows, and the choice between a plan and its spare.
#include <numeric>

#include "gpu/checks.h"
#include "gpu/recurrence.h"

namespace jaxrnn {
namespace {

constexpr int kGridShape = 9, kClusterShape = 6;

const gpu::Module* module_of(const Problem& p, const TensorPlan& plan, const Device& device) {
  const gpu::Module* module = nullptr;
  require(gpu::load_module(0, kernel_source(p, plan, device), module));
  return module;
}

// The gates are overwritten in place, so the results are wrong if both plans run.
Faults check_spare(const TestCell& cell, Device device, bool wins) {
  device.multiprocessors = 10, device.clusters.fill(1);
  Launcher launcher(device);
  const auto run = [&](const Problem& p, Arrays arrays) {
    TensorPlan first = fit_shape(p, device, kGridShape, 2).value(),
               second = fit_shape(p, device, kClusterShape, 1).value();
    (wins ? first : second).microseconds *= 100;
    launcher.launch(p, first, arrays, second);
  };
  const Backend card{card_memory(), run};
  const Call call{2, 2, 11, 4, 130, wins, false, true, true};
  Faults faults = Case(cell, call, false).check(card, card, {});
  if (launcher.workspace()[0] != wins) faults.push_back("the slower plan ran");
  for (const auto& fault : Case(cell, call, false, Spread::kFaintRows).check(card, card, {}))
    faults.push_back(fault);
  if (!launcher.handed_over()) faults.push_back("the backup did not run");
  return faults;
}

// Two sets, of two windows each.
Faults check_order(const TestCell& cell, const Device& device) {
  constexpr int kBatch = 4101, kWindow = 2051, kSteps = 30;
  const Problem p =
      problem_of(*cell.forward, cell.dtype, {2, 2, kBatch, kSteps, 130, false, false, true}, false);
  std::mt19937 random;
  std::vector<int32_t> lengths(2 * kBatch), rows(2 * kBatch, -1), expected(2 * kBatch), choice{-1};
  for (int32_t& length : lengths) length = static_cast<int>(random() % (kSteps + 6)) - 3;
  const auto place = [](std::vector<int32_t>& a) {
    return static_cast<int32_t*>(card_memory().place(a.data(), a.size() * sizeof(int32_t)));
  };
  TensorLaunch call{p, fit_shape(p, device, kClusterShape, 1).value(), nullptr, nullptr, 0, 0, {}};
  call.arrays.lengths = place(lengths);
  // The rows are half full, which just makes up for a plan that is 1.9 times as slow.
  call.order = {place(rows), place(choice), 0, {{10, 1}, {19, 8}}};
  require(gpu::launch_kernel(*module_of(p, call.plan, device), "tensor_order",
                             {ceil_div(2 * kBatch, 8), RowOrder::kThreads}, nullptr, &call));
  card_memory().fetch();
  for (int set = 0; set < 2; ++set) {
    const auto length = [&](int row) { return std::clamp(lengths[set * kBatch + row], 0, kSteps); };
    const auto longer = [&](int a, int b) { return length(a) > length(b); };
    const auto first = expected.begin() + set * kBatch;
    std::iota(first, first + kBatch, 0);
    std::stable_sort(first, first + kWindow, longer);
    std::stable_sort(first + kWindow, first + kBatch, longer);
  }
  Faults faults;
  if (rows != expected) faults.push_back("the rows are not in order of length");
  if (choice[0] != 1) faults.push_back("the slower plan was chosen");
  return faults;
}

}  // namespace

void add_ragged_jobs(const std::vector<TestCell>& cells, const Device& device, Jobs& jobs) {
  if (!device.clusters[3]) return;
  const TestCell& cell = find_cell(cells, "tanh", Dtype::kFloat32, false);
  jobs.push_back({cell.title() + " ragged", "the order, and either plan", [&cell, device] {
                    Faults faults = check_order(cell, device);
                    for (const bool wins : {false, true}) {
                      for (const auto& fault : check_spare(cell, device, wins))
                        faults.push_back(fault);
                    }
                    return faults;
                  }});
}

}  // namespace jaxrnn
