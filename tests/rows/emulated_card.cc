// Gives the handler of row kernels the emulated GPU, and lets XLA's CPU runtime call that handler.
// The host's compiler turns each kernel's text into a shared object, by a command that Python sets.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <unordered_map>

#include "emulated/machine.h"
#include "ffi/targets.h"
#include "gpu/compile/driver.h"
#include "xla/ffi/api/ffi.h"

// From a kernel's text to the path of its shared object; null if it does not compile.
extern "C" {
const char* (*compile_kernel)(const char*);
int launches;
}

// The check for races. `-fsanitize=thread` makes the compiler call these functions at every load
// and store of a kernel. They replace ThreadSanitizer's own, which know nothing of a block's
// barriers.
namespace {

struct Access {
  static constexpr unsigned kSeveral = ~0u;        // threads
  unsigned block = ~0u, thread = 0, barriers = 0;  // those that the thread had passed
};

struct Use {
  Access store, load;
};

std::unordered_map<const void*, Use> uses;  // of each address, in this launch
unsigned barriers_passed[1024];             // by each thread of the running block

bool is_unordered(const Access& earlier, const Access& now) {
  return earlier.block == now.block && earlier.barriers == now.barriers &&
         earlier.thread != now.thread;
}

void note(const void* address, bool is_store) {
  if (address == &threadIdx || address == &blockIdx) return;
  const Access now{blockIdx.x, threadIdx.x, barriers_passed[threadIdx.x]};
  Use& use = uses[address];
  if (is_unordered(use.store, now) || (is_store && is_unordered(use.load, now)))
    emulation::fail("a race: no barrier lies between this access and another thread's");
  const bool is_shared_load = !is_store && is_unordered(use.load, now);
  (is_store ? use.store : use.load) = now;
  if (is_shared_load) use.load.thread = Access::kSeveral;
}

}  // namespace

extern "C" {
#define JAXRNN_HOOKS(suffix)                                              \
  void __tsan_read##suffix(const void* address) { note(address, false); } \
  void __tsan_write##suffix(const void* address) { note(address, true); }
// clang-format off
JAXRNN_HOOKS(1) JAXRNN_HOOKS(2) JAXRNN_HOOKS(4) JAXRNN_HOOKS(8) JAXRNN_HOOKS(16) JAXRNN_HOOKS(_range)
void __tsan_init() {}
// clang-format on
void __tsan_func_entry(const void*) {}
void __tsan_func_exit() {}

void pass_barrier() {
  emulation::wait_at_barrier(0, blockDim.x);
  ++barriers_passed[threadIdx.x];
}
}

namespace jaxrnn::gpu {

class Module {
 public:
  void* handle = nullptr;
};

driver::Scope::Scope(int) {}
driver::Scope::~Scope() {}
std::optional<int> driver::device_in_use() { return {}; }
void prefetch_module(int, const std::string&) {}

Failure load_module(int, const std::string& source, const Module*& module) {
  static std::map<std::string, Module> modules;
  Module& found = modules[source];
  module = &found;
  if (found.handle) return {};
  const char* path = compile_kernel(source.c_str());
  if (!path) return "the kernel did not compile";
  found.handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  return found.handle ? Failure() : dlerror();
}

Failure launch_kernel(const Module& module, const char*, const Geometry& geometry, Stream,
                      const void* argument) {
  const auto kernel = reinterpret_cast<void (*)(const void*)>(dlsym(module.handle, "start"));
  uses.clear();
  emulation::run({unsigned(geometry.blocks), unsigned(geometry.threads), 0}, [&] {
    barriers_passed[threadIdx.x] = 0;
    kernel(argument);
  });
  ++launches;
  return {};
}

}  // namespace jaxrnn::gpu

namespace {

// Moves an array between two pages that may not be touched, against one of them, while it lives.
class Guarded {
 public:
  Guarded(void* buffer, bool is_result)
      : buffer_(*static_cast<XLA_FFI_Buffer*>(buffer)),
        usual_(buffer_.data),
        is_result_(is_result) {
    bytes_ = xla::ffi::AnyBuffer(&buffer_).size_bytes();
    const size_t page = getpagesize(), room = (bytes_ + page - 1) / page * page;
    mapped_ = room + 2 * page;
    pages_ = static_cast<char*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0));
    mprotect(pages_ + page, room, PROT_READ | PROT_WRITE);
    std::memset(pages_ + page, 0xff, room);  // NaN, in a result that is not written whole
    buffer_.data = pages_ + page + (emulation::flip_coin() ? room - bytes_ : 0);
    if (is_result) return;
    std::memcpy(buffer_.data, usual_, bytes_);
    mprotect(pages_ + page, room, PROT_READ);
  }
  ~Guarded() {
    if (is_result_) std::memcpy(usual_, buffer_.data, bytes_);
    buffer_.data = usual_;
    munmap(pages_, mapped_);
  }

 private:
  XLA_FFI_Buffer& buffer_;
  void* usual_;
  bool is_result_;
  size_t bytes_, mapped_;
  char* pages_;
};

}  // namespace

extern "C" XLA_FFI_Error* drive(XLA_FFI_CallFrame* given) {
  XLA_FFI_Handler* execute = jaxrnn::Targets::table().at("jaxrnn_rows").execute;
  if (given->extension_start && given->extension_start->type == XLA_FFI_Extension_Metadata)
    return execute(given);
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* a) -> XLA_FFI_Error* {
    return a->stream = nullptr, nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](XLA_FFI_DeviceOrdinal_Get_Args* a) -> XLA_FFI_Error* {
    return a->device_ordinal = 0, nullptr;
  };
  XLA_FFI_CallFrame frame = *given;
  frame.api = &api;
  static std::mutex one_machine;
  const std::lock_guard lock(one_machine);
  std::list<Guarded> arrays;
  for (int64_t i = 0; i < frame.args.size; ++i) arrays.emplace_back(frame.args.args[i], false);
  for (int64_t i = 0; i < frame.rets.size; ++i) arrays.emplace_back(frame.rets.rets[i], true);
  return execute(&frame);
}
