#include "plan/hand_over.h"

#include <algorithm>

namespace jaxrnn {

std::optional<HandOver> plan_hand_over(const Problem& p, const Device& device,
                                       const GpuPlan& plan) {
  if (p.dtype != Dtype::kFloat32 || !std::holds_alternative<TensorPlan>(plan)) return {};
  PortablePlan backup = plan_portable(p, device);
  // Idle blocks cost time too, so there are no more than can run at once.
  backup.teams = std::min(backup.teams, device.multiprocessors);
  // Weights that do not fit the chip take all of it to read. Tensor-core plans leave room for the
  // words of that team's barrier.
  if (backup.kind == PortableKind::kGeneral && device.cooperative) {
    backup.teams = 1, backup.team = device.multiprocessors;
    backup.mailbox_bytes = backup.team * sizeof(uint64_t);
  }
  // The end of the workspace is free. It has at least 8 bytes for each row, for the general
  // portable kernel, which as a backup needs them only for the rows that run at once.
  const int64_t words = gpu_workspace(p).bytes(p) / sizeof(int32_t);
  return HandOver{backup, words - (1 + p.groups * p.batch)};
}

}  // namespace jaxrnn
