// The portable kernels on matrix cores, for what `kernel_source` has put in the namespace `chosen`.
#pragma once

#include "gpu/portable/matrix/link.cuh"
#include "gpu/portable/resident.cuh"

namespace jaxrnn::gpu::portable {

extern "C" __global__ void __launch_bounds__(kPortableThreads, 1)
    JAXRNN_LOOP(const PortableLaunch call) {
  // These have their values already. Here the compiler learns them, and folds the index arithmetic.
  constexpr MatrixLayout kLayout = chosen::Matrix::layout();
  Problem p = call.problem;
  PortablePlan plan = call.plan;
  p.hidden = kLayout.hidden;
  plan.rows = kLayout.rows, plan.units = kLayout.units, plan.team = kLayout.team();
  resident_loop<chosen::Cell, chosen::Real, MatrixLink<chosen::Matrix, chosen::Real>>(p, plan,
                                                                                      call.arrays);
}

// Lays the weights out as `MatrixProduct` reads them, and zeroes the mailboxes.
extern "C" __global__ void __launch_bounds__(kPortableThreads)
    portable_pack(const PortableLaunch call) {
  using Product = MatrixProduct<chosen::Matrix, chosen::Real>;
  constexpr MatrixLayout kLayout = chosen::Matrix::layout();
  constexpr int kTeam = kLayout.team(), kUnits = kLayout.units, kGates = kLayout.gates;
  constexpr int kHidden = kLayout.hidden;
  const int64_t first = int64_t{blockIdx.x} * kPortableThreads + threadIdx.x;
  const int64_t stride = int64_t{gridDim.x} * kPortableThreads;
  const int64_t count = call.problem.groups * kTeam * Product::kPerBlock;
  auto* packed = static_cast<FourWords*>(call.arrays.workspace);

  for (int64_t i = first; i < count; i += stride) {
    const int64_t block = i / Product::kPerBlock;
    const int first_unit = static_cast<int>(block % kTeam) * kUnits;
    packed[i] = Product::packed(i % Product::kPerBlock, [&](int input, int output) -> uint32_t {
      const int row = chosen::Cell::kBackward ? output : input;
      const int column = chosen::Cell::kBackward ? input : output;
      const auto weight = find_weight<chosen::Cell, chosen::Real>(
          call.arrays, kHidden, block / kTeam, row, column % kGates, first_unit + column / kGates);
      return weight.exists && column < kUnits * kGates ? weight.address->bits : 0;
    });
  }
  auto* mail = reinterpret_cast<uint64_t*>(packed + count);
  for (int64_t i = first; i < call.plan.mailbox_bytes / 8; i += stride) mail[i] = 0;
}

}  // namespace jaxrnn::gpu::portable
