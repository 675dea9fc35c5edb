// The C++ types behind a Dtype.
#pragma once

#include <type_traits>

#include "gpu/vendor.h"

namespace jaxrnn::gpu {

// What sums and states are kept in.
template <class Real>
using AccOf = std::conditional_t<std::is_same_v<Real, double>, double, float>;

template <class Real>
__device__ __forceinline__ AccOf<Real> rounded_to(AccOf<Real> x) {
  return to_float(from_float<Real>(x));
}

}  // namespace jaxrnn::gpu
