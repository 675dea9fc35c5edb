// The handler of row kernels. The call carries the kernel's text, which jaxrnn/_rows prints.
//
// The kernel is called `row_steps`. Its one parameter is a struct of the addresses of the call's
// operands, followed by those of its results.
#include <string>
#include <string_view>

#include "ffi/gpu_stages.h"
#include "ffi/targets.h"

namespace jaxrnn {
namespace {

constexpr size_t kMostArrays = 500;  // a kernel's parameters may take 4 KB

template <class Binding>
auto bind_rows(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("source")
      .template Attr<int64_t>("blocks")
      .template Attr<int64_t>("threads")
      .template Attr<ffi::Span<const int64_t>>("bytes");  // of each array, as the text assumes
}

ffi::Error instantiate(ffi::RemainingArgs, ffi::RemainingRets, std::string_view source, int64_t,
                       int64_t, ffi::Span<const int64_t>) {
  if (const std::optional<int> ordinal = gpu::driver::device_in_use())
    gpu::prefetch_module(*ordinal, std::string(source));
  return ffi::Error::Success();
}

// Fills `addresses`. False if the arrays are not those for which the text was printed.
bool find_arrays(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Span<const int64_t> bytes,
                 void** addresses) {
  if (bytes.size() > kMostArrays || bytes.size() != args.size() + rets.size()) return false;
  const auto take = [&](size_t i, const ffi::AnyBuffer& array) {
    addresses[i] = array.untyped_data();
    return static_cast<int64_t>(array.size_bytes()) == bytes[i];
  };
  for (size_t i = 0; i < args.size(); ++i) {
    const auto array = args.get<ffi::AnyBuffer>(i);
    if (!array || !take(i, *array)) return false;
  }
  for (size_t i = 0; i < rets.size(); ++i) {
    auto array = rets.get<ffi::AnyBuffer>(i);
    if (!array || !take(args.size() + i, **array)) return false;
  }
  return true;
}

template <bool kLaunch>
ffi::Error handle(int32_t ordinal, gpu::Stream stream, ffi::RemainingArgs args,
                  ffi::RemainingRets rets, std::string_view source, int64_t blocks, int64_t threads,
                  ffi::Span<const int64_t> bytes) {
  void* addresses[kMostArrays] = {};
  if (kLaunch && !find_arrays(args, rets, bytes, addresses)) {
    return ffi::Error::InvalidArgument(
        "jaxrnn_rows: the arrays' sizes are not those for which the kernel was printed");
  }
  if (blocks < 1 || blocks > INT32_MAX || threads < 1 || threads > 1024)
    return ffi::Error::InvalidArgument("jaxrnn_rows: no launch has so many blocks or threads");
  return on_device(ordinal, "jaxrnn_rows: ", [&] {
    const gpu::Module* module = nullptr;
    const Failure failure = gpu::load_module(ordinal, std::string(source), module);
    if (failure || !kLaunch) return failure;
    return gpu::launch_kernel(*module, "row_steps", {blocks, static_cast<int>(threads)}, stream,
                              addresses);
  });
}

using ffi::ExecutionStage;
constexpr auto kTraits = ffi::Traits::kCmdBufferCompatible;
XLA_FFI_DEFINE_HANDLER(kInstantiate, instantiate, bind_rows(ffi::Ffi::BindInstantiate()),
                       {kTraits});
XLA_FFI_DEFINE_HANDLER(kInitialize, handle<false>,
                       bind_rows(bind_device<ExecutionStage::kInitialize>()), {kTraits});
XLA_FFI_DEFINE_HANDLER(kExecute, handle<true>, bind_rows(bind_device<ExecutionStage::kExecute>()),
                       {kTraits});

const Targets targets{{"jaxrnn_rows", {kExecute, kInitialize, kInstantiate}}};

}  // namespace
}  // namespace jaxrnn
