// The recurrence's handlers for CUDA and ROCm.
#include <tuple>

#include "ffi/gpu_stages.h"
#include "ffi/recurrence.h"
#include "ffi/targets.h"
#include "gpu/compile/memo.h"
#include "gpu/device_query.h"
#include "gpu/recurrence.h"

namespace jaxrnn {
namespace {

// All that a plan and its source text depend on. `restrict_devices` can change the device.
auto key_of(const Problem& p, int ordinal, const Device& d, gpu::Misaligned misaligned) {
  return std::tuple(p.program, p.steps, p.batch, p.hidden, p.groups, p.dtype, p.exact, p.directions,
                    p.time_major, p.reverse, p.inference, p.ragged, p.features, p.is_window,
                    p.all_times(), ordinal, d.multiprocessors, d.shared_bytes, d.tensor_cores,
                    d.cooperative, d.warpgroups, d.roles_apart, d.clusters, d.only, d.barred,
                    d.matrix_cores, misaligned.sequences, misaligned.weights);
}

Failure prepare(const Problem& p, int ordinal, const Device& device, gpu::Misaligned misaligned,
                const gpu::Kernels*& kernels) {
  auto key = key_of(p, ordinal, device, misaligned);
  static auto& known = *new gpu::Memo<decltype(key), gpu::Kernels>;
  return known.get(key, kernels, [&](gpu::Kernels& made) {
    const gpu::Plans plans = gpu::plans_of(p, device);
    if (p.features && !std::holds_alternative<TensorPlan>(plans.first))
      return Failure(
          "this program was compiled for another kind of GPU. Compile it with this one as JAX's "
          "default device.");
    return gpu::load_kernels(ordinal, p, device, plans, misaligned, made);
  });
}

// This stage knows no device and no addresses. If its guess is wrong, or anything fails, a later
// stage sees to it.
ffi::Error instantiate(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attrs) {
  const std::optional<Problem> p = problem_from_attributes(attrs);
  const std::optional<int> ordinal = gpu::driver::device_in_use();
  Device device;
  if (p && ordinal && !gpu::describe_device(*ordinal, device))
    gpu::prefetch_kernels(*ordinal, *p, device, gpu::plans_of(*p, device));
  return ffi::Error::Success();
}

template <bool kLaunch>
ffi::Error handle(int32_t ordinal, gpu::Stream stream, ffi::RemainingArgs args,
                  ffi::RemainingRets rets, ffi::Dictionary attrs) {
  const auto call = decode(args, rets, attrs, gpu_workspace);
  if (!call) return call.error();
  Problem p = call->problem;
  if (p.groups * p.batch * p.hidden == 0) return ffi::Error::Success();
  return on_device(ordinal, "jaxrnn: ", [&]() -> Failure {
    Device device;
    const gpu::Kernels* kernels = nullptr;
    if (Failure failure = gpu::describe_device(ordinal, device)) return failure;
    const gpu::Misaligned misaligned = gpu::find_misaligned(p, call->arrays);
    if (Failure failure = prepare(p, ordinal, device, misaligned, kernels); failure || !kLaunch)
      return failure;
    p.ragged &= pays_for_ordering(kernels->plan);
    return gpu::launch_recurrence(*kernels, p, device, call->arrays, stream);
  });
}

// XLA asks for these when JAX's plugin registers the handlers, which is not at import.
ffi::Traits traits() {
  static const bool captures = gpu::driver::captures_cooperative_launches();
  return captures ? ffi::Traits::kCmdBufferCompatible : ffi::Traits{};
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, instantiate, bind_recurrence(ffi::Ffi::BindInstantiate()),
                       {traits()});
XLA_FFI_DEFINE_HANDLER(kInitialize, handle<false>,
                       bind_recurrence(bind_device<ffi::ExecutionStage::kInitialize>()),
                       {traits()});
XLA_FFI_DEFINE_HANDLER(kExecute, handle<true>,
                       bind_recurrence(bind_device<ffi::ExecutionStage::kExecute>()), {traits()});

const Stages stages{kExecute, kInitialize, kInstantiate};
const Targets targets{{"jaxrnn_forward", stages}, {"jaxrnn_backward", stages}};

}  // namespace
}  // namespace jaxrnn
