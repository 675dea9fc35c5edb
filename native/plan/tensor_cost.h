// Estimates of run time, good enough to rank plans.
#pragma once

#include "plan/tensor_plan.h"

namespace jaxrnn {

double tensor_microseconds(const Problem& p, const TensorPlan& plan);

// The XLA lowering: one matrix product and one fusion a step.
double scan_microseconds(const Problem& p);

}  // namespace jaxrnn
