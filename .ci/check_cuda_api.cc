// Compiles only if our declarations of the driver and of NVRTC agree with NVIDIA's headers.
#include <cuda.h>
#include <nvrtc.h>

#include "gpu/compile/compiler.h"
#include "gpu/compile/cuda_api.h"
#include "same_abi.h"

using namespace jaxrnn::gpu;
using namespace jaxrnn::gpu::cuda;

JAXRNN_CUDA_FUNCTIONS(SAME_FUNCTION)
JAXRNN_CUDA_LATER_FUNCTIONS(SAME_FUNCTION)

#define SAME_IN_NVRTC(function, ...) SAME_ABI(nvrtc##function, __VA_ARGS__)
JAXRNN_COMPILER_FUNCTIONS(SAME_IN_NVRTC)
SAME_ABI(nvrtcGetCUBINSize, void*, size_t*)
SAME_ABI(nvrtcGetCUBIN, void*, char*)
static_assert(Signature<const char*, int>::like(&nvrtcGetErrorString));
static_assert(kErrorInSource == NVRTC_ERROR_COMPILATION);

static_assert(kInvalidValue == CUDA_ERROR_INVALID_VALUE);
static_assert(kNotSupported == CUDA_ERROR_NOT_SUPPORTED);
static_assert(kInvalidClusterSize == CUDA_ERROR_INVALID_CLUSTER_SIZE);
static_assert(kMultiprocessors == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kCooperativeLaunch == CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH);
static_assert(kSharedBytesOptIn == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(kClusterLaunch == CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH);
static_assert(kMpsEnabled == CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
static_assert(kKilohertz == CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
static_assert(kMemoryKilohertz == CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
static_assert(kMemoryBits == CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
static_assert(kL2Bytes == CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
static_assert(kFloat64Ratio == CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO);
static_assert(kNonBlockingStream == CU_STREAM_NON_BLOCKING);
static_assert(kStaticSharedBytes == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
static_assert(kDynamicSharedBytes == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(kLargeClusters == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED);
static_assert(kCooperative == CU_LAUNCH_ATTRIBUTE_COOPERATIVE);
static_assert(kClusterDimension == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
static_assert(kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);

static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute));
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value.cooperative));
static_assert(offsetof(LaunchAttribute, value[2]) ==
              offsetof(CUlaunchAttribute, value.clusterDim.z));
static_assert(offsetof(LaunchConfig, block) == offsetof(CUlaunchConfig, blockDimX));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, stream) == offsetof(CUlaunchConfig, hStream));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(offsetof(LaunchConfig, count) == offsetof(CUlaunchConfig, numAttrs));
