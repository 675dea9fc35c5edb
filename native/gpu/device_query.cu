#include "gpu/device_query.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "gpu/vendor.h"

#if !defined(JAXRNN_ROCM)
#include "gpu/tensor/launch.h"
#endif

namespace jaxrnn::gpu {
namespace {

std::mutex mutex;
std::map<int, Device> known;
std::optional<Device> restriction;

__global__ void any_kernel() {}

Failure query_current(int ordinal, Device& device) {
  GPU(FuncAttributes) attributes;
  const auto* kernel = reinterpret_cast<const void*>(any_kernel);
  if (Failure failure =
          check(GPU(FuncGetAttributes)(&attributes, kernel), "finding code for this GPU")) {
    return failure;
  }
  int cooperative = 0;
  for (const auto& [value, attribute] :
       {std::pair{&device.multiprocessors, kMultiprocessorsAttribute},
        {&device.shared_bytes, kSharedBytesAttribute},
        {&cooperative, kCooperativeAttribute}}) {
    if (Failure failure =
            check(GPU(DeviceGetAttribute)(value, attribute, ordinal), "reading the GPU's limits")) {
      return failure;
    }
  }
  device.cooperative = cooperative;
#if defined(JAXRNN_ROCM)
  return {};
#else
  return query_tensor_cores(device);
#endif
}

Failure query(int ordinal, Device& device) {
  int current = 0;
  if (Failure failure = check(GPU(GetDevice)(&current), "finding a GPU")) return failure;
  if (Failure failure = check(GPU(SetDevice)(ordinal), "selecting the GPU")) return failure;
  const Failure failure = query_current(ordinal, device);
  const Failure restored = check(GPU(SetDevice)(current), "selecting the GPU");
  return failure ? failure : restored;
}

}  // namespace

Failure describe_device(int ordinal, Device& device) {
  const std::lock_guard lock(mutex);
  if (!known.count(ordinal)) {
    Device found{};
    if (Failure failure = query(ordinal, found)) return failure;
    known[ordinal] = found;
  }
  device = known[ordinal];
  if (restriction) {
    device.multiprocessors = std::clamp(restriction->multiprocessors, 1, device.multiprocessors);
    device.shared_bytes = std::min(device.shared_bytes, restriction->shared_bytes);
    device.tensor_cores &= restriction->tensor_cores;
    device.warpgroups &= restriction->warpgroups;
    device.cooperative &= restriction->cooperative;
    for (int n = 0; n <= kLargestCluster; ++n) {
      device.clusters[n] = std::min(device.clusters[n], restriction->clusters[n]);
    }
  }
  return {};
}

void restrict_devices(const std::optional<Device>& limits) {
  const std::lock_guard lock(mutex);
  restriction = limits;
}

}  // namespace jaxrnn::gpu
