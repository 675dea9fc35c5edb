#include "gpu/compile/module.h"

#include <memory>
#include <tuple>

#include "gpu/compile/driver.h"
#include "gpu/compile/images.h"
#include "gpu/compile/memo.h"

namespace jaxrnn::gpu {

class Module {
 public:
  int ordinal;
  int shared_bytes;  // the device's limit
  void* handle;
  // By name, and by whether the limits on shared memory and on clusters have been lifted.
  mutable Memo<std::tuple<std::string, bool, bool>, void*> kernels;
};

void prefetch_module(int ordinal, const std::string& source) {
  const driver::Card* card = nullptr;
  if (!driver::describe(ordinal, card)) prefetch_image(source, card->architecture);
}

Failure load_module(int ordinal, const std::string& source, const Module*& module) {
  static auto& modules = *new Memo<std::pair<int, std::string>, std::unique_ptr<Module>>;
  const std::unique_ptr<Module>* loaded = nullptr;
  const Failure failure = modules.get({ordinal, source}, loaded, [&](auto& made) -> Failure {
    const driver::Card* card = nullptr;
    const std::string* image = nullptr;
    if (Failure failure = driver::describe(ordinal, card)) return failure;
    if (Failure failure = get_image(source, card->architecture, image)) return failure;
    made.reset(new Module{ordinal, card->limits.shared_bytes, nullptr, {}});
    const driver::Scope scope(ordinal);
    return scope.failure ? scope.failure : driver::load(*image, made->handle);
  });
  if (!failure) module = loaded->get();
  return failure;
}

Failure launch_kernel(const Module& module, const char* name, const Geometry& geometry,
                      Stream stream, const void* argument) {
  const driver::Scope scope(module.ordinal);
  if (scope.failure) return scope.failure;
  // Always to the device's limit, so that two threads with different needs cannot undo each other.
  const bool wide = geometry.shared_bytes > 48 * 1024, clusters = geometry.cluster > 1;
  void* const* kernel = nullptr;
  Failure failure = module.kernels.get({name, wide, clusters}, kernel, [&](void*& found) {
    return driver::find_kernel(module.handle, name, wide ? module.shared_bytes : 0, clusters,
                               found);
  });
  if (!failure) failure = driver::launch(*kernel, geometry, stream, argument);
  return failure ? "kernel " + (name + (": " + *failure)) : failure;
}

}  // namespace jaxrnn::gpu
