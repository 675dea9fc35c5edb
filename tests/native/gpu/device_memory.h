// A case's arrays on the GPU. Each is an allocation with no slack, so a sanitizer sees its ends.
#pragma once

#include <stdexcept>
#include <vector>

#include "gpu/vendor.h"

namespace jaxrnn {

inline void require(const Failure& failure) {
  if (failure) throw std::runtime_error(*failure);
}

class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory() {
    for (const Copy& copy : copies_) GPU(Free)(copy.device);
  }

  void* place(void* host, size_t bytes) {
    if (bytes == 0) return nullptr;
    void* device = nullptr;
    require(gpu::check(GPU(Malloc)(&device, bytes), "allocating"));
    copies_.push_back({host, device, bytes});
    require(gpu::check(GPU(Memcpy)(device, host, bytes, GPU(MemcpyDefault)), "copying to the GPU"));
    return device;
  }

  // Waits for the kernels, whose errors it reports.
  void fetch() {
    for (const auto& [host, device, bytes] : copies_)
      require(
          gpu::check(GPU(Memcpy)(host, device, bytes, GPU(MemcpyDefault)), "running the kernel"));
  }

 private:
  struct Copy {
    void *host, *device;
    size_t bytes;
  };

  std::vector<Copy> copies_;
};

// Gives `arrays` a dirty workspace, calls `launch()`, and waits for its kernels.
template <class Launch>
void launch_with_workspace(size_t bytes, SharedArrays& arrays, Launch launch) {
  std::vector<uint8_t> workspace(bytes, 0xff);
  DeviceMemory memory;
  arrays.workspace = memory.place(workspace.data(), bytes);
  require(launch());
  memory.fetch();
}

}  // namespace jaxrnn
