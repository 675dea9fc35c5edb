// Estimates of run time, good enough to rank plans.
#pragma once

#include <cmath>

#include "plan/tensor_plan.h"

namespace jaxrnn {

struct StepCosts {
#define COST(name, value) double name = value;
#include "plan/step_costs.h"
#undef COST
};

// The larger of two times, but smoothly: where one sets the pace, less of the other still wins.
inline double smooth_max(double a, double b) {
  return std::pow(std::pow(a, 4) + std::pow(b, 4), 0.25);
}

// `costs` are the rated card's. Work on the chip goes by the card's clock, and the rest by its
// memory.
double tensor_microseconds(const Problem& p, const TensorPlan& plan, const CardRates& rates,
                           const StepCosts& costs = {});

// x·W as a product of its own, which memory paces.
double gates_microseconds(const Problem& p, const CardRates& rates);

}  // namespace jaxrnn
