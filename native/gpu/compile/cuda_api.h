// The part of CUDA's driver API that is used. .ci/check_cuda_api.cc holds it to cuda.h.
#pragma once

#include <cstddef>

namespace jaxrnn::gpu::cuda {

constexpr int kInvalidValue = 1, kNotSupported = 801, kInvalidClusterSize = 912;

// Attributes of a device.
constexpr int kMultiprocessors = 16, kMajor = 75, kMinor = 76, kCooperativeLaunch = 95,
              kSharedBytesOptIn = 97, kClusterLaunch = 120, kMpsEnabled = 133;
constexpr int kKilohertz = 13, kMemoryKilohertz = 36, kMemoryBits = 37, kL2Bytes = 38,
              kFloat64Ratio = 87;
// Of a kernel.
constexpr int kStaticSharedBytes = 1, kDynamicSharedBytes = 8, kLargeClusters = 14;
// Of a launch.
constexpr int kCooperative = 2, kClusterDimension = 4;

constexpr int kRelaxedCapture = 2;
constexpr unsigned kNonBlockingStream = 1;

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned count;
};

}  // namespace jaxrnn::gpu::cuda

// Every driver for CUDA 12 has these.
#define JAXRNN_CUDA_FUNCTIONS(F)                                            \
  F(cuInit, unsigned)                                                       \
  F(cuGetErrorString, int, const char**)                                    \
  F(cuDeviceGetCount, int*)                                                 \
  F(cuDeviceGet, int*, int)                                                 \
  F(cuDeviceGetAttribute, int*, int, int)                                   \
  F(cuDevicePrimaryCtxGetState, int, unsigned*, int*)                       \
  F(cuDevicePrimaryCtxRetain, void**, int)                                  \
  F(cuCtxPushCurrent_v2, void*)                                             \
  F(cuCtxPopCurrent_v2, void**)                                             \
  F(cuThreadExchangeStreamCaptureMode, int*)                                \
  F(cuModuleLoadData, void**, const void*)                                  \
  F(cuModuleGetFunction, void**, void*, const char*)                        \
  F(cuModuleGetGlobal_v2, unsigned long long*, size_t*, void*, const char*) \
  F(cuStreamCreate, void**, unsigned)                                       \
  F(cuStreamSynchronize, void*)                                             \
  F(cuStreamDestroy_v2, void*)                                              \
  F(cuMemcpyDtoHAsync_v2, void*, unsigned long long, size_t, void*)         \
  F(cuFuncGetAttribute, int*, int, void*)                                   \
  F(cuFuncSetAttribute, void*, int, int)                                    \
  F(cuOccupancyMaxActiveClusters, int*, void*, const LaunchConfig*)         \
  F(cuLaunchKernelEx, const LaunchConfig*, void*, void**, void**)           \
  F(cuMemsetD8Async, unsigned long long, unsigned char, size_t, void*)

// From CUDA 12.4.
#define JAXRNN_CUDA_LATER_FUNCTIONS(F)                   \
  F(cuModuleGetFunctionCount, unsigned*, void*)          \
  F(cuModuleEnumerateFunctions, void**, unsigned, void*) \
  F(cuFuncLoad, void*)
