// Estimates of run time, good enough to rank plans.
#pragma once

#include "plan/tensor_plan.h"

namespace jaxrnn {

struct StepCosts {
#define COST(name, value) double name = value;
#include "plan/step_costs.h"
#undef COST
};

double tensor_microseconds(const Problem& p, const TensorPlan& plan, const StepCosts& costs = {});

// x·W as a product of its own, which memory paces.
double gates_microseconds(const Problem& p, const StepCosts& costs = {});

// The XLA lowering: one matrix product and one fusion a step.
double scan_microseconds(const Problem& p);

}  // namespace jaxrnn
