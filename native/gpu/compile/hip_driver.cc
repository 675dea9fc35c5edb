// driver.h for AMD.
#include "gpu/compile/driver.h"
#include "gpu/compile/hip_api.h"
#include "gpu/compile/library.h"
#include "gpu/compile/memo.h"
#include "plan/amd_families.h"

namespace jaxrnn::gpu {
namespace {

using namespace hip;

struct Api {
  Library library{"libamdhip64.so.7"};  // by this name, the copy that JAX's plugin has loaded
  const char* (*hipGetErrorString)(int) = nullptr;
  JAXRNN_HIP_5_FUNCTIONS(JAXRNN_DECLARE)
  JAXRNN_HIP_6_FUNCTIONS(JAXRNN_DECLARE)

  Api() {
    JAXRNN_REQUIRE(hipGetErrorString, int)
    JAXRNN_HIP_5_FUNCTIONS(JAXRNN_REQUIRE)
    JAXRNN_HIP_6_FUNCTIONS(JAXRNN_REQUIRE)
  }
};

const Api& api() {
  static const Api& opened = *new Api;
  return opened;
}

Failure check(int status, const char* doing) {
  if (!status) return {};
  return std::string(doing) + ": " + api().hipGetErrorString(status);
}

Failure open_runtime() {
  return api().library.failure ? "opening HIP: " + *api().library.failure : Failure{};
}

// A load allocates, which a capture in any other mode forbids.
template <class Load>
int outside_capture(Load load) {
  int mode = kRelaxedCapture;
  api().hipThreadExchangeStreamCaptureMode(&mode);
  const int status = load();
  api().hipThreadExchangeStreamCaptureMode(&mode);
  return status;
}

}  // namespace

Failure clear_memory(void* memory, int64_t bytes, Stream stream) {
  return check(api().hipMemsetAsync(memory, 0, bytes, stream), "clearing the workspace");
}

namespace driver {

const Dialect& dialect() {
  static constexpr Dialect kHiprtc{"hipRTC", "hiprtc", "Code", nullptr, false, false};
  return kHiprtc;
}

std::vector<const char*> compiler_options(int, int) {
  return {"-std=c++17", "-O3", "-DJAXRNN_ROCM"};
}

Failure describe(int ordinal, const Card*& described) {
  static auto& cards = *new Memo<int, Card>;
  return cards.get(ordinal, described, [&](Card& card) -> Failure {
    if (Failure failure = open_runtime()) return failure;
    Properties properties{};
    int status = api().hipGetDevicePropertiesR0600(&properties, ordinal), cooperative = 0;
    for (const auto& [value, attribute] : {std::pair{&cooperative, kCooperativeLaunch},
                                           {&card.limits.multiprocessors, kMultiprocessors},
                                           {&card.limits.shared_bytes, kSharedBytes}}) {
      if (!status) status = api().hipDeviceGetAttribute(value, attribute, ordinal);
    }
    card.limits.cooperative = cooperative;
    card.architecture = properties.architecture;
    const AmdFamily family = amd_family(card.architecture);
    card.limits.matrix_cores = family.matrix_cores;
    card.limits.weight_registers = family.weight_registers;
    const auto figure = [&](int attribute) {
      int value = 0;
      return api().hipDeviceGetAttribute(&value, attribute, ordinal) ? 0 : value;
    };
    card.limits.rates = reported_rates(figure(kKilohertz), figure(kMemoryKilohertz),
                                       family.transfers * figure(kMemoryBits), figure(kL2Bytes),
                                       family.float64_ratio);
    return check(status, "reading the GPU's limits");
  });
}

// Any will do: nothing is loaded on a device in order to describe it.
std::optional<int> device_in_use() {
  int ordinal = 0;
  if (open_runtime() || api().hipGetDevice(&ordinal)) return {};
  return ordinal;
}

bool captures_cooperative_launches() { return false; }

Scope::Scope(int ordinal) : failure(open_runtime()) {
  if (!failure) failure = check(api().hipGetDevice(&previous_), "finding the GPU");
  if (!failure) failure = check(api().hipSetDevice(ordinal), "selecting the GPU");
}

Scope::~Scope() {
  if (!failure) api().hipSetDevice(previous_);
}

Failure load(const std::string& image, void*& module) {
  return check(outside_capture([&] { return api().hipModuleLoadData(&module, image.data()); }),
               "loading kernels");
}

// There are no limits to lift.
Failure find_kernel(void* module, const char* name, int, bool, void*& kernel) {
  return check(outside_capture([&] { return api().hipModuleGetFunction(&kernel, module, name); }),
               "preparing it");
}

Failure launch(void* kernel, const Geometry& g, Stream stream, const void* argument) {
  void* arguments[] = {const_cast<void*>(argument)};
  const auto blocks = static_cast<unsigned>(g.blocks);
  return check(g.cooperative
                   ? api().hipModuleLaunchCooperativeKernel(kernel, blocks, 1, 1, g.threads, 1, 1,
                                                            g.shared_bytes, stream, arguments)
                   : api().hipModuleLaunchKernel(kernel, blocks, 1, 1, g.threads, 1, 1,
                                                 g.shared_bytes, stream, arguments, nullptr),
               "launching it");
}

Failure run_and_read(void* module, void* kernel, int threads, const char* variable, void* to,
                     size_t bytes) {
  const auto run = [&] {
    void* address = nullptr;
    size_t size = 0;
    Stream stream = nullptr;
    int status = api().hipModuleGetGlobal(&address, &size, module, variable);
    if (!status) status = api().hipStreamCreateWithFlags(&stream, kNonBlockingStream);
    if (!status)
      status =
          api().hipModuleLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, stream, nullptr, nullptr);
    if (!status) status = api().hipMemcpyDtoHAsync(to, address, bytes, stream);
    if (!status) status = api().hipStreamSynchronize(stream);
    if (stream) api().hipStreamDestroy(stream);
    return status;
  };
  return check(outside_capture(run), "running a kernel");
}

Failure count_clusters(void*, Device&) { return {}; }

}  // namespace driver
}  // namespace jaxrnn::gpu
