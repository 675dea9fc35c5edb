// driver.h for NVIDIA. Like XLA, it works in each device's primary context.
#include "gpu/compile/cuda_api.h"
#include "gpu/compile/driver.h"
#include "gpu/compile/library.h"
#include "gpu/compile/memo.h"

namespace jaxrnn::gpu {
namespace {

using namespace cuda;

struct Api {
  Library library{"libcuda.so.1"};
  JAXRNN_CUDA_FUNCTIONS(JAXRNN_DECLARE)
  JAXRNN_CUDA_LATER_FUNCTIONS(JAXRNN_DECLARE)

  Api() {
    JAXRNN_CUDA_FUNCTIONS(JAXRNN_REQUIRE)
    JAXRNN_CUDA_LATER_FUNCTIONS(JAXRNN_FIND)
  }
};

const Api& api() {
  static const Api& opened = *new Api;
  return opened;
}

Failure check(int status, const char* doing) {
  if (!status) return {};
  const char* text = nullptr;
  api().cuGetErrorString(status, &text);
  return std::string(doing) + ": " + (text ? text : "error " + std::to_string(status));
}

Failure find_device(int ordinal, int& device) {
  if (api().library.failure) return "opening NVIDIA's driver: " + *api().library.failure;
  if (Failure failure = check(api().cuInit(0), "starting NVIDIA's driver")) return failure;
  return check(api().cuDeviceGet(&device, ordinal), "finding the GPU");
}

// Whether `holds` for a device. Never starts the driver, which a program on the CPU does not want.
template <class Predicate>
std::optional<int> first_device(Predicate holds) {
  int count = 0, device = 0;
  if (api().library.failure || api().cuDeviceGetCount(&count)) return {};
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    if (!api().cuDeviceGet(&device, ordinal) && holds(device)) return ordinal;
  }
  return {};
}

// A load allocates, which a capture in any other mode forbids.
class RelaxedCapture {
 public:
  RelaxedCapture() { api().cuThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { api().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

LaunchConfig configure(const Geometry& g, Stream stream, LaunchAttribute (&attributes)[2]) {
  unsigned count = 0;
  if (g.cluster > 1) attributes[count++] = {kClusterDimension, {unsigned(g.cluster), 1, 1}};
  if (g.cooperative) attributes[count++] = {kCooperative, {1}};
  return {{unsigned(g.blocks), 1, 1},
          {unsigned(g.threads), 1, 1},
          unsigned(g.shared_bytes),
          stream,
          attributes,
          count};
}

}  // namespace

Failure clear_memory(void* memory, int64_t bytes, Stream stream) {
  return check(api().cuMemsetD8Async(reinterpret_cast<uintptr_t>(memory), 0, bytes, stream),
               "clearing the workspace");
}

namespace driver {

const Dialect& dialect() {
  static constexpr Dialect kNvrtc{"NVRTC", "nvrtc", "CUBIN", "libnvrtc-builtins.so.", true, true};
  return kNvrtc;
}

std::vector<const char*> compiler_options(int major, int minor) {
  std::vector<const char*> options{"--std=c++17", "--device-as-default-execution-space",
                                   "--ptxas-options=--warn-on-spills"};
  // Or it starts the driver, to keep a second copy of every kernel in the driver's cache.
  if (std::pair(major, minor) >= std::pair(12, 9)) options.push_back("--no-cache");
  return options;
}

Failure describe(int ordinal, const Card*& described) {
  static auto& cards = *new Memo<int, Card>;
  return cards.get(ordinal, described, [&](Card& card) -> Failure {
    int device = 0, major = 0, minor = 0, cooperative = 0, clusters = 0;
    if (Failure failure = find_device(ordinal, device)) return failure;
    for (const auto& [value, attribute] : {std::pair{&major, kMajor},
                                           {&minor, kMinor},
                                           {&cooperative, kCooperativeLaunch},
                                           {&clusters, kClusterLaunch},
                                           {&card.limits.multiprocessors, kMultiprocessors},
                                           {&card.limits.shared_bytes, kSharedBytesOptIn}}) {
      const int status = api().cuDeviceGetAttribute(value, attribute, device);
      if (status) return check(status, "reading the GPU's limits");
    }
    const auto figure = [&](int attribute) {
      int value = 0;
      return api().cuDeviceGetAttribute(&value, attribute, device) ? 0 : value;
    };
    card.limits.rates =
        reported_rates(figure(kKilohertz), figure(kMemoryKilohertz), 2 * figure(kMemoryBits),
                       figure(kL2Bytes), figure(kFloat64Ratio));
    card.limits.cooperative = cooperative;
    card.limits.tensor_cores = major >= 8;
    if (10 * major + minor >= 75)
      card.limits.matrix_cores = major >= 8 ? MatrixCores::kMma : MatrixCores::kMmaFloat16;
    card.limits.warpgroups = card.limits.roles_apart = major == 9 && minor == 0;
    card.has_clusters = major >= 9 && clusters;
    card.architecture =
        "sm_" + std::to_string(10 * major + minor) + (card.limits.warpgroups ? "a" : "");
    return {};
  });
}

std::optional<int> device_in_use() {
  return first_device([](int device) {
    unsigned flags = 0;
    int active = 0;
    return !api().cuDevicePrimaryCtxGetState(device, &flags, &active) && active;
  });
}

// Under MPS, a graph's conditional node may hold no cooperative launch, and a handler cannot tell
// what it is captured into. JAX's plugin starts the driver before it asks for the handlers' traits.
bool captures_cooperative_launches() {
  return !first_device([](int device) {
    int shared = 0;
    return !api().cuDeviceGetAttribute(&shared, kMpsEnabled, device) && shared;
  });
}

Scope::Scope(int ordinal) {
  static auto& contexts = *new Memo<int, void*>;
  void* const* context = nullptr;
  failure = contexts.get(ordinal, context, [&](void*& retained) {
    int device = 0;
    if (Failure missing = find_device(ordinal, device)) return missing;
    return check(api().cuDevicePrimaryCtxRetain(&retained, device), "opening the GPU");
  });
  if (!failure) failure = check(api().cuCtxPushCurrent_v2(*context), "selecting the GPU");
}

Scope::~Scope() {
  void* context = nullptr;
  if (!failure) api().cuCtxPopCurrent_v2(&context);
}

Failure load(const std::string& image, void*& module) {
  const RelaxedCapture relaxed;
  int status = api().cuModuleLoadData(&module, image.data());
  // The driver would load each kernel at its first use, which may be behind a waiting collective.
  if (!status && api().cuFuncLoad) {
    unsigned count = 0;
    status = api().cuModuleGetFunctionCount(&count, module);
    std::vector<void*> kernels(count);
    if (count) status = api().cuModuleEnumerateFunctions(kernels.data(), count, module);
    for (void* kernel : kernels) status = status ? status : api().cuFuncLoad(kernel);
  }
  return check(status, "loading kernels");
}

Failure find_kernel(void* module, const char* name, int shared_bytes, bool clusters,
                    void*& kernel) {
  const RelaxedCapture relaxed;
  int status = api().cuModuleGetFunction(&kernel, module, name), fixed = 0;
  if (!status && shared_bytes) {
    status = api().cuFuncGetAttribute(&fixed, kStaticSharedBytes, kernel);
    if (!status)
      status = api().cuFuncSetAttribute(kernel, kDynamicSharedBytes, shared_bytes - fixed);
  }
  if (!status && clusters) status = api().cuFuncSetAttribute(kernel, kLargeClusters, 1);
  return check(status, "preparing it");
}

Failure launch(void* kernel, const Geometry& geometry, Stream stream, const void* argument) {
  LaunchAttribute attributes[2];
  const LaunchConfig config = configure(geometry, stream, attributes);
  void* arguments[] = {const_cast<void*>(argument)};
  return check(api().cuLaunchKernelEx(&config, kernel, arguments, nullptr), "launching it");
}

Failure run_and_read(void* module, void* kernel, int threads, const char* variable, void* to,
                     size_t bytes) {
  const RelaxedCapture relaxed;
  unsigned long long address = 0;
  size_t size = 0;
  Stream stream = nullptr;
  int status = api().cuModuleGetGlobal_v2(&address, &size, module, variable);
  if (!status) status = api().cuStreamCreate(&stream, kNonBlockingStream);
  LaunchAttribute attributes[2];
  const LaunchConfig config = configure({1, threads}, stream, attributes);
  if (!status) status = api().cuLaunchKernelEx(&config, kernel, nullptr, nullptr);
  if (!status) status = api().cuMemcpyDtoHAsync_v2(to, address, bytes, stream);
  if (!status) status = api().cuStreamSynchronize(stream);
  if (stream) api().cuStreamDestroy_v2(stream);
  return check(status, "running a kernel");
}

Failure count_clusters(void* kernel, Device& device) {
  const RelaxedCapture relaxed;
  for (int blocks = 2; blocks <= kLargestCluster; ++blocks) {
    // Asking for all the shared memory counts one block to a multiprocessor.
    LaunchAttribute attributes[2];
    const LaunchConfig config =
        configure({blocks, 256, device.shared_bytes, blocks}, nullptr, attributes);
    const int status =
        api().cuOccupancyMaxActiveClusters(&device.clusters[blocks], kernel, &config);
    if (status == kInvalidClusterSize || status == kInvalidValue || status == kNotSupported) {
      device.clusters[blocks] = 0;  // the device refuses this size
    } else if (status) {
      return check(status, "counting the GPU's clusters");
    }
  }
  return {};
}

}  // namespace driver
}  // namespace jaxrnn::gpu
