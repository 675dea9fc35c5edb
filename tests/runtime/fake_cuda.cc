// A libcuda.so.1 with two cards that run nothing. It holds its caller to the driver's rules, and
// prints what is asked of it. The process owns card 1. Settings, in the environment:
//
//   FAKE_SM     the cards' architecture
//   FAKE_MPS    1: they are shared by MPS
//   FAKE_BUSY   how many counts of clusters fail before they succeed
//   FAKE_SLICE  1: a call executes with its first operand 2 bytes further on; 2: its workspace
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace {

constexpr int kInvalidValue = 1, kOutOfMemory = 2, kNoContext = 201, kNotFound = 500,
              kCapturing = 900, kInvalidClusterSize = 912;
constexpr int kRelaxed = 2, kSharedBytes = 227 * 1024;

struct Module {
  long card;
  std::string image;
};

struct Kernel {
  long card;
  std::string name;
  unsigned shared_bytes = 48 * 1024, cluster = 8;
};

struct Attribute {
  int id, pad;
  unsigned value[16];
};

struct Config {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  Attribute* attributes;
  unsigned count;

  unsigned attribute(int id) const {
    for (unsigned i = 0; i < count; ++i) {
      if (attributes[i].id == id) return attributes[i].value[0];
    }
    return 0;
  }
};

int setting(const char* name) { return std::getenv(name) ? std::atoi(std::getenv(name)) : 0; }

thread_local std::vector<long> contexts;  // a context is its card, plus 1
thread_local int capture_mode = 0;
int busy = setting("FAKE_BUSY");

int check(const Kernel& kernel, const Config& config) {
  if (contexts.empty() || contexts.back() != kernel.card + 1) return kNoContext;
  if (config.shared_bytes > kernel.shared_bytes) return kInvalidValue;
  return config.attribute(4) > kernel.cluster ? kInvalidClusterSize : 0;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuGetErrorString(int status, const char** text) {
  return *text = status == kOutOfMemory ? "out of memory" : nullptr, 0;
}
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* card, int ordinal) { return *card = ordinal, ordinal < 2 ? 0 : 101; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const int sm = setting("FAKE_SM");
  const int known[][2] = {{13, 1590000},      {36, 5001000},   {37, 256},
                          {38, 4 << 20},      {87, 32},        {16, 132},
                          {75, sm / 10},      {76, sm % 10},   {95, 1},
                          {97, kSharedBytes}, {120, sm >= 90}, {133, setting("FAKE_MPS")}};
  for (const auto& [id, answer] : known) {
    if (id == attribute) return *value = answer, 0;
  }
  return kInvalidValue;
}

int cuDevicePrimaryCtxGetState(int card, unsigned*, int* active) { return *active = card == 1, 0; }
int cuDevicePrimaryCtxRetain(long* context, int card) {
  dprintf(1, "context %d\n", card);
  return *context = card + 1, 0;
}
int cuCtxPushCurrent_v2(long context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(long*) { return contexts.pop_back(), 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }

// A stream might always be being captured.
int cuModuleLoadData(Module** module, const char* image) {
  if (contexts.empty()) return kNoContext;
  if (capture_mode != kRelaxed) return kCapturing;
  dprintf(1, "load\n");
  // The names of an ELF file come before its table of sections.
  *module = new Module{contexts.back() - 1, {image, *reinterpret_cast<const size_t*>(image + 40)}};
  return 0;
}

int cuModuleGetFunction(Kernel** kernel, const Module* module, const char* name) {
  if (capture_mode != kRelaxed) return kCapturing;
  *kernel = new Kernel{module->card, name};
  return module->image.find(".text." + std::string(name) + '\0') == std::string::npos ? kNotFound
                                                                                      : 0;
}

int cuModuleGetFunctionCount(unsigned* count, Module*) { return *count = 1, 0; }
int cuModuleEnumerateFunctions(void** kernels, unsigned, Module* module) {
  return *kernels = module, 0;
}
int cuFuncLoad(void* kernel) { return kernel ? 0 : kInvalidValue; }
int cuFuncGetAttribute(int* value, int, Kernel*) { return *value = 0, 0; }

int cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
  if (attribute == 8 && value <= kSharedBytes) return kernel->shared_bytes = value, 0;
  if (attribute == 14 && value == 1) return kernel->cluster = 12, 0;
  return kInvalidValue;
}

int cuOccupancyMaxActiveClusters(int* count, const Kernel* kernel, const Config* config) {
  if (busy > 0) return --busy, kOutOfMemory;
  return *count = 132 / config->attribute(4), check(*kernel, *config);
}

int cuLaunchKernelEx(const Config* config, const Kernel* kernel, void** arguments, void**) {
  dprintf(1, "launch %s blocks=%u threads=%u shared=%u cluster=%u cooperative=%u stream=%p\n",
          kernel->name.c_str(), config->grid[0], config->block[0], config->shared_bytes,
          config->attribute(4), config->attribute(2), config->stream);
  return !arguments || arguments[0] ? check(*kernel, *config) : kInvalidValue;
}

// Kernels do not run, so a module's variable stays zeros.
int cuModuleGetGlobal_v2(const Module** address, size_t*, const Module* module, const char* name) {
  *address = module;
  return module->image.find(std::string(name) + '\0') == std::string::npos ? kNotFound : 0;
}
int cuMemcpyDtoHAsync_v2(void* to, const Module*, size_t bytes, void*) {
  return std::memset(to, 0, bytes), capture_mode == kRelaxed ? 0 : kCapturing;
}
int cuStreamCreate(long* stream, unsigned non_blocking) {
  return *stream = 0x60, non_blocking ? 0 : kCapturing;
}
int cuStreamSynchronize(long stream) { return stream == 0x60 ? 0 : kCapturing; }
int cuStreamDestroy_v2(long) { return 0; }

int cuMemsetD8Async(void*, char, size_t, void*) { return contexts.empty() ? kNoContext : 0; }

// Lets XLA's CPU runtime drive the handlers for CUDA as its GPU runtime
// would. Python fills this table with each target's `initialize` and `execute`.
XLA_FFI_Handler* handlers[8][2];

static XLA_FFI_Error* drive(int target, XLA_FFI_CallFrame* given) {
  if (given->extension_start && given->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Error* error = handlers[target][1](given);
    const auto* asked = reinterpret_cast<XLA_FFI_Metadata_Extension*>(given->extension_start);
    dprintf(1, "traits %d %u\n", target, asked->metadata->traits);
    return error;
  }
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* a) -> XLA_FFI_Error* {
    return a->stream = reinterpret_cast<void*>(0x50), nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* a) -> XLA_FFI_Error* {
    return a->device_ordinal = 1, nullptr;
  };
  XLA_FFI_CallFrame frame = *given;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = handlers[target][0](&frame)) return error;
  dprintf(1, "initialized\n");
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  const int slice = setting("FAKE_SLICE");
  void* const moved = slice == 2 ? frame.rets.rets[frame.rets.size - 1] : frame.args.args[0];
  void*& address = static_cast<XLA_FFI_Buffer*>(moved)->data;
  void* const usual = address;
  if (slice) address = static_cast<char*>(usual) + 2;
  XLA_FFI_Error* error = handlers[target][1](&frame);
  address = usual;
  dprintf(1, contexts.empty() && capture_mode == 0 ? "executed\n" : "left the thread changed\n");
  return error;
}

XLA_FFI_Error* drive_0(XLA_FFI_CallFrame* frame) { return drive(0, frame); }
XLA_FFI_Error* drive_1(XLA_FFI_CallFrame* frame) { return drive(1, frame); }
XLA_FFI_Error* drive_2(XLA_FFI_CallFrame* frame) { return drive(2, frame); }
XLA_FFI_Error* drive_3(XLA_FFI_CallFrame* frame) { return drive(3, frame); }
XLA_FFI_Error* drive_4(XLA_FFI_CallFrame* frame) { return drive(4, frame); }
XLA_FFI_Error* drive_5(XLA_FFI_CallFrame* frame) { return drive(5, frame); }
XLA_FFI_Error* drive_6(XLA_FFI_CallFrame* frame) { return drive(6, frame); }
XLA_FFI_Error* drive_7(XLA_FFI_CallFrame* frame) { return drive(7, frame); }
}
