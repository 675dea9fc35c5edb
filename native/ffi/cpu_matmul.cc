// The handler of the CPU's matrix products. Its arrays may have any rank: the attributes say how
// their elements are grouped.
#include <initializer_list>

#include "cpu/instruction_sets.h"
#include "cpu/matmul.h"
#include "cpu/memory.h"
#include "ffi/cpu_tasks.h"
#include "ffi/targets.h"

namespace jaxrnn {
namespace {

// Whether the sizes are positive and multiply to the buffer's. Dividing cannot overflow.
bool holds(const ffi::AnyBuffer& buffer, ffi::DataType type, std::initializer_list<int64_t> sizes) {
  int64_t count = buffer.element_count();
  for (const int64_t size : sizes) {
    if (size <= 0 || count % size != 0) return false;
    count /= size;
  }
  return count == 1 && buffer.element_type() == type;
}

ffi::Future multiply(ffi::ThreadPool pool, ffi::AnyBuffer a, ffi::AnyBuffer b,
                     ffi::Result<ffi::AnyBuffer> out, int64_t sets, int64_t directions,
                     int64_t rows, int64_t columns, int64_t depth, bool transposed_a,
                     bool transposed_b) {
  const ffi::DataType type = a.element_type() == ffi::F64 ? ffi::F64 : ffi::F32;
  if (!holds(a, type, {sets, directions, rows, depth}) ||
      !holds(b, type, {sets, directions, depth, columns}) ||
      !holds(*out, type, {sets, directions, rows, columns})) {
    return finished(ffi::Error::InvalidArgument(
        "jaxrnn_matmul needs three float32 or three float64 arrays, not empty, of the sizes that "
        "its attributes give"));
  }
  const Dtype dtype = type == ffi::F64 ? Dtype::kFloat64 : Dtype::kFloat32;
  const cpu::MatmulShape shape{sets,  directions,   rows,         columns,
                               depth, transposed_a, transposed_b, dtype};
  cpu::prefer_huge_pages(out->untyped_data(), out->size_bytes());
  const int64_t threads = useful_threads(pool, shape.nanoseconds());
  const cpu::Matmul matmul(shape, cpu::current_instruction_set().kernels(dtype), threads);
  return run_tasks(pool, threads, matmul.tasks(),
                   [matmul, a = a.untyped_data(), b = b.untyped_data(),
                    out = out->untyped_data()](int64_t i) { matmul.run(a, b, out, i); });
}

XLA_FFI_DEFINE_HANDLER(kMatmul, multiply,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<int64_t>("sets")
                           .Attr<int64_t>("directions")
                           .Attr<int64_t>("rows")
                           .Attr<int64_t>("columns")
                           .Attr<int64_t>("depth")
                           .Attr<bool>("transposed_a")
                           .Attr<bool>("transposed_b"));

const Targets targets{{"jaxrnn_matmul", kMatmul}};

}  // namespace
}  // namespace jaxrnn
