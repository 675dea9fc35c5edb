// The backup of a tensor-core kernel in float32.
//
// The tensor cores multiply float32 as scaled float16, which cannot hold every operand
// (gpu/tensor/mixing.cuh and watch.cuh). So each row ends by storing its states, and how many of
// its steps are left. The backup is launched next, with no word to the host. It runs those steps
// with float32's exponent, from those states, and returns at once if there are none.
//
// A small problem's backup is the portable kernel, in true float32. Its multiply-adds would be many
// times slower than XLA's scan on a large one, which gets the TF32 backup (backup_launch.h).
//
// A window has neither. It only reports the rows, and XLA runs them (jaxrnn/_dense/windows.py).
#pragma once

#include <optional>
#include <variant>

#include "plan/backup_launch.h"
#include "plan/gpu_plan.h"

namespace jaxrnn {

struct HandOver {
  std::variant<PortablePlan, BackupPlan> plan;
  int64_t unfinished_at;  // the 32-bit word of the workspace where `Arrays::unfinished` begins
  double step_clocks;     // as in PortablePlan
};

// False if the plan's kernel takes every operand.
bool may_hand_over(const Problem& p, const GpuPlan& plan);

// None if there is nothing to hand over, or the call is a window.
std::optional<HandOver> plan_hand_over(const Problem& p, const Device& device, const GpuPlan& plan);

}  // namespace jaxrnn
