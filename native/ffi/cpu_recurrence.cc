// The recurrence's handlers for the CPU.
#include "cpu/instruction_sets.h"
#include "cpu/recurrence.h"
#include "ffi/cpu_tasks.h"
#include "ffi/recurrence.h"
#include "ffi/targets.h"
#include "plan/cpu_plan.h"

namespace jaxrnn {
namespace {

template <auto decode>
ffi::Future recur(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attrs) {
  const auto call = decode(args, rets, attrs, cpu_workspace);
  if (!call) return finished(call.error());
  const Problem& p = call->problem;
  const int64_t threads = useful_threads(pool, cpu_nanoseconds(p));
  const cpu::Kernels& kernels = cpu::current_instruction_set().kernels(p.cell, p.dtype);
  const cpu::Recurrence recurrence(p, call->arrays, kernels, threads);
  return run_tasks(pool, threads, recurrence.tasks(),
                   [recurrence, arrays = call->arrays](int64_t i) { recurrence.run(arrays, i); });
}

XLA_FFI_DEFINE_HANDLER(kForward, recur<decode_forward>,
                       bind_recurrence(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()));
XLA_FFI_DEFINE_HANDLER(kBackward, recur<decode_backward>,
                       bind_recurrence(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()));

const Targets targets{{"jaxrnn_forward", kForward}, {"jaxrnn_backward", kBackward}};

}  // namespace
}  // namespace jaxrnn
