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

  __device__ __forceinline__ Tile(const Problem& p, const PortablePlan& plan, const Arrays& arrays,
                                  int64_t index) {
    const int64_t per_group = ceil_div(p.batch, plan.rows);
    group = index / per_group;
    first_row = index % per_group * plan.rows;
    rows = static_cast<int>(p.batch - first_row < plan.rows ? p.batch - first_row : plan.rows);
#pragma unroll 1
    for (int r = 0; r < rows; ++r) {
      const int64_t length = Row(p, arrays, group, first_row + r).length;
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

// A block's part in one tile. The whole block calls each of its functions.
template <class Cell, class Real>
class Resident {
  using Acc = AccOf<Real>;
  using Prepared = typename Unit<Cell, Real>::Prepared;
  static constexpr int kPhases = Cell::sizes().phases(), kGates = Cell::sizes().gates;

 public:
  __device__ __forceinline__ Resident(const PortableLaunch& call, const Tile& tile,
                                      const Product<Acc>& product, Mailbox<Acc>& mailbox)
      : plan_(call.plan),
        hidden_(static_cast<int>(call.problem.hidden)),
        tile_(tile),
        product_(product),
        mailbox_(mailbox),
        unit_(call.problem, call.arrays, tile.group, tile.first_row + tile.row, tile.unit) {}

  __device__ __forceinline__ void run() {
    unit_.start();
    if constexpr (Cell::kBackward) {
      backward();
    } else {
      forward();
    }
    if (tile_.owner) {
      unit_.save();
      unit_.zero_padding();
    }
  }

 private:
  __device__ __forceinline__ void forward() {
    auto next = unit_.fetch(tile_.owner ? 0 : -1);
    for (int64_t step = 0; step < tile_.steps; ++step) {
      const auto inputs = next;
      Prepared prepared;
      for_indices<kPhases>([&](auto phase) {
        constexpr int kPhase = decltype(phase)::value;
        gather(unit_.template operand<kPhase>(), product_.operand(0), plan_.inputs());
        if (kPhase == 0 && tile_.owner) next = unit_.fetch(step + 1);
        product_.multiply(tile_.rows);
        if (tile_.owner) {
          product_.results(tile_.row * plan_.outputs() + tile_.local, plan_.units,
                           unit_.work.product);
          if (kPhase == 0) prepared = unit_.prepare(inputs);
        }
        advance<kPhase>(step, prepared);
      });
    }
  }

  // Each turn finishes the step after `step` and begins `step`, whose slopes it works out while the
  // team's shares of the gradient are on their way.
  __device__ __forceinline__ void backward() {
    auto next = unit_.fetch(tile_.owner ? tile_.steps - 1 : -1);
    for (int64_t step = tile_.steps - 1;; --step) {
      const Prepared prepared = unit_.prepare(next);
      if (tile_.owner && step + 1 < tile_.steps) unit_.receive(step + 1, received());
      if (step < 0) break;
      for_indices<kPhases>([&](auto phase) {
        constexpr int kPhase = decltype(phase)::value;
        if (kPhase > 0 && tile_.owner) unit_.work.passed[0] = received();
        advance<kPhase>(step, prepared);
        if (tile_.owner) {
          for (int g = 0; g < kGates; ++g)
            product_.operand(tile_.row)[g * plan_.units + tile_.local] =
                unit_.template gradient<kPhase>(g);
          if (kPhase + 1 == kPhases) next = unit_.fetch(step - 1);
        }
        product_.multiply(tile_.rows);
        if (plan_.team == 1) return;
        mailbox_.next_round();  // [sender, row, output]
        for (int i = threadIdx.x; i < tile_.rows * plan_.outputs(); i += kPortableThreads)
          mailbox_.send(tile_.member * share() + i, product_.result(i));
      });
    }
  }

  template <int kPhase>
  __device__ __forceinline__ void advance(int64_t step, const Prepared& prepared) {
    for_segments<Cell, kPhase>(
        [&](auto segment) {
          if (tile_.owner) unit_.template advance<decltype(segment)::value>(step, prepared);
        },
        [&](auto segment) {
          constexpr Segment kOwn = Cell::segment(decltype(segment)::value);
          // The side of the product that has room for H numbers a row.
          Acc* terms = Cell::kBackward ? product_.partials() : product_.operand(0);
          const int pitch = Cell::kBackward ? plan_.outputs() : plan_.inputs();
          Acc* passed = unit_.work.passed;  // they rotate, so that one copy of the code serves all
#pragma unroll 1
          for (int i = 0; i < kOwn.reduced(); ++i) {
            __syncthreads();
            gather(passed[0], terms, pitch);
            __syncthreads();
            for (int k = 1; k < kOwn.reduced(); ++k) passed[k - 1] = passed[k];
            if (tile_.owner)
              passed[kOwn.reduced() - 1] = reduced(kOwn, i, terms + tile_.row * pitch, hidden_);
          }
          __syncthreads();
        });
  }

  // Brings a number from every unit of the tile into shared memory, as [row, unit].
  __device__ __forceinline__ void gather(Acc own, Acc* to, int pitch) {
    if (plan_.team == 1) {
      if (tile_.owner) to[tile_.row * pitch + tile_.unit] = own;
      return;
    }
    mailbox_.next_round();
    if (tile_.owner) mailbox_.send(tile_.row * hidden_ + tile_.unit, own);
    mailbox_.receive(threadIdx.x, kPortableThreads, tile_.rows * hidden_, [&](int i, Acc value) {
      const int row = static_cast<int>((i + 0.5f) * per_hidden_);  // i / hidden, exact here
      to[row * pitch + i - row * hidden_] = value;
    });
  }

  __device__ __forceinline__ int share() const { return plan_.rows * plan_.outputs(); }

  // Backward: the owner's unit of the last product.
  __device__ __forceinline__ Acc received() const {
    const int mine = tile_.row * plan_.outputs() + tile_.unit;
    if (plan_.team == 1) return product_.result(mine);
    Acc sum = 0;
    mailbox_.receive(mine, share(), plan_.team * share(), [&](int, Acc value) { sum += value; });
    return sum;
  }

  const PortablePlan& plan_;
  const int hidden_;
  const float per_hidden_ = 1.0f / hidden_;
  const Tile& tile_;
  const Product<Acc>& product_;
  Mailbox<Acc>& mailbox_;
  Unit<Cell, Real> unit_;
};

template <class Cell, class Real>
__device__ __forceinline__ void resident_loop(const PortableLaunch& call) {
  const PortablePlan& plan = call.plan;
  Product<AccOf<Real>> product(plan, shared_memory());
  Mailbox<AccOf<Real>> mailbox(call.problem, plan, call.arrays.workspace);
  for (int64_t index = blockIdx.x / plan.team; index < Tile::count(call.problem, plan);
       index += plan.teams) {
    const Tile tile(call.problem, plan, call.arrays, index);
    if (call.arrays.unfinished && tile.steps == 0) continue;
    product.load_weights(call.arrays.workspace, tile.group, tile.member);
    Resident<Cell, Real>(call, tile, product, mailbox).run();
  }
}

}  // namespace jaxrnn::gpu::portable
