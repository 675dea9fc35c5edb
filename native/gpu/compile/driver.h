// The only switch between CUDA and HIP in host code. A module links cuda_driver.cc or
// hip_driver.cc.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gpu/compile/module.h"
#include "plan/device.h"

namespace jaxrnn::gpu::driver {

// How the vendor's run-time compiler is called.
struct Dialect {
  const char* name;
  const char* prefix;    // of its functions
  const char* code;      // its word for machine code, in those that fetch it
  const char* builtins;  // a library that it needs, less the version; null if it finds its own
  bool concurrent;       // whether several threads may compile at once
  bool knows_version;    // hipRTC does not: that of ROCm 7.2.4 says that it is 9.0
};
const Dialect& dialect();

std::vector<const char*> compiler_options(int major, int minor);

// These three touch no device's context.

struct Card {
  std::string architecture;
  Device limits;  // without clusters, which only a kernel can count
  bool has_clusters;
};
Failure describe(int ordinal, const Card*& card);

// A device that this process already uses.
std::optional<int> device_in_use();

bool captures_cooperative_launches();

// Makes a device current on this thread for a while. All that follows needs one.
class Scope {
 public:
  explicit Scope(int ordinal);
  ~Scope();
  Scope(const Scope&) = delete;

  Failure failure;

 private:
  [[maybe_unused]] int previous_ = 0;
};

// These two are safe while a stream is being captured.
Failure load(const std::string& image, void*& module);
// Lets the kernel have `shared_bytes` in all, unless that is 0, and clusters of any size.
Failure find_kernel(void* module, const char* name, int shared_bytes, bool clusters, void*& kernel);

Failure launch(void* kernel, const Geometry& geometry, Stream stream, const void* argument);

// Runs one block of a kernel with no parameter on a stream of its own, waits for it, and reads a
// variable of its module. Safe while another stream is being captured.
Failure run_and_read(void* module, void* kernel, int threads, const char* variable, void* to,
                     size_t bytes);

// Fills `device.clusters`, given a kernel whose limits are lifted.
Failure count_clusters(void* kernel, Device& device);

}  // namespace jaxrnn::gpu::driver
