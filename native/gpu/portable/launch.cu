#include <algorithm>

#include "gpu/portable/launch.h"
#include "gpu/portable/product.cuh"
#include "gpu/real_types.cuh"

namespace jaxrnn::gpu {
namespace portable {

// Lays the weights out as `Product` reads them, widened and padded, and zeroes the mailboxes.
template <class Real>
__global__ void __launch_bounds__(kPortableThreads)
    prepare(const Problem p, const PortablePlan plan, const SharedArrays a) {
  using Packed = Quad<AccOf<Real>>;
  const int hidden = static_cast<int>(p.hidden), width = p.cell.gates * hidden;
  const int depth = plan.patches * kPatchSide, per_block = depth * plan.workers();
  const int64_t first = int64_t{blockIdx.x} * kPortableThreads + threadIdx.x;
  const int64_t stride = int64_t{gridDim.x} * kPortableThreads;
  const int64_t count = p.groups * plan.team * per_block;
  auto* packed = static_cast<Packed*>(a.workspace);

  for (int64_t i = first; i < count; i += stride) {
    const int64_t block = i / per_block;
    const int within = static_cast<int>(i % per_block), worker = within % plan.workers();
    const int input = worker / plan.quads * depth + within / plan.workers();
    const int first_unit = static_cast<int>(block % plan.team) * plan.units;
    const Real* weights =
        static_cast<const Real*>(a.recurrent) + block / plan.team * hidden * width;
    Packed quad{};
    for (int n = 0; n < kPatchSide; ++n) {
      const int output = worker % plan.quads * kPatchSide + n;
      const int row = p.backward ? output : input, column = p.backward ? input : output;
      const int gate = column / plan.units, unit = first_unit + column % plan.units;
      if (row < hidden && gate < p.cell.gates && unit < hidden) {
        quad.at[n] = to_float(weights[row * width + gate * hidden + unit]);
      }
    }
    packed[i] = quad;
  }
  auto* mail = reinterpret_cast<uint64_t*>(packed + count);
  for (int64_t i = first; i < plan.mailbox_bytes / 8; i += stride) mail[i] = 0;
}

template <class Arrays>
Failure launch(const Problem& p, const PortablePlan& plan, const Arrays& a, Stream stream) {
  const void* kernel = nullptr;
  with_cell(p.cell.name, [&](auto cell) { kernel = portable_kernel<decltype(cell)>(p, plan); });
  if (!plan.resident) {
    const int shared_bytes = kPortableThreads * size_of_acc(p.dtype);
    return launch_kernel(kernel, plan.teams, kPortableThreads, shared_bytes, false, stream, p, plan,
                         a);
  }
  const void* setup = with_real(
      p.dtype, [](auto real) { return reinterpret_cast<const void*>(prepare<decltype(real)>); });
  const int64_t blocks = std::min<int64_t>(
      ceil_div(plan.packed_bytes + plan.mailbox_bytes, 16 * kPortableThreads), 4096);
  const SharedArrays& shared = a;
  if (Failure failure =
          launch_kernel(setup, blocks, kPortableThreads, 0, false, stream, p, plan, shared)) {
    return failure;
  }
  return launch_kernel(kernel, int64_t{plan.teams} * plan.team, kPortableThreads, plan.shared_bytes,
                       plan.team > 1, stream, p, plan, a);
}

}  // namespace portable

Failure launch_portable(const Problem& p, const PortablePlan& plan, const ForwardArrays& arrays,
                        Stream stream) {
  return portable::launch(p, plan, arrays, stream);
}

Failure launch_portable(const Problem& p, const PortablePlan& plan, const BackwardArrays& arrays,
                        Stream stream) {
  return portable::launch(p, plan, arrays, stream);
}

}  // namespace jaxrnn::gpu
