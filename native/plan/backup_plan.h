// Chooses the TF32 backup's tile and teams.
#pragma once

#include <optional>

#include "plan/backup_launch.h"
#include "plan/device.h"

namespace jaxrnn {

// What a row needs beyond the general portable kernel's workspace, where the loop forms x·W.
int64_t backup_row_bytes(const Problem& p);

// The fastest plan that needs no more than `words` of the workspace. None if the device cannot
// launch cooperatively.
std::optional<BackupPlan> plan_backup(const Problem& p, const Device& device, int64_t words);

}  // namespace jaxrnn
