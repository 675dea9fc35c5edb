#include "gpu/device_query.h"

#include <algorithm>
#include <mutex>

#include "gpu/compile/driver.h"
#include "gpu/compile/images.h"
#include "gpu/compile/memo.h"
#include "gpu/matrix_check.h"

namespace jaxrnn::gpu {
namespace {

// Proves that the compiler works, and stands for all the loops in questions to the driver.
constexpr char kStandIn[] = "extern \"C\" __global__ void stand_in() {}";

std::mutex mutex;
std::optional<Device> restriction;

Failure query(int ordinal, Device& device) {
  const driver::Card* card = nullptr;
  const std::string* image = nullptr;
  if (Failure failure = driver::describe(ordinal, card)) return failure;
  if (Failure failure = get_image(kStandIn, card->architecture, image)) return failure;
  device = card->limits;
  if (!card->has_clusters) return {};

  const driver::Scope scope(ordinal);
  void *module = nullptr, *kernel = nullptr;
  Failure failure = scope.failure;
  if (!failure) failure = driver::load(*image, module);
  if (!failure)
    failure = driver::find_kernel(module, "stand_in", device.shared_bytes, true, kernel);
  return failure ? failure : driver::count_clusters(kernel, device);
}

}  // namespace

Failure describe_device(int ordinal, Device& device) {
  static auto& known = *new Memo<int, Device>;
  const Device* found = nullptr;
  const auto make = [&](Device& made) { return query(ordinal, made); };
  if (Failure failure = known.get(ordinal, found, make)) return failure;
  device = *found;
  std::unique_lock lock(mutex);
  if (restriction) {
    device.multiprocessors = std::clamp(restriction->multiprocessors, 1, device.multiprocessors);
    device.shared_bytes = std::min(device.shared_bytes, restriction->shared_bytes);
    device.tensor_cores &= restriction->tensor_cores;
    device.warpgroups &= restriction->warpgroups;
    device.roles_apart &= restriction->roles_apart;
    device.cooperative &= restriction->cooperative;
    if (restriction->matrix_cores == MatrixCores::kNone) device.matrix_cores = MatrixCores::kNone;
    device.barred = restriction->barred;
    device.only = restriction->only;
    for (int n = 0; n <= kLargestCluster; ++n) {
      device.clusters[n] = std::min(device.clusters[n], restriction->clusters[n]);
    }
  }
  lock.unlock();
  // A card with `tensor_cores` has the instruction that the tests run on Hopper, so it needs no
  // check.
  if (!device.tensor_cores && device.matrix_cores != MatrixCores::kNone &&
      !matrix_cores_work(ordinal))
    device.matrix_cores = MatrixCores::kNone;
  return {};
}

void restrict_devices(const std::optional<Device>& limits) {
  const std::lock_guard lock(mutex);
  restriction = limits;
}

}  // namespace jaxrnn::gpu
