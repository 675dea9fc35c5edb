// sequence_expand's handlers for the CPU.
#include "cpu/expand.h"
#include "cpu/memory.h"
#include "ffi/cpu_tasks.h"
#include "ffi/expand.h"
#include "ffi/targets.h"

namespace jaxrnn {
namespace {

template <bool kGradient>
ffi::Future expand(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets) {
  const auto e = decode_expansion(args, rets, kGradient, /*on_gpu=*/false);
  if (!e) return finished(e.error());
  if (e->groups == 0) return finished();
  cpu::find_starts(*e);
  const int64_t written = e->groups * e->planes * (kGradient ? e->rows : e->total) * e->row_bytes;
  cpu::prefer_huge_pages(e->output, written);
  const double rows = static_cast<double>(e->groups) * e->planes * (e->rows + e->total);
  const int64_t threads = useful_threads(pool, rows * (1 + e->row_bytes / 10.0));
  const cpu::ExpansionTasks tasks(*e, kGradient, threads);
  return run_tasks(pool, threads, tasks.count(), [tasks](int64_t i) { tasks.run(i); });
}

XLA_FFI_DEFINE_HANDLER(kExpand, expand<false>,
                       bind_expansion(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()));
XLA_FFI_DEFINE_HANDLER(kSumCopies, expand<true>,
                       bind_expansion(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()));

const Targets targets{{"jaxrnn_expand", kExpand}, {"jaxrnn_sum_copies", kSumCopies}};

}  // namespace
}  // namespace jaxrnn
