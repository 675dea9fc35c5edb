// The portable kernels for what `kernel_source` has put in the namespace `chosen`.
#pragma once

#include "gpu/portable/general.cuh"
#include "gpu/portable/pointwise.cuh"
#include "gpu/portable/resident.cuh"
#include "gpu/portable/vector_link.cuh"

namespace jaxrnn::gpu::portable {

// Whether this launch is a backup that no row needs.
__device__ __forceinline__ bool is_idle(const PortableLaunch& call) {
  return call.arrays.unfinished && !call.arrays.unfinished[0];
}

template <class Cell, class Real, PortableKind kKind>
__device__ __forceinline__ void loop(const PortableLaunch& call) {
  if constexpr (kKind == PortableKind::kResident) {
    resident_loop<Cell, Real, VectorLink<Cell, Real>>(call.problem, call.plan, call.arrays);
  } else if constexpr (kKind == PortableKind::kPointwise) {
    pointwise_loop<Cell, Real>(call);
  } else {
    general_loop<Cell, Real>(call);
  }
}

extern "C" __global__ void __launch_bounds__(kPortableThreads, 1)
    JAXRNN_LOOP(const PortableLaunch call) {
  if (is_idle(call)) return;
  loop<chosen::Cell, chosen::Real, PortableKind(chosen::kKind)>(call);
}

// Lays the weights out as `Product` reads them, widened and padded, and zeroes the mailboxes.
extern "C" __global__ void __launch_bounds__(kPortableThreads)
    portable_pack(const PortableLaunch call) {
  if (is_idle(call)) return;
  using Real = chosen::Real;
  using Packed = Quad<AccOf<Real>>;
  const Problem& p = call.problem;
  const PortablePlan& plan = call.plan;
  const Arrays& a = call.arrays;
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
    Packed quad{};
    for (int n = 0; n < kPatchSide; ++n) {
      const int output = worker % plan.quads * kPatchSide + n;
      const int row = p.backward ? output : input, column = p.backward ? input : output;
      const int gate = column / plan.units, unit = first_unit + column % plan.units;
      const auto weight =
          find_weight<chosen::Cell, Real>(a, p.hidden, block / plan.team, row, gate, unit);
      if (weight.exists) quad.at[n] = to_float(*weight.address);
    }
    packed[i] = quad;
  }
  auto* mail = reinterpret_cast<uint64_t*>(packed + count);
  for (int64_t i = first; i < plan.mailbox_bytes / 8; i += stride) mail[i] = 0;
}

}  // namespace jaxrnn::gpu::portable
