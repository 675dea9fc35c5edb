// sequence_expand's handlers for CUDA and ROCm.
#include "ffi/expand.h"
#include "ffi/targets.h"
#include "gpu/expand/expand.h"

namespace jaxrnn {
namespace {

template <bool kGradient>
ffi::Error expand(gpu::Stream stream, ffi::RemainingArgs args, ffi::RemainingRets rets) {
  const auto e = decode_expansion(args, rets, kGradient, /*on_gpu=*/true);
  if (!e) return e.error();
  if (e->groups == 0) return ffi::Error::Success();
  const Failure failure = (kGradient ? gpu::launch_sum_copies : gpu::launch_expand)(*e, stream);
  return failure ? ffi::Error::Internal("jaxrnn: sequence_expand: " + *failure)
                 : ffi::Error::Success();
}

auto binding() { return bind_expansion(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<gpu::Stream>>()); }

XLA_FFI_DEFINE_HANDLER(kExpand, expand<false>, binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kSumCopies, expand<true>, binding(), {ffi::Traits::kCmdBufferCompatible});

const Targets targets{{"jaxrnn_expand", kExpand}, {"jaxrnn_sum_copies", kSumCopies}};

}  // namespace
}  // namespace jaxrnn
