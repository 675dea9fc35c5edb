// Compiles only if our declarations of HIP and of hipRTC agree with AMD's headers.
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include "gpu/compile/compiler.h"
#include "gpu/compile/hip_api.h"
#include "same_abi.h"

using namespace jaxrnn::gpu;
using namespace jaxrnn::gpu::hip;

JAXRNN_HIP_5_FUNCTIONS(SAME_FUNCTION)
static_assert(Signature<const char*, int>::like(&hipGetErrorString));

#if HIP_VERSION_MAJOR >= 6
JAXRNN_HIP_6_FUNCTIONS(SAME_FUNCTION)
static_assert(offsetof(Properties, architecture) == offsetof(hipDeviceProp_t, gcnArchName));
#endif

#define SAME_IN_HIPRTC(function, ...) SAME_ABI(hiprtc##function, __VA_ARGS__)
JAXRNN_COMPILER_FUNCTIONS(SAME_IN_HIPRTC)
SAME_ABI(hiprtcGetCodeSize, void*, size_t*)
SAME_ABI(hiprtcGetCode, void*, char*)
static_assert(Signature<const char*, int>::like(&hiprtcGetErrorString));
static_assert(kErrorInSource == HIPRTC_ERROR_COMPILATION);

static_assert(kCooperativeLaunch == hipDeviceAttributeCooperativeLaunch);
static_assert(kMultiprocessors == hipDeviceAttributeMultiprocessorCount);
static_assert(kSharedBytes == hipDeviceAttributeMaxSharedMemoryPerBlock);
static_assert(kKilohertz == hipDeviceAttributeClockRate);
static_assert(kMemoryKilohertz == hipDeviceAttributeMemoryClockRate);
static_assert(kMemoryBits == hipDeviceAttributeMemoryBusWidth);
static_assert(kL2Bytes == hipDeviceAttributeL2CacheSize);
static_assert(kNonBlockingStream == hipStreamNonBlocking);
static_assert(kRelaxedCapture == hipStreamCaptureModeRelaxed);
