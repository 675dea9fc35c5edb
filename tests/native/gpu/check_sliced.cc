// The variants of the kernels for misaligned arrays, with every array one element into another.
//
// The kernels that have no such variant meet those arrays in the second run of `check_on_card`.
#include "gpu/checks.h"

namespace jaxrnn {
namespace {

struct Trial {
  const char* cell;
  Dtype dtype;
  int shape, tiles;
  Call call;
};

// Each hidden size is a multiple of 8, at which the usual kernel has its widest accesses.
// check_features.cc has the wide kernel that forms x·W itself.
constexpr Trial kTrials[] = {
    {"gru", Dtype::kBfloat16, /*wide*/ 13, 1, {1, 2, 19, 6, 40, true, false, true, true}},
    {"tanh", Dtype::kFloat32, /*wide*/ 13, 1, {2, 1, 5, 6, 72, false, true, true, true}},
    {"gru", Dtype::kFloat32, /*bulk*/ 12, 1, {1, 1, 5, 3, 136, false, false, true, true}},
    {"tanh", Dtype::kFloat16, /*streamed*/ 16, 1, {1, 2, 5, 3, 264, false, false, true, true}},
    {"tanh", Dtype::kBfloat16, /*direct*/ 19, 1, {1, 1, 3, 5, 48, false, true, true, true}},
};

Faults check(const TestCell& cell, const Trial& trial, const Device& device) {
  Launcher launcher(device);
  const auto run = [&](const Problem& p, Arrays arrays) {
    launcher.launch(p, fit_shape(p, device, trial.shape, trial.tiles).value(), arrays);
  };
  const Backend sliced{sliced_card_memory(), run};
  return Case(cell, trial.call, /*exact=*/false).check(sliced, sliced, {Mode::kApart});
}

}  // namespace

void add_sliced_jobs(const std::vector<TestCell>& cells, const Device& device, Jobs& jobs) {
  Device small = device;  // a whole card would give every row a team of its own
  small.multiprocessors = std::min(device.multiprocessors, 12);
  for (const Trial& trial : kTrials) {
    const Shape& shape = kShapes[trial.shape];
    if ((shape.direct || shape.exchange == Exchange::kBulk) && !device.warpgroups) continue;
    const TestCell& cell = find_cell(cells, trial.cell, trial.dtype, /*resets=*/true);
    jobs.push_back({cell.title() + " shape " + std::to_string(trial.shape) + " sliced",
                    "H " + std::to_string(trial.call.hidden),
                    [&cell, &trial, small] { return check(cell, trial, small); }});
  }
}

}  // namespace jaxrnn
