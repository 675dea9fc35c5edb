// The recurrence's handlers for the CPU.
#include "cpu/instruction_sets.h"
#include "cpu/memory.h"
#include "cpu/recurrence.h"
#include "ffi/cpu_tasks.h"
#include "ffi/recurrence.h"
#include "ffi/targets.h"
#include "plan/cpu_plan.h"

namespace jaxrnn {
namespace {

void prefer_huge_pages(const Problem& p, const ForwardArrays& a) {
  const int64_t units = p.groups * p.batch * p.steps * p.hidden;
  cpu::prefer_huge_pages(a.y, units * size_of(p.dtype));
  cpu::prefer_huge_pages(a.h_seen, units * size_of(p.dtype));
  cpu::prefer_huge_pages(a.extra, units * size_of_acc(p.dtype));
}

void prefer_huge_pages(const Problem& p, const BackwardArrays& a) {
  const int64_t units = p.groups * p.batch * p.steps * p.hidden;
  cpu::prefer_huge_pages(a.d_product, units * p.cell.gates * size_of(p.dtype));
}

template <auto decode>
ffi::Future recur(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attrs) {
  const auto call = decode(args, rets, attrs, cpu_workspace);
  if (!call) return finished(call.error());
  const Problem& p = call->problem;
  prefer_huge_pages(p, call->arrays);
  cpu::prefer_huge_pages(call->arrays.workspace, cpu_workspace(p).bytes(p));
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
