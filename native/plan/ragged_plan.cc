#include "plan/ragged_plan.h"

#include "plan/tensor_cost.h"

namespace jaxrnn {

std::optional<TensorPlan> plan_spare(const Problem& p, const Device& device, const GpuPlan& first) {
  const auto* tensor = std::get_if<TensorPlan>(&first);
  if (!p.ragged || !tensor) return {};
  if (!with_layout(p, tensor->shape, [](const auto& l) { return l.takes_many_rows(); })) return {};
  Problem typical = p;
  typical.steps = kTypicalSteps;
  const auto a_third_full = [&](TensorPlan plan) {
    plan.microseconds = tensor_microseconds(typical, plan, device.rates);
    return pace_of(plan).at(1, 1 / 3.f);
  };
  // It is one more kernel to compile. Only clusters start as soon as any other has ended.
  float least = 0.7f * a_third_full(*tensor);
  std::optional<TensorPlan> spare;
  for (const TensorPlan& plan : tensor_plans(p, device)) {
    if (kShapes[plan.shape].exchange == Exchange::kCluster && a_third_full(plan) < least)
      spare = plan, least = a_third_full(plan);
  }
  return spare;
}

bool pays_for_ordering(const GpuPlan& plan) {
  const auto* tensor = std::get_if<TensorPlan>(&plan);
  return tensor && tensor->microseconds > 100;
}

}  // namespace jaxrnn
