// Describes the GPUs of this machine to the planner.
#pragma once

#include <optional>

#include "plan/device.h"
#include "plan/problem.h"

namespace jaxrnn::gpu {

// Fails if there is no such device, or if this build has no code for it. Answers are cached.
Failure describe_device(int ordinal, Device& device);

// Makes every device pass for a smaller one, so that tests and benchmarks can run what other cards
// would. Limits above the device's own have no effect.
void restrict_devices(const std::optional<Device>& limits);

}  // namespace jaxrnn::gpu
