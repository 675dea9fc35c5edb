// The recurrence's handlers for CUDA and ROCm.
#include "ffi/recurrence.h"
#include "ffi/targets.h"
#include "gpu/device_query.h"
#include "gpu/portable/launch.h"
#include "plan/gpu_plan.h"

#if !defined(JAXRNN_ROCM)
#include "gpu/tensor/launch.h"
#endif

namespace jaxrnn {
namespace {

template <class Arrays>
Failure launch(const Problem& p, const Arrays& arrays, gpu::Stream stream) {
  if (p.groups * p.batch * p.hidden == 0) return {};
  int ordinal = 0;
  Device device;
  if (Failure failure = gpu::check(GPU(GetDevice)(&ordinal), "finding the GPU")) return failure;
  if (Failure failure = gpu::describe_device(ordinal, device)) return failure;
  const GpuPlan plan = plan_gpu(p, device);
#if !defined(JAXRNN_ROCM)
  if (const auto* tensor = std::get_if<TensorPlan>(&plan))
    return gpu::launch_tensor(p, *tensor, arrays, stream);
#endif
  return gpu::launch_portable(p, std::get<PortablePlan>(plan), arrays, stream);
}

template <auto kDecode>
ffi::Error handle(gpu::Stream stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attrs) {
  const auto call = kDecode(args, rets, attrs, gpu_workspace);
  if (!call) return call.error();
  const Failure failure = launch(call->problem, call->arrays, stream);
  return failure ? ffi::Error::Internal("jaxrnn: " + *failure) : ffi::Error::Success();
}

auto binding() { return bind_recurrence(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<gpu::Stream>>()); }

// Not every HIP can capture a cooperative launch in a graph.
constexpr auto kTraits =
    gpu::kCapturesCooperativeLaunches ? ffi::Traits::kCmdBufferCompatible : ffi::Traits{};

XLA_FFI_DEFINE_HANDLER(kForward, handle<decode_forward>, binding(), {kTraits});
XLA_FFI_DEFINE_HANDLER(kBackward, handle<decode_backward>, binding(), {kTraits});

const Targets targets{{"jaxrnn_forward", kForward}, {"jaxrnn_backward", kBackward}};

}  // namespace
}  // namespace jaxrnn
