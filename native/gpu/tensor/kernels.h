// The tensor-core kernels' argument, and how the launcher finds them.
#pragma once

#include "gpu/vendor.h"
#include "plan/tensor_plan.h"

namespace jaxrnn::gpu {

template <class Arrays>
struct Launch {
  Problem problem;
  TensorPlan plan;
  Arrays arrays;
  uint4* weights;         // packed in the order of the MMA's fragments
  uint4* ring;            // the boxes of a grid
  int first_item, items;  // of this launch: a grid takes one wave at a time

  // A group that an earlier wave began has its weights packed already.
  JAXRNN_INLINE int first_new_group() const { return ceil_div(first_item, plan.shares); }
  JAXRNN_INLINE int new_groups() const {
    return ceil_div(first_item + items, plan.shares) - first_new_group();
  }
};

// Returns `visit(Real{})`, for the types that the tensor cores take.
template <class Visitor>
auto with_tensor_real(Dtype dtype, Visitor visit) {
  if (dtype == Dtype::kFloat16) return visit(Half{});
  return dtype == Dtype::kBfloat16 ? visit(Bfloat16{}) : visit(float{});
}

// Both take a Launch.
struct TensorKernels {
  const void *pack, *loop;
};

// Defined in instantiate.cuh, which one generated unit includes for each cell and type.
template <class Cell, class Real>
TensorKernels tensor_kernels(bool backward, int shape);

}  // namespace jaxrnn::gpu
