// card.h for the first NVIDIA GPU. It compiles with $JAXRNN_NVRTC, and caches in $JAXRNN_CACHE_DIR.
#include <cstdlib>

#include "cells.h"
#include "gpu/card.h"
#include "gpu/compile/driver.h"
#include "gpu/compile/images.h"
#include "gpu/compile/library.h"
#include "gpu/device_query.h"

#define MEMORY_FUNCTIONS(F)        \
  F(cuMemAlloc_v2, void**, size_t) \
  F(cuMemFree_v2, void*)           \
  F(cuMemcpy, void*, void*, size_t)

namespace jaxrnn {
namespace {

class CudaMemory : public Memory {
 public:
  CudaMemory() {
    MEMORY_FUNCTIONS(JAXRNN_REQUIRE)
    require(library.failure);
    require(scope_.failure);
  }

  void* place(void* host, size_t bytes) override {
    if (bytes == 0) return nullptr;
    void* device = nullptr;
    check(cuMemAlloc_v2(&device, bytes), "allocating");
    check(cuMemcpy(device, host, bytes), "copying to the GPU");
    copies_.push_back({host, device, bytes});
    return device;
  }

  void fetch() override {
    for (const auto& [host, device, bytes] : copies_) {
      check(cuMemcpy(host, device, bytes), "running the kernel");
      check(cuMemFree_v2(device), "freeing");
    }
    copies_.clear();
  }

 private:
  struct Copy {
    void *host, *device;
    size_t bytes;
  };

  static void check(int status, const char* doing) {
    if (status) require(doing + (": CUDA error " + std::to_string(status)));
  }

  gpu::Library library{"libcuda.so.1"};
  MEMORY_FUNCTIONS(JAXRNN_DECLARE)
  const gpu::driver::Scope scope_{0};
  std::vector<Copy> copies_;
};

std::string setting(const char* name) {
  if (!std::getenv(name)) require(name + std::string(" is not set; run.sh does that"));
  return std::getenv(name);
}

}  // namespace

Device open_card() {
  gpu::use_toolchain({{setting("JAXRNN_NVRTC")},
                      "Set JAXRNN_NVRTC to the path of libnvrtc",
                      setting("JAXRNN_CACHE_DIR")});
  Device device;
  require(gpu::describe_device(0, device));
  std::atexit(gpu::finish_prefetching);
  return device;
}

bool card_runs(MatrixCores cores) { return is_mma(cores); }

Memory& card_memory() {
  static auto& memory = *new CudaMemory;
  return memory;
}

}  // namespace jaxrnn
