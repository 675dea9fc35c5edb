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
    for (const Copy& copy : copies_) cudaFree(copy.device);
  }

  void* place(void* host, size_t bytes) {
    if (bytes == 0) return nullptr;
    void* device = nullptr;
    require(gpu::check(cudaMalloc(&device, bytes), "allocating"));
    copies_.push_back({host, device, bytes});
    require(gpu::check(cudaMemcpy(device, host, bytes, cudaMemcpyDefault), "copying to the GPU"));
    return device;
  }

  // Waits for the kernels, whose errors it reports.
  void fetch() {
    for (const auto& [host, device, bytes] : copies_)
      require(gpu::check(cudaMemcpy(host, device, bytes, cudaMemcpyDefault), "running the kernel"));
  }

 private:
  struct Copy {
    void *host, *device;
    size_t bytes;
  };

  std::vector<Copy> copies_;
};

}  // namespace jaxrnn
