#include "plan/hand_over.h"

#include <algorithm>

#include "plan/backup_plan.h"

namespace jaxrnn {

bool may_hand_over(const Problem& p, const GpuPlan& plan) {
  return p.dtype == Dtype::kFloat32 && std::holds_alternative<TensorPlan>(plan);
}

std::optional<HandOver> plan_hand_over(const Problem& p, const Device& device,
                                       const GpuPlan& plan) {
  if (p.is_window || !may_hand_over(p, plan)) return {};
  // The end of the workspace is free. It has at least 8 bytes for each row, for the general
  // portable kernel, which as a backup needs them only for the rows that run at once.
  const int64_t words = gpu_workspace(p).bytes(p) / sizeof(int32_t) - (1 + p.groups * p.batch);
  PortablePlan portable = plan_portable(p, device);
  // Idle blocks cost time too, so there are no more than can run at once.
  portable.teams = std::min(portable.teams, device.multiprocessors);
  // Near the size at which the two backups trade places, the portable kernel takes 1.3 to 1.8 times
  // its own estimate. It also forms x·W, from global memory, at about half the rate of h·R.
  const double clocks = 1.5 * portable.step_clocks * (1 + 2.0 * p.features / p.hidden);
  const std::optional<BackupPlan> tf32 = plan_backup(p, device, words);
  if (tf32 && (portable.kind == PortableKind::kGeneral || tf32->step_clocks < clocks))
    return HandOver{*tf32, words, tf32->step_clocks};
  return HandOver{portable, words, clocks};
}

}  // namespace jaxrnn
