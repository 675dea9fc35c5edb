// Spreads a problem over a device's tensor cores.
#pragma once

#include <optional>

#include "plan/bulk_layout.h"
#include "plan/choice.h"
#include "plan/device.h"
#include "plan/packet_layout.h"

namespace jaxrnn {

// The work is `groups * shares` items, each `rows * tiles` batch rows of one group.
struct TensorPlan {
  int shape;   // an index into kShapes
  int blocks;  // in a team
  int rows;    // in a tile
  int tiles;
  int shares;
  int teams;  // in one launch, an item to each
  int waves;  // items that run one after another
  int shared_bytes;
  double microseconds;  // estimated, for the whole call
};

// Returns `visit(layout)`.
template <class Visitor>
auto with_layout(const Problem& p, int shape, Visitor visit) {
  const Shape& s = kShapes[shape];
  if (s.exchange == Exchange::kBulk)
    return visit(BulkLayout{s, p.cell.gates, p.cell.vectors, p.dtype, p.backward});
  return visit(PacketLayout{s, p.cell.gates, p.cell.vectors, p.dtype, p.backward});
}

inline Tiling tiling_of(const Problem& p, int shape) {
  return with_layout(p, shape, [](const Tiling& tiling) { return tiling; });
}

// A group's packed weights: each product warp's fragments, and then a scale for each warp.
template <class Layout>
constexpr int64_t weight_packets(const Layout& layout, int blocks) {
  const int64_t warps = blocks * Layout::kProductWarps;
  return warps * layout.slabs(blocks) * layout.fragments() * 32 +
         round_up(warps * int64_t{sizeof(float)} / kPacketBytes, 8);
}

// The plan with that shape and that many tiles, if it can run the problem on the device.
std::optional<TensorPlan> fit_shape(const Problem& p, const Device& device, int shape, int tiles);

// The fastest of them.
std::optional<TensorPlan> plan_tensor(const Problem& p, const Device& device);

Workspace tensor_workspace(const Problem& p);

Choice describe(const TensorPlan& plan, const Problem& p);

}  // namespace jaxrnn
