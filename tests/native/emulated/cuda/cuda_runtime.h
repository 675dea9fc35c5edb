// As much of CUDA's runtime as the tensor-core kernels' launcher uses, on the emulated GPU. That is
// a card with an H100's limits, of the architecture that __CUDA_ARCH__ names.
#pragma once

#include <cstdlib>
#include <map>
#include <utility>

#include "cuda/intrinsics.h"

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaMemcpyKind { cudaMemcpyDefault };

inline const char* cudaGetErrorString(cudaError_t) { return "invalid value"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }

inline cudaError_t cudaMalloc(void** to, size_t bytes) {
  return posix_memalign(to, 256, bytes) ? cudaErrorInvalidValue : cudaSuccess;
}
inline cudaError_t cudaFree(void* pointer) { return std::free(pointer), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return std::memset(to, value, bytes), cudaSuccess;
}

// Each attribute is its own value.
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount = 132,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 227 << 10,
  cudaDevAttrCooperativeLaunch = 1,
};
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute, cudaSuccess;
}

enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributeNonPortableClusterSizeAllowed,
};
inline std::map<std::pair<const void*, cudaFuncAttribute>, unsigned> kernel_attributes;
inline cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute which, int value) {
  return kernel_attributes[{kernel, which}] = value, cudaSuccess;
}

// Those of a time loop, whose launch bounds are lost here.
struct cudaFuncAttributes {
  int ptxVersion = __CUDA_ARCH__ / 10, maxThreadsPerBlock = __CUDA_ARCH__ == 900 ? 512 : 256;
};
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

struct cudaLaunchAttribute {
  enum Id { kCluster, kCooperative } id;
  struct {
    dim3 clusterDim;
    int cooperative;
  } val;
};
constexpr auto cudaLaunchAttributeClusterDimension = cudaLaunchAttribute::kCluster,
               cudaLaunchAttributeCooperative = cudaLaunchAttribute::kCooperative;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs = nullptr;
  unsigned numAttrs = 0;
};

inline cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void*,
                                                  const cudaLaunchConfig_t* config) {
  return *count = cudaDevAttrMultiProcessorCount / config->attrs->val.clusterDim.x, cudaSuccess;
}

template <class... Arguments>
cudaError_t launch_within_limits(const cudaLaunchConfig_t& config, const void* kernel, void**,
                                 const Arguments&... arguments) {
  const auto allowed = [&](cudaFuncAttribute which) { return kernel_attributes[{kernel, which}]; };
  emulation::Grid grid{config.gridDim.x, config.blockDim.x, unsigned(config.dynamicSmemBytes)};
  unsigned most = cudaDevAttrMultiProcessorCount;
  if (config.numAttrs && config.attrs->id == cudaLaunchAttributeCooperative) {
    grid.at_once = grid.blocks;
  } else if (config.numAttrs) {
    grid.at_once = config.attrs->val.clusterDim.x;
    most = allowed(cudaFuncAttributeNonPortableClusterSizeAllowed) ? 16 : 8;
  }
  if (grid.at_once > most ||
      grid.shared_bytes > max(48u << 10, allowed(cudaFuncAttributeMaxDynamicSharedMemorySize)))
    return cudaErrorInvalidValue;
  emulation::launch(grid, kernel, arguments...);
  return cudaSuccess;
}

// These take the kernel's arguments from where they expand: `launch_kernel`, and `launch_waves`.
#define cudaLaunchKernel(kernel, grid, block, pointers, bytes, stream) \
  launch_within_limits({grid, block, size_t(bytes), stream}, kernel, pointers, arguments...)
#define cudaLaunchCooperativeKernel(...) cudaErrorInvalidValue
#define cudaLaunchKernelExC(config, kernel, pointers) \
  launch_within_limits(*config, kernel, pointers, call)
