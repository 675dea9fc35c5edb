// sequence_expand's handlers for CUDA and ROCm.
#include <utility>

#include "ffi/expand.h"
#include "ffi/gpu_stages.h"
#include "ffi/targets.h"
#include "gpu/compile/memo.h"
#include "gpu/expand/expand.h"

namespace jaxrnn {
namespace {

template <bool kGradient>
ffi::Error instantiate(ffi::RemainingArgs args, ffi::RemainingRets rets) {
  const auto e = decode_expansion(args, rets, kGradient, /*on_gpu=*/true);
  const std::optional<int> ordinal = gpu::driver::device_in_use();
  // XLA need not show this stage the buffers, which only the gradient's source depends on.
  if (ordinal && (e ? e->groups > 0 : !kGradient)) {
    gpu::prefetch_module(*ordinal, gpu::expand_source(e ? e->dtype : Dtype{}, kGradient));
  }
  return ffi::Error::Success();
}

template <bool kGradient, bool kLaunch>
ffi::Error handle(int32_t ordinal, gpu::Stream stream, ffi::RemainingArgs args,
                  ffi::RemainingRets rets) {
  const auto e = decode_expansion(args, rets, kGradient, /*on_gpu=*/true);
  if (!e) return e.error();
  if (e->groups == 0) return ffi::Error::Success();
  return on_device(ordinal, "jaxrnn: sequence_expand: ", [&] {
    static auto& modules = *new gpu::Memo<std::pair<int, Dtype>, const gpu::Module*>;
    const gpu::Module* const* module = nullptr;
    const Failure failure = modules.get({ordinal, e->dtype}, module, [&](const gpu::Module*& made) {
      return gpu::load_module(ordinal, gpu::expand_source(e->dtype, kGradient), made);
    });
    if (failure || !kLaunch) return failure;
    return (kGradient ? gpu::launch_sum_copies : gpu::launch_expand)(**module, *e, stream);
  });
}

template <bool kGradient>
Stages stages() {
  using ffi::ExecutionStage;
  static constexpr auto kTraits = ffi::Traits::kCmdBufferCompatible;
  static constexpr auto kLoad = handle<kGradient, false>, kLaunch = handle<kGradient, true>;
  XLA_FFI_DEFINE_HANDLER(kInstantiate, instantiate<kGradient>,
                         bind_expansion(ffi::Ffi::BindInstantiate()), {kTraits});
  XLA_FFI_DEFINE_HANDLER(kInitialize, kLoad,
                         bind_expansion(bind_device<ExecutionStage::kInitialize>()), {kTraits});
  XLA_FFI_DEFINE_HANDLER(kExecute, kLaunch, bind_expansion(bind_device<ExecutionStage::kExecute>()),
                         {kTraits});
  return {kExecute, kInitialize, kInstantiate};
}

const Targets targets{{"jaxrnn_expand", stages<false>()}, {"jaxrnn_sum_copies", stages<true>()}};

}  // namespace
}  // namespace jaxrnn
