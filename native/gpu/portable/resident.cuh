// The portable time loops that keep their state, and as many weights as fit, on chip.
#pragma once

#include "gpu/portable/mailbox.cuh"
#include "gpu/portable/product.cuh"
#include "gpu/portable/unit.cuh"

namespace jaxrnn::gpu::portable {

// A tile as one thread sees it. The thread may own one unit of one row.
struct Tile {
  int64_t group, first_row;
  int64_t steps = 0;  // of the longest row
  int rows;
  int member;      // this block's place in its team
  int row, local;  // in the tile, and among the block's units
  int unit;
  bool owner;  // if not, `row` and `unit` are valid to read with but belong to another thread

  static __device__ __forceinline__ int64_t count(const Problem& p, const PortablePlan& plan) {
    return p.groups * ceil_div(p.batch, plan.rows);
  }

  __device__ __forceinline__ Tile(const Problem& p, const PortablePlan& plan,
                                  const int32_t* lengths, int64_t index) {
    const int64_t per_group = ceil_div(p.batch, plan.rows);
    group = index / per_group;
    first_row = index % per_group * plan.rows;
    rows = static_cast<int>(p.batch - first_row < plan.rows ? p.batch - first_row : plan.rows);
#pragma unroll 1
    for (int r = 0; r < rows; ++r) {
      const int64_t length = Row(p, lengths, group, first_row + r).length;
      if (length > steps) steps = length;
    }
    member = blockIdx.x % plan.team;
    row = threadIdx.x / plan.units;
    local = threadIdx.x % plan.units;
    unit = member * plan.units + local;
    owner = row < rows && unit < p.hidden;
    if (!owner) row = unit = 0;
  }
};

template <class Cell, class Real>
__device__ __forceinline__ void resident_forward(const Problem& p, const PortablePlan& plan,
                                                 const Arrays& a) {
  using Acc = AccOf<Real>;
  const int hidden = static_cast<int>(p.hidden);
  const float per_hidden = 1.0f / hidden;
  Product<Acc> product(plan, shared_memory());
  Mailbox<Acc> mailbox(p, plan, a.workspace);  // [row, unit]

  for (int64_t index = blockIdx.x / plan.team; index < Tile::count(p, plan); index += plan.teams) {
    const Tile tile(p, plan, a.lengths, index);
    product.load_weights(a.workspace, tile.group, tile.member);
    Unit<Cell, Real> unit(p, a, tile.group, tile.first_row + tile.row, tile.unit);
    unit.start();

    auto next = unit.fetch(tile.owner ? 0 : -1);
    for (int64_t step = 0; step < tile.steps; ++step) {
      const auto inputs = next;
      const Acc h = unit.operand();
      if (plan.team == 1) {
        if (tile.owner) product.operand(tile.row)[tile.unit] = h;
      } else {
        mailbox.next_round();
        if (tile.owner) mailbox.send(tile.row * hidden + tile.unit, h);
        mailbox.receive(threadIdx.x, kPortableThreads, tile.rows * hidden, [&](int i, Acc value) {
          const int row = static_cast<int>((i + 0.5f) * per_hidden);  // i / hidden, exact here
          product.operand(row)[i - row * hidden] = value;
        });
      }
      if (tile.owner) next = unit.fetch(step + 1);
      product.multiply(tile.rows);
      if (tile.owner) {
        Acc sums[Cell::sizes().gates];
        product.results(tile.row * plan.outputs() + tile.local, plan.units, sums);
        unit.advance(step, unit.prepare(inputs), sums);
      }
    }
    if (tile.owner) {
      unit.save();
      unit.zero_padding();
    }
  }
}

template <class Cell, class Real>
__device__ __forceinline__ void resident_backward(const Problem& p, const PortablePlan& plan,
                                                  const Arrays& a) {
  using Acc = AccOf<Real>;
  Product<Acc> product(plan, shared_memory());
  Mailbox<Acc> mailbox(p, plan, a.workspace);  // [sender, row, output]
  const int share = plan.rows * plan.outputs();

  for (int64_t index = blockIdx.x / plan.team; index < Tile::count(p, plan); index += plan.teams) {
    const Tile tile(p, plan, a.lengths, index);
    product.load_weights(a.workspace, tile.group, tile.member);
    Unit<Cell, Real> unit(p, a, tile.group, tile.first_row + tile.row, tile.unit);
    unit.start();

    // Each turn finishes the step after `step` and begins `step`, whose slopes it works out while
    // the team's shares of the gradient are on their way.
    auto next = unit.fetch(tile.owner ? tile.steps - 1 : -1);
    for (int64_t step = tile.steps - 1;; --step) {
      if (tile.owner) {
        const auto prepared = unit.prepare(next);
        if (step + 1 < tile.steps) {
          const int mine = tile.row * plan.outputs() + tile.unit;
          Acc sum = 0;
          if (plan.team == 1) {
            sum = product.result(mine);
          } else {
            mailbox.receive(mine, share, plan.team * share, [&](int, Acc value) { sum += value; });
          }
          unit.receive(step + 1, sum);
        }
        unit.undo(step, prepared, product.operand(tile.row) + tile.local, plan.units);
        next = unit.fetch(step - 1);
      }
      if (step < 0) break;
      product.multiply(tile.rows);
      if (plan.team > 1) {
        mailbox.next_round();
        for (int i = threadIdx.x; i < tile.rows * plan.outputs(); i += kPortableThreads) {
          mailbox.send(tile.member * share + i, product.result(i));
        }
      }
    }
    if (tile.owner) {
      unit.save();
      unit.zero_padding();
    }
  }
}

}  // namespace jaxrnn::gpu::portable
