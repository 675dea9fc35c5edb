// The recurrence's handler for the CPU.
#include <memory>

#include "cpu/instruction_sets.h"
#include "cpu/memory.h"
#include "cpu/recurrence.h"
#include "ffi/cpu_tasks.h"
#include "ffi/recurrence.h"
#include "ffi/targets.h"
#include "plan/cpu_plan.h"
#include "program/program.h"

namespace jaxrnn {
namespace {

ffi::Future recur(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attrs) {
  const auto call = decode(args, rets, attrs, cpu_workspace);
  if (!call) return finished(call.error());
  const auto& [p, a] = *call;
  if (p.features && (p.backward || size_of(p.dtype) < 4))
    return finished(ffi::Error::InvalidArgument(
        "jaxrnn: only a forward loop in float32 or float64 forms x·W on a CPU"));
  if (p.is_window) a.unfinished[0] = 0;  // these kernels hand nothing over
  for (size_t i = 0; i < p.program->outputs.size(); ++i) {
    const Sequence& s = p.program->outputs[i];
    const int64_t items = p.groups * p.batch * p.steps * s.width(p.hidden);
    if (a.outputs[i] == a.inputs[i]) continue;
    cpu::prefer_huge_pages(a.outputs[i], items * s.item_bytes(p.dtype));
  }
  cpu::prefer_huge_pages(a.workspace, cpu_workspace(p).bytes(p));
  const int64_t threads = useful_threads(pool, cpu_nanoseconds(p));
  const cpu::Kernels& kernels = cpu::current_instruction_set().kernels(p.dtype);
  const auto recurrence = std::make_shared<const cpu::Recurrence>(p, a, kernels, threads);
  return run_tasks(pool, threads, recurrence->tasks(),
                   [recurrence](int64_t i) { recurrence->run(i); });
}

XLA_FFI_DEFINE_HANDLER(kRecur, recur, bind_recurrence(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()));

const Targets targets{{"jaxrnn_forward", kRecur}, {"jaxrnn_backward", kRecur}};

}  // namespace
}  // namespace jaxrnn
