// What the tensor-core kernels are told of a call. They include this, as their launcher does.
#pragma once

#include "plan/bulk_layout.h"
#include "plan/direct_layout.h"
#include "plan/row_order.h"
#include "plan/streamed_layout.h"
#include "plan/wide_layout.h"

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
  bool roles_apart;     // the device's, for that estimate
  int together = 1;     // waves whose blocks share a multiprocessor
};

// Whether the kernel watches its operand, and may stop a row after any step (gpu/tensor/watch.cuh).
// An operand with a bound has one scale for the whole row. One in packets has a scale for each
// part, but they share one in the product, which matters only between blocks of weights.
template <class Layout>
constexpr bool stops_rows(const Layout& l) {
  return l.self_scaled ? l.packet_scales() && l.phases == 1 : l.scaled && !l.backward;
}
constexpr bool stops_rows(const WideLayout&) { return false; }

// A group's packed weights: each product warp's fragments, and then a scale for each warp.
template <class Layout>
constexpr int weight_scales(const Layout&, int blocks) {
  return blocks * Layout::kProductWarps;
}
template <class Layout>
constexpr int64_t weight_scales_at(const Layout& layout, int blocks) {
  return int64_t{weight_scales(layout, blocks)} * layout.panels(blocks) * layout.fragments() * 32;
}
template <class Layout>
constexpr int64_t weight_packets(const Layout& layout, int blocks) {
  return weight_scales_at(layout, blocks) + round_up(weight_scales(layout, blocks) / 4, 8);
}

// How the blocks of `tensor_pack` share the fragments of one product warp.
struct Packing {
  int parts;      // blocks: only one, if the fragments have a scale to agree on
  int fragments;  // in a part
  int each;       // for one of its warps: several, to share the arithmetic of their addresses

  template <class Layout>
  constexpr Packing(const Layout& layout, int blocks)
      : parts(layout.scaled ? 1 : layout.panels(blocks)),
        fragments(layout.panels(blocks) / parts * layout.fragments()),
        each(std::max<int>(ceil_div(fragments, 32), blocks > 1 ? 4 : 2)) {}

  constexpr int warps() const { return ceil_div(fragments, each); }
};

struct TensorLaunch {
  Problem problem;
  TensorPlan plan;
  void* weights;          // packed in the order of the MMA's fragments
  void* ring;             // the mailboxes of a grid
  int first_item, items;  // of this launch: a grid takes one wave at a time
  Arrays arrays;
  RowOrder order = {};

  // A group that an earlier wave or window began has its weights packed already.
  JAXRNN_INLINE int first_new_group() const { return ceil_div(first_item, plan.shares); }
  JAXRNN_INLINE int new_groups() const {
    if (arrays.unfinished_before) return 0;
    return ceil_div(first_item + items, plan.shares) - first_new_group();
  }
};

}  // namespace jaxrnn
