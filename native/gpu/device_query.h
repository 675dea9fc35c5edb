// Describes the GPUs of this machine to the planner.
#pragma once

#include <optional>

#include "plan/device.h"
#include "program/failure.h"

namespace jaxrnn::gpu {

// Fails if there is no such device, or if no compiler can make code for it. Touches no other
// device. Answers are cached, and failures are not.
Failure describe_device(int ordinal, Device& device);

// Makes every device pass for a smaller one, so that tests and benchmarks can run what other cards
// would. Limits above the device's own have no effect.
void restrict_devices(const std::optional<Device>& limits);

}  // namespace jaxrnn::gpu
