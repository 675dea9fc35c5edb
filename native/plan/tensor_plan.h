// Spreads a problem over a device's tensor cores.
#pragma once

#include <optional>
#include <vector>

#include "plan/choice.h"
#include "plan/device.h"
#include "plan/tensor_launch.h"

namespace jaxrnn {

// Each shape is a kernel to compile, so the choice among them does not depend on T.
constexpr int kTypicalSteps = 128;

// Of the wide shape.
Areas areas_of(const Problem& p);

// Returns `visit(layout)` for the layout of the shape's family. No other host code tells the
// families apart.
template <class Visitor>
auto with_layout(const Problem& p, int shape, Visitor visit) {
  const Shape& s = kShapes[shape];
  if (s.exchange == Exchange::kBulk) return visit(BulkLayout{s, p.cell, p.dtype, p.backward});
  if (s.exchange == Exchange::kStreamed)
    return visit(StreamedLayout{s, p.cell, p.dtype, p.backward, p.hidden});
  if (s.exchange == Exchange::kWide)
    return visit(WideLayout{s, p.cell, p.dtype, p.backward, p.hidden, areas_of(p)});
  if (s.direct) return visit(DirectLayout{s, p.cell, p.dtype, p.backward, p.hidden});
  return visit(PacketLayout{s, p.cell, p.dtype, p.backward});
}

// The sizes that every family has. For a family's own answers, use `with_layout`.
inline Tiling tiling_of(const Problem& p, int shape) {
  return with_layout(p, shape, [](const Tiling& tiling) { return tiling; });
}

// The plan with that shape and that many tiles, if it can run the problem on the device.
std::optional<TensorPlan> fit_shape(const Problem& p, const Device& device, int shape, int tiles);

// Every such plan.
std::vector<TensorPlan> tensor_plans(const Problem& p, const Device& device);

// The fastest of them.
std::optional<TensorPlan> plan_tensor(const Problem& p, const Device& device);

// Whether a loop can form x·W from `p.features`, and is faster so than after a product of XLA's.
bool gains_by_features(const Problem& p, const Device& device);

Workspace tensor_workspace(const Problem& p);

Choice describe(const TensorPlan& plan, const Problem& p);

}  // namespace jaxrnn
