// The handler that turns float32 rows into scaled float16. Only programs for CUDA call it.
#include "ffi/gpu_stages.h"
#include "ffi/targets.h"
#include "gpu/compile/memo.h"
#include "gpu/to_half/to_half.h"

namespace jaxrnn {
namespace {

ffi::Error instantiate(ffi::RemainingArgs, ffi::RemainingRets) {
  if (const std::optional<int> ordinal = gpu::driver::device_in_use())
    gpu::prefetch_module(*ordinal, gpu::kToHalfSource);
  return ffi::Error::Success();
}

template <class Work>
ffi::Error with_module(int32_t ordinal, Work work) {
  return on_device(ordinal, "jaxrnn_to_half: ", [&] {
    static auto& modules = *new gpu::Memo<int, const gpu::Module*>;
    const gpu::Module* const* module = nullptr;
    const Failure failure = modules.get(ordinal, module, [&](const gpu::Module*& made) {
      return gpu::load_module(ordinal, gpu::kToHalfSource, made);
    });
    return failure ? failure : work(**module);
  });
}

ffi::Error initialize(int32_t ordinal, gpu::Stream, ffi::RemainingArgs, ffi::RemainingRets) {
  return with_module(ordinal, [](const gpu::Module&) { return Failure(); });
}

ffi::Error execute(int32_t ordinal, gpu::Stream stream, ffi::BufferR3<ffi::F32> input,
                   ffi::AnyBuffer factors, ffi::ResultBufferR3<ffi::F16> output,
                   ffi::ResultBufferR2<ffi::F32> scales) {
  const auto sizes = input.dimensions();
  const size_t count = input.element_count(), by = factors.element_count();
  if (!count || output->element_count() != count || scales->element_count() != count / sizes[2] ||
      (by && (by != count / sizes[1] || factors.element_type() != ffi::F32))) {
    return ffi::Error::InvalidArgument(
        "jaxrnn_to_half takes float32 [sets, rows, width], not empty, and float32 [sets, width] or "
        "an empty array. It gives float16 [sets, rows, width] and float32 [sets, rows].");
  }
  const gpu::ToHalf arrays{sizes[0],
                           sizes[1],
                           sizes[2],
                           input.typed_data(),
                           by ? static_cast<const float*>(factors.untyped_data()) : nullptr,
                           output->untyped_data(),
                           scales->typed_data()};
  return with_module(ordinal, [&](const gpu::Module& module) {
    return gpu::launch_to_half(module, arrays, stream);
  });
}

constexpr auto kTraits = ffi::Traits::kCmdBufferCompatible;
XLA_FFI_DEFINE_HANDLER(kInstantiate, instantiate,
                       ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets(), {kTraits});
XLA_FFI_DEFINE_HANDLER(
    kInitialize, initialize,
    bind_device<ffi::ExecutionStage::kInitialize>().RemainingArgs().RemainingRets(), {kTraits});
XLA_FFI_DEFINE_HANDLER(kExecute, execute,
                       bind_device<ffi::ExecutionStage::kExecute>()
                           .Arg<ffi::BufferR3<ffi::F32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::BufferR3<ffi::F16>>()
                           .Ret<ffi::BufferR2<ffi::F32>>(),
                       {kTraits});

const Targets targets{{"jaxrnn_to_half", {kExecute, kInitialize, kInstantiate}}};

}  // namespace
}  // namespace jaxrnn
