// Spreads a problem over a device's tensor cores.
#pragma once

#include <optional>

#include "plan/choice.h"
#include "plan/device.h"
#include "plan/tensor_layout.h"

namespace jaxrnn {

// The work is `groups * shares` items, each `rows * tiles` batch rows of one group.
struct TensorPlan {
  int shape;   // an index into kShapes
  int blocks;  // in a team
  int rows;    // in a tile
  int tiles;
  int shares;
  int teams;            // in one launch, an item to each
  int waves;            // items that run one after another
  double microseconds;  // estimated, for the whole call
};

inline Layout layout_of(const Problem& p, int shape) {
  return {kShapes[shape], p.cell.gates, p.cell.vectors, p.dtype, p.backward};
}

// The plan with that shape and that many tiles, if it can run the problem on the device.
std::optional<TensorPlan> fit_shape(const Problem& p, const Device& device, int shape, int tiles);

// The fastest of them.
std::optional<TensorPlan> plan_tensor(const Problem& p, const Device& device);

Workspace tensor_workspace(const Problem& p);

Choice describe(const TensorPlan& plan, const Problem& p);

}  // namespace jaxrnn
