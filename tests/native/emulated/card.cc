// gpu/card.h and gpu/compile/module.h for the emulated GPU, which has an H100's limits. The host's
// compiler turns each source text into a shared object.
#include "gpu/card.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <string_view>

#include "emulated/machine.h"
#include "gpu/compile/module.h"
#include "gpu/expand/calls.h"
#include "gpu/to_half/call.h"
#include "plan/backup_launch.h"
#include "plan/portable_launch.h"
#include "plan/tensor_launch.h"

namespace jaxrnn {

constexpr int kMultiprocessors = 132, kSharedBytes = 227 << 10;

Device open_card() {
  Device device{kMultiprocessors, kSharedBytes, true, true, {}, true, true};
  for (int n = 2; n <= kLargestCluster; ++n) device.clusters[n] = kMultiprocessors / n;
  device.matrix_cores = MatrixCores::kMma;
  return device;
}

bool card_runs(MatrixCores) { return true; }

Memory& card_memory() {
  static Memory host;
  return host;
}

namespace gpu {

class Module {
 public:
  void* handle = nullptr;
  unsigned lanes = 32;
};

namespace {

// CMakeLists.txt writes the two files of options.
Failure compile(const std::string& source, Module& module) {
  static int count = 0;  // dlopen knows a library by its path
  const std::string path =
      BUILD_FOLDER "/kernels_" + std::to_string(getpid()) + "_" + std::to_string(count++) + ".so";
  const std::string kind = source.find("gpu/tensor/") != source.npos ? "tensor" : "portable";
  const std::string command =
      "'" COMPILER "' '@" BUILD_FOLDER "/" + kind + ".options' -shared -x c++ - -o '" + path + "'";
  FILE* compiler = popen(command.c_str(), "w");
  if (compiler) std::fputs(source.c_str(), compiler);
  if (!compiler || pclose(compiler)) return "the kernels did not compile";
  if (source.find("MatrixCores::kMfma") != source.npos) module.lanes = 64;
  module.handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::remove(path.c_str());
  return module.handle ? Failure() : dlerror();
}

template <class Call>
void call(void* kernel, const void* argument) {
  reinterpret_cast<void (*)(Call)>(kernel)(*static_cast<const Call*>(argument));
}

// A kernel comes without its parameter's type, which a part of its name tells.
const std::pair<std::string_view, void (*)(void*, const void*)> kCallers[] = {
    {"tensor_", call<TensorLaunch>}, {"portable_", call<PortableLaunch>},
    {"_chunks", call<ScanCall>},     {"copy_rows_", call<CopyCall>},
    {"fold_", call<SumCall>},        {"sum_remainders_", call<SumCall>},
    {"to_half_", call<ToHalfCall>},  {"finish_", call<FinishCall>},
    {"survey_", call<ToHalfCall>},   {"_stretches_", call<ColumnsCall>},
    {"backup_", call<BackupLaunch>},
};

}  // namespace

// The cores are busy with other processes' cases.
void prefetch_module(int, const std::string&) {}

Failure load_module(int, const std::string& source, const Module*& module) {
  static std::map<std::string, Module> modules;
  Module& found = modules[source];
  module = &found;
  return found.handle ? Failure() : compile(source, found);
}

// Blocks that are not launched together run one after another, as on the smallest of devices.
Failure launch_kernel(const Module& module, const char* name, const Geometry& g, Stream,
                      const void* argument) {
  if (g.shared_bytes > kSharedBytes || g.cluster > kLargestCluster ||
      (g.cooperative && g.blocks > kMultiprocessors)) {
    return name + std::string(" exceeds the card's limits");
  }
  void* kernel = dlsym(module.handle, name);
  for (const auto& caller : kCallers) {
    if (!kernel || std::string_view(name).find(caller.first) == std::string_view::npos) continue;
    const unsigned at_once = g.cooperative ? g.blocks : g.cluster;
    emulation::run(
        {unsigned(g.blocks), unsigned(g.threads), unsigned(g.shared_bytes), at_once, module.lanes},
        [&] { caller.second(kernel, argument); });
    return {};
  }
  return name + std::string(" is not in its module, or not in kCallers");
}

Failure clear_memory(void* memory, int64_t bytes, Stream) {
  if (bytes) std::memset(memory, 0, bytes);
  return {};
}

}  // namespace gpu
}  // namespace jaxrnn
