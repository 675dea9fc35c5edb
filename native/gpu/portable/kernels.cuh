// One cell's portable kernels. The build instantiates this once for each cell.
#pragma once

#include "gpu/portable/general.cuh"
#include "gpu/portable/launch.h"
#include "gpu/portable/resident.cuh"

namespace jaxrnn::gpu {

template <class Cell>
const void* portable_kernel(const Problem& p, const PortablePlan& plan) {
  using namespace portable;
  return with_real(p.dtype, [&](auto real) {
    using Real = decltype(real);
    const auto forward = plan.resident ? resident_forward<Cell, Real> : general_forward<Cell, Real>;
    const auto backward =
        plan.resident ? resident_backward<Cell, Real> : general_backward<Cell, Real>;
    return p.backward ? reinterpret_cast<const void*>(backward)
                      : reinterpret_cast<const void*>(forward);
  });
}

}  // namespace jaxrnn::gpu
