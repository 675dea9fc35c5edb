#include <utility>

#include "gpu/checks.h"
#include "gpu/recurrence.h"

namespace jaxrnn {

void Launcher::launch(const Problem& p, const GpuPlan& plan, Arrays arrays,
                      const std::optional<TensorPlan>& spare) {
  handed_over_ = handed_over();
  std::optional<HandOver> hand_over = plan_hand_over(p, device_, plan);
  if (hand_over && backup_of_) hand_over->plan = backup_of_(p, hand_over->unfinished_at);
  gpu::Kernels kernels;
  require(gpu::load_kernels(0, p, device_, {plan, spare, hand_over},
                            gpu::find_misaligned(p, arrays), kernels));
  if (kernels.backup) unfinished_at_ = kernels.backup->unfinished_at;
  const auto room = kernels.backup                             ? gpu_workspace
                    : std::holds_alternative<TensorPlan>(plan) ? tensor_workspace
                                                               : portable_workspace;
  workspace_ = std::vector<int32_t>(room(p).bytes(p) / sizeof(int32_t), -1);
  arrays.workspace = card_memory().place(workspace_.data(), workspace_.size() * sizeof(int32_t));
  require(gpu::launch_recurrence(kernels, p, device_, arrays, nullptr));
}

void Launcher::launch_windows(Problem p, const GpuPlan& plan, Arrays arrays) {
  handed_over_ = handed_over();
  p.is_window = true;
  gpu::Kernels kernels;
  require(
      gpu::load_kernels(0, p, device_, {plan, {}, {}}, gpu::find_misaligned(p, arrays), kernels));
  // After the workspace lie each window's `unfinished`, and a flag that is set.
  const int64_t words = gpu_workspace(p).bytes(p) / sizeof(int32_t), flags = 1 + p.groups * p.batch;
  workspace_ = std::vector<int32_t>(words + 3 * flags + 1, -1);
  arrays.workspace = card_memory().place(workspace_.data(), workspace_.size() * sizeof(int32_t));
  arrays.unfinished = static_cast<int32_t*>(arrays.workspace) + words;
  unfinished_at_ = words + flags;
  const int64_t steps = p.steps;
  const auto run = [&](int64_t begin, int64_t end) {
    p.steps = end - begin, p.times_before = begin, p.times_after = steps - end;
    if (p.reverse) std::swap(p.times_before, p.times_after);
    require(gpu::launch_recurrence(kernels, p, device_, arrays, nullptr));
    std::copy(std::begin(arrays.final), std::end(arrays.final), arrays.initial);
    arrays.unfinished_before = std::exchange(arrays.unfinished, arrays.unfinished + flags);
  };
  run(0, 1), run(1, steps);
  arrays.unfinished_before = arrays.unfinished + flags;
  run(0, steps);
}

bool Launcher::handed_over() {
  const auto at = std::exchange(unfinished_at_, {});
  return std::exchange(handed_over_, false) || (at && workspace_[*at]);
}

Faults check_on_card(const TestCell& cell, const Call& call, bool exact, Mode again,
                     const Device& device, const std::function<GpuPlan(const Problem&)>& plan_of,
                     bool thorough) {
  bool has_variants = false;
  for (Mode mode : {Mode::kInPlace, again}) {
    for (const Problem& p : problems_of(cell, call, exact, mode)) {
      const std::string source = kernel_source(p, plan_of(p), device);
      gpu::prefetch_kernels(0, p, device, {plan_of(p), {}, plan_hand_over(p, device, plan_of(p))});
      has_variants |= gpu::variant_source(p, plan_of(p), device, {true, true}) != source;
    }
  }
  Launcher launcher(device);
  const auto run = [&](const Problem& p, Arrays arrays) { launcher.launch(p, plan_of(p), arrays); };
  const Backend card{card_memory(), run}, sliced{sliced_card_memory(), run};
  Faults faults = Case(cell, call, exact).check(card, has_variants ? card : sliced, {again});
  if (thorough && call.directions == 1 && call.steps > 1 && cell.dtype == Dtype::kFloat32) {
    const Backend windows{card_memory(), [&](const Problem& p, Arrays arrays) {
                            may_hand_over(p, plan_of(p)) && !p.backward
                                ? launcher.launch_windows(p, plan_of(p), arrays)
                                : run(p, arrays);
                          }};
    Call whole = call;
    whole.ragged = false;
    for (const auto& fault : Case(cell, whole, exact).check(windows, windows, {}))
      faults.push_back("in windows, " + fault);
  }
  if (launcher.handed_over()) faults.push_back("the backup ran steps of ordinary numbers");
  if (!thorough || cell.dtype != Dtype::kFloat32 || (exact && !cell.scale_free)) return faults;
  for (const Spread spread : kSpreads) {
    if (spread == Spread::kRowsAndSteps && !cell.scale_free) continue;
    for (const auto& fault : Case(cell, call, exact, spread).check(card, card, {}))
      faults.push_back(fault);
    if (launcher.handed_over() && spread == Spread::kRowsAndSteps)
      faults.push_back("the backup ran steps that need only their own scales");
  }
  return faults;
}

}  // namespace jaxrnn
