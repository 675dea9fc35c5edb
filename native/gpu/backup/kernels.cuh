// The TF32 backup for what `kernel_source` has put in the namespace `chosen`.
#pragma once

#include "gpu/backup/loop.cuh"

namespace jaxrnn::gpu::backup {

extern "C" __global__ void __launch_bounds__(kBackupThreads, 1)
    JAXRNN_LOOP(const BackupLaunch call) {
  if (!call.arrays.unfinished[0]) return;
  Problem p = call.problem;
  p.hidden = chosen::kHidden;  // as it is already, but now the compiler folds the index arithmetic
  loop<chosen::Cell, chosen::Tiling>(p, call.plan, call.arrays);
}

}  // namespace jaxrnn::gpu::backup
