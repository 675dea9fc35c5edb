// The C++ types behind a Dtype.
#pragma once

#include <type_traits>

#include "gpu/vendor.h"

namespace jaxrnn::gpu {

// What sums and states are kept in.
template <class Real>
using AccOf = std::conditional_t<std::is_same_v<Real, double>, double, float>;

// Returns `visit(Real{})`.
template <class Visitor>
auto with_real(Dtype dtype, Visitor visit) {
  if (dtype == Dtype::kFloat16) return visit(Half{});
  if (dtype == Dtype::kBfloat16) return visit(Bfloat16{});
  if (dtype == Dtype::kFloat32) return visit(float{});
  return visit(double{});
}

}  // namespace jaxrnn::gpu
