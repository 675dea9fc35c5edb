// The part of HIP's API that is used. .ci/check_hip_api.cc holds it to HIP's headers.
#pragma once

#include <cstddef>

namespace jaxrnn::gpu::hip {

// Attributes of a device.
constexpr int kCooperativeLaunch = 10, kMultiprocessors = 63, kSharedBytes = 74;
constexpr int kKilohertz = 5, kL2Bytes = 19, kMemoryBits = 59, kMemoryKilohertz = 60;

constexpr int kRelaxedCapture = 2;
constexpr unsigned kNonBlockingStream = 1;

// hipDeviceProp_t, whose layout the suffix of hipGetDevicePropertiesR0600 fixes.
struct alignas(8) Properties {
  char before[1160], architecture[256], after[56];
};

}  // namespace jaxrnn::gpu::hip

#define JAXRNN_HIP_GEOMETRY unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned

#define JAXRNN_HIP_5_FUNCTIONS(F)                                             \
  F(hipGetDevice, int*)                                                       \
  F(hipSetDevice, int)                                                        \
  F(hipDeviceGetAttribute, int*, int, int)                                    \
  F(hipThreadExchangeStreamCaptureMode, int*)                                 \
  F(hipModuleLoadData, void**, const void*)                                   \
  F(hipModuleGetFunction, void**, void*, const char*)                         \
  F(hipMemsetAsync, void*, int, size_t, void*)                                \
  F(hipModuleLaunchKernel, void*, JAXRNN_HIP_GEOMETRY, void*, void**, void**) \
  F(hipModuleGetGlobal, void**, size_t*, void*, const char*)                  \
  F(hipStreamCreateWithFlags, void**, unsigned)                               \
  F(hipStreamSynchronize, void*)                                              \
  F(hipStreamDestroy, void*)                                                  \
  F(hipMemcpyDtoHAsync, void*, void*, size_t, void*)

#define JAXRNN_HIP_6_FUNCTIONS(F)                  \
  F(hipGetDevicePropertiesR0600, Properties*, int) \
  F(hipModuleLaunchCooperativeKernel, void*, JAXRNN_HIP_GEOMETRY, void*, void**)
