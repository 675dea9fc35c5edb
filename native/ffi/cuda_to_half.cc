// The handlers before and after a float32 product that runs in float16 (gpu/to_half/call.h). Only
// programs for CUDA call them, and no exported one does.
#include "ffi/gpu_stages.h"
#include "ffi/targets.h"
#include "gpu/compile/memo.h"
#include "gpu/to_half/to_half.h"

namespace jaxrnn {
namespace {

ffi::Error instantiate(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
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

ffi::Error initialize(int32_t ordinal, gpu::Stream, ffi::RemainingArgs, ffi::RemainingRets,
                      ffi::Dictionary) {
  return with_module(ordinal, [](const gpu::Module&) { return Failure(); });
}

// Checks the arrays of one call, any of which may cross as an empty one if it is absent.
class Arguments {
 public:
  template <class T>
  T* take(const ffi::AnyBuffer& array, ffi::DataType type, size_t count, bool present = true) {
    fit_ &= present ? count && array.element_count() == count && array.element_type() == type
                    : array.element_count() == 0;
    return present ? static_cast<T*>(array.untyped_data()) : nullptr;
  }
  bool fit() const { return fit_; }

 private:
  bool fit_ = true;
};

using Output = ffi::Result<ffi::AnyBuffer>;

// Whether one shape is the other, padded at most in the axes from `first` on.
bool covers(ffi::Span<const int64_t> padded, ffi::Span<const int64_t> sizes, size_t first) {
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (axis < first ? padded[axis] != sizes[axis] : padded[axis] < sizes[axis]) return false;
  }
  return true;
}

ffi::Error misfit(const std::string& target) {
  return ffi::Error::InvalidArgument(
      target + ": the arrays do not have the types and sizes of gpu/to_half/call.h");
}

ffi::Error to_half(int32_t ordinal, gpu::Stream stream, ffi::BufferR3<ffi::F32> input,
                   ffi::AnyBuffer exponents, ffi::AnyBuffer floors,
                   ffi::ResultBufferR3<ffi::F16> half, Output of_rows, Output of_columns,
                   Output summary) {
  const auto sizes = input.dimensions(), padded = half->dimensions();
  const size_t rows = sizes[0] * sizes[1], columns = sizes[0] * sizes[2];
  const bool inputs = floors.element_count(), gradient = of_columns->element_count();
  Arguments given;
  const gpu::ToHalf arrays{inputs     ? gpu::Factor::kInputs
                           : gradient ? gpu::Factor::kGradient
                                      : gpu::Factor::kWeights,
                           sizes[0],
                           sizes[1],
                           sizes[2],
                           padded[1],
                           padded[2],
                           input.typed_data(),
                           given.take<int32_t>(exponents, ffi::S32, columns,
                                               inputs || (!gradient && exponents.element_count())),
                           given.take<float>(floors, ffi::F32, columns, inputs),
                           half->untyped_data(),
                           given.take<int32_t>(*of_rows, ffi::S32, rows),
                           given.take<int32_t>(*of_columns, ffi::S32, columns, gradient),
                           given.take<float>(*summary, ffi::F32, rows, !gradient)};
  const bool unpadded = half->element_count() == input.element_count();
  if (!given.fit() || !columns || !covers(padded, sizes, 1) || (gradient && (inputs || !unpadded)))
    return misfit("jaxrnn_to_half");
  return with_module(ordinal, [&](const gpu::Module& module) {
    return gpu::launch_to_half(module, arrays, stream);
  });
}

ffi::Error columns_to_half(int32_t ordinal, gpu::Stream stream, ffi::BufferR4<ffi::F32> input,
                           ffi::AnyBuffer of_rows, ffi::ResultBufferR4<ffi::F16> half,
                           Output of_columns, Output terms, Output notes) {
  const auto sizes = input.dimensions(), padded = half->dimensions();
  const size_t columns = sizes[0] * sizes[2] * sizes[3];
  Arguments given;
  const gpu::ColumnsToHalf arrays{
      sizes[0],
      sizes[1],
      sizes[2],
      sizes[3],
      padded[3],
      input.typed_data(),
      given.take<int32_t>(of_rows, ffi::S32, sizes[0] * sizes[1]),
      half->untyped_data(),
      given.take<int32_t>(*of_columns, ffi::S32, columns),
      given.take<int32_t>(*terms, ffi::S32, columns),
      given.take<int32_t>(*notes, ffi::S32, 2 * gpu::kMostStretches * columns)};
  if (!given.fit() || !covers(padded, sizes, 3)) return misfit("jaxrnn_columns_to_half");
  return with_module(ordinal, [&](const gpu::Module& module) {
    return gpu::launch_to_half(module, arrays, stream);
  });
}

ffi::Error finish(int32_t ordinal, gpu::Stream stream, ffi::BufferR4<ffi::F32> product,
                  ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::AnyBuffer of_rows,
                  ffi::AnyBuffer of_columns, ffi::AnyBuffer terms,
                  ffi::ResultBufferR4<ffi::F32> result, bool transposed_a, bool transposed_b) {
  const auto sizes = result->dimensions(), padded = product.dimensions();
  const size_t rows = sizes[0] * sizes[1] * sizes[2], columns = sizes[0] * sizes[1] * sizes[3];
  const int64_t depth = rows ? a.element_count() / rows : 0;
  Arguments given;
  const gpu::Finish arrays{
      sizes[0],
      sizes[1],
      depth,
      {given.take<float>(a, ffi::F32, rows * depth), transposed_a, sizes[2],
       given.take<int32_t>(of_rows, ffi::S32, rows)},
      {given.take<float>(b, ffi::F32, columns * depth), !transposed_b, sizes[3],
       given.take<int32_t>(of_columns, ffi::S32, columns, of_columns.element_count())},
      given.take<int32_t>(terms, ffi::S32, rows, terms.element_count()),
      product.typed_data(),
      padded[2],
      padded[3],
      result->typed_data()};
  if (!given.fit() || !covers(padded, sizes, 2)) return misfit("jaxrnn_finish_product");
  return with_module(ordinal, [&](const gpu::Module& module) {
    return gpu::launch_finish(module, arrays, stream);
  });
}

constexpr auto kTraits = ffi::Traits::kCmdBufferCompatible;
XLA_FFI_DEFINE_HANDLER(kInstantiate, instantiate,
                       ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs(),
                       {kTraits});
XLA_FFI_DEFINE_HANDLER(
    kInitialize, initialize,
    bind_device<ffi::ExecutionStage::kInitialize>().RemainingArgs().RemainingRets().Attrs(),
    {kTraits});
XLA_FFI_DEFINE_HANDLER(kToHalf, to_half,
                       bind_device<ffi::ExecutionStage::kExecute>()
                           .Arg<ffi::BufferR3<ffi::F32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::BufferR3<ffi::F16>>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>(),
                       {kTraits});
XLA_FFI_DEFINE_HANDLER(kColumnsToHalf, columns_to_half,
                       bind_device<ffi::ExecutionStage::kExecute>()
                           .Arg<ffi::BufferR4<ffi::F32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::BufferR4<ffi::F16>>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>(),
                       {kTraits});
XLA_FFI_DEFINE_HANDLER(kFinish, finish,
                       bind_device<ffi::ExecutionStage::kExecute>()
                           .Arg<ffi::BufferR4<ffi::F32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::BufferR4<ffi::F32>>()
                           .Attr<bool>("transposed_a")
                           .Attr<bool>("transposed_b"),
                       {kTraits});

const Targets targets{{"jaxrnn_to_half", {kToHalf, kInitialize, kInstantiate}},
                      {"jaxrnn_columns_to_half", {kColumnsToHalf, kInitialize, kInstantiate}},
                      {"jaxrnn_finish_product", {kFinish, kInitialize, kInstantiate}}};

}  // namespace
}  // namespace jaxrnn
