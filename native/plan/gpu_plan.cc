#include "plan/gpu_plan.h"

#include <algorithm>

#include "plan/backup_plan.h"
#include "plan/ragged_plan.h"

namespace jaxrnn {

GpuPlan plan_gpu(const Problem& p, const Device& device) {
  if (const auto plan = plan_tensor(p, device)) return *plan;
  return plan_portable(p, device);
}

Workspace gpu_workspace(const Problem& p) {
  const Workspace a = tensor_workspace(p), b = portable_workspace(p);
  return {std::max(a.fixed, b.fixed), std::max(a.per_group, b.per_group),
          std::max(a.per_row, b.per_row) + backup_row_bytes(p)};
}

Problem with_typical_sizes(const Problem& p) {
  const auto settled = [](int64_t size, int64_t typical) {
    return size == kUnknown ? typical : std::max<int64_t>(size, 1);
  };
  Problem assumed = p;
  assumed.groups = settled(p.groups, 1);
  assumed.batch = settled(p.batch, 32);
  assumed.hidden = settled(p.hidden, 1);
  assumed.steps = p.steps == kUnknown ? kTypicalSteps : p.steps;
  return assumed;
}

Choice gpu_choice(const Problem& p, const Device& device) {
  const Problem assumed = with_typical_sizes(p);
  const GpuPlan first = plan_gpu(assumed, device);
  Choice choice = std::visit([&](const auto& plan) { return describe(plan, assumed); }, first);
  if (const auto spare = plan_spare(assumed, device, first); spare && pays_for_ordering(first))
    choice.detail += "; for short rows, clusters: " + describe(*spare, assumed).detail;
  return choice;
}

}  // namespace jaxrnn
