// The portable time loop for any size: a block runs one row, and keeps nothing on chip. A unit's
// state waits between steps in the arrays that will hold its final value. The blocks of a team
// share the products of their rows, so that each weight is read once for many rows.
#pragma once

#include "gpu/portable/general_product.cuh"

namespace jaxrnn::gpu::portable {

// The whole block calls each of its functions.
template <class Cell, class Real>
class GeneralRow {
  using Acc = AccOf<Real>;
  static constexpr int kPhases = Cell::sizes().phases(), kProducts = Cell::sizes().products;

 public:
  __device__ __forceinline__ GeneralRow(const PortableLaunch& call, GeneralProduct<Acc>& product,
                                        int64_t tile)
      : p_(call.problem),
        a_(call.arrays),
        product_(product),
        member_(blockIdx.x % call.plan.team),
        group_(tile / ceil_div(p_.batch, call.plan.team)),
        first_row_(tile % ceil_div(p_.batch, call.plan.team) * call.plan.team),
        hidden_(p_.hidden),
        rows_(std::min<int64_t>(call.plan.team, p_.batch - first_row_)),
        narrow_(static_cast<Acc*>(a_.workspace) + call.plan.mailbox_bytes / sizeof(Acc) +
                int64_t{blockIdx.x} * general_lines(Cell::sizes()) * hidden_) {}

  __device__ __forceinline__ void run() {
    int64_t steps = 0, longest = 0;
#pragma unroll 1
    for (int r = 0; r < rows_; ++r) {
      const int64_t length = Row(p_, a_, group_, first_row_ + r).length;
      longest = std::max(longest, length);
      if (r == member_) steps = length;
    }
    runs_ = member_ < rows_;
    each([&](auto& unit, int64_t) {
      unit.start();
      unit.save();
      unit.zero_padding();
    });
    for (int64_t i = 0; i < longest; ++i) {
      runs_ = i < steps;
      for_indices<kPhases>([&](auto phase) {
        run_phase<decltype(phase)::value>(Cell::kBackward ? steps - 1 - i : i);
      });
      if constexpr (Cell::kBackward && kProducts > 0) {
        each([&](auto& unit, int64_t j) {
          unit.restore();
          unit.receive(received(Cell::product(0), j));
          unit.save();
        });
      }
    }
  }

 private:
  // Calls `visit(unit, its index)` for each of this thread's units.
  template <class Visitor>
  __device__ __forceinline__ void each(Visitor visit) const {
#pragma unroll 1
    for (int64_t j = threadIdx.x; runs_ && j < hidden_; j += kPortableThreads) {
      Unit<Cell, Real> unit(p_, a_, group_, first_row_ + member_, j);
      visit(unit, j);
    }
  }

  template <int kPhase>
  __device__ __forceinline__ void run_phase(int64_t step) {
    if constexpr (!Cell::kBackward && kProducts > 0) {
      if constexpr (kPhase == 0) {
        each([&](auto& unit, int64_t j) {
          unit.restore();
          narrow_[j] = rounded_to<Real>(unit.template operand<0>());
        });
      }
      multiply<kPhase>();
    }
    for_segments<Cell, kPhase>([&](auto segment) { run_segment<decltype(segment)::value>(step); },
                               [&](auto segment) { reduce<decltype(segment)::value>(); });
    if constexpr (Cell::kBackward && kProducts > 0) multiply<kProducts - 1 - kPhase>();
  }

  template <int kSegment>
  __device__ __forceinline__ void run_segment(int64_t step) {
    constexpr Segment kOwn = Cell::segment(kSegment);
    constexpr bool kBegins = kSegment == 0 || !Cell::segment(kSegment - 1).reduced();  // its phase
    constexpr bool kLast = kSegment + 1 == Cell::sizes().segments();
    constexpr bool kEnds = !kOwn.reduced();  // its phase
    constexpr int kPhase = kOwn.phase;
    Acc parts[kMostReduced];
    for (int i = 0; i < kMostReduced; ++i) parts[i] = neutral<Acc>(kOwn, i);
    each([&](auto& unit, int64_t j) {
      Work<Cell>& work = unit.work;
      const auto inputs = unit.fetch(step);
      unit.restore();
      for (int k = 0; kSegment > 0 && k < Cell::sizes().carried; ++k)
        work.carried[k] = carried_[k * hidden_ + j];
      for (int i = 0; !kBegins && i < kMostReduced; ++i) work.passed[i] = passed_[i];
      if constexpr (kBegins && Cell::kBackward && kPhase > 0)
        work.passed[0] = received(Cell::product(kProducts - kPhase), j);
      for (int g = 0; kBegins && !Cell::kBackward && g < Cell::sizes().gates; ++g) {
        const ProductShape shape = Cell::product(kPhase);
        if (shape.has(g)) work.product[g] = j < shape.units(hidden_) ? wide_[g * hidden_ + j] : 0;
      }

      unit.template advance<kSegment>(step, unit.prepare(inputs));

      if (kLast) unit.save();
      for (int k = 0; !kLast && k < Cell::sizes().carried; ++k)
        carried_[k * hidden_ + j] = work.carried[k];
      for (int i = 0; i < kOwn.reduced(); ++i)
        parts[i] = combined(kOwn, i, parts[i], work.passed[i]);
      if constexpr (kEnds && Cell::kBackward) {
        for (int g = 0; g < Cell::sizes().gates; ++g)
          wide_[g * hidden_ + j] = unit.template gradient<kOwn.phase>(g);
      } else if constexpr (kEnds && !kLast) {
        narrow_[j] = rounded_to<Real>(unit.template operand<kOwn.phase + 1>());
      }
    });
    for (int i = 0; i < kOwn.reduced(); ++i) passed_[i] = parts[i];
  }

  template <int kSegment>
  __device__ __forceinline__ void reduce() {
    constexpr Segment kOwn = Cell::segment(kSegment);
    for_indices<kOwn.reduced()>([&](auto i) {
      partials_[threadIdx.x] = passed_[i.value];
      __syncthreads();
      passed_[i.value] =
          reduced(kOwn, i.value, partials_,
                  hidden_ < kPortableThreads ? static_cast<int>(hidden_) : kPortableThreads);
      __syncthreads();
    });
  }

  // Where another row of the tile has the line that begins at `own` in this block's workspace.
  __device__ __forceinline__ Acc* of_row(Acc* own, int row) const {
    return own + int64_t{row - member_} * general_lines(Cell::sizes()) * hidden_;
  }

  // Forward, wide = narrow · weights. Backward, narrow = weights · wide. Both are for all the rows
  // of the tile. Units past a narrow product keep what they held, and `run_segment` takes zeros.
  template <int kProduct>
  __device__ __forceinline__ void multiply() {
    constexpr ProductShape kShape = Cell::product(kProduct);
    const int64_t rows = kShape.rows(hidden_), columns = kShape.columns(hidden_);
    const Real* weights =
        static_cast<const Real*>(a_.recurrent[kProduct]) + group_ * rows * columns;
    const auto gate = [&](int row, int64_t column) -> Acc& {
      if (kShape.width) column = column / kShape.units(1) * hidden_ + column % kShape.units(1);
      return of_row(wide_, row)[kShape.first_gate * hidden_ + column];
    };
    if constexpr (Cell::kBackward) {
      product_.template run<true>(
          rows_, columns, rows, gate,
          [&](int64_t k, int64_t unit) { return to_float(weights[unit * columns + k]); },
          [&](int row, int64_t unit, Acc sum) { of_row(narrow_, row)[unit] = sum; });
    } else {
      product_.template run<false>(
          rows_, rows, columns, [&](int row, int64_t k) { return of_row(narrow_, row)[k]; },
          [&](int64_t k, int64_t column) { return to_float(weights[k * columns + column]); },
          [&](int row, int64_t column, Acc sum) { gate(row, column) = sum; });
    }
  }

  // Backward: what a product has given to unit j of its operand.
  __device__ __forceinline__ Acc received(const ProductShape& shape, int64_t j) const {
    return j < shape.rows(hidden_) ? narrow_[j] : 0;
  }

  const Problem& p_;
  const Arrays& a_;
  GeneralProduct<Acc>& product_;
  const int member_;  // this block's place in its team, and its row's in the tile
  const int64_t group_, first_row_, hidden_;
  const int rows_;
  Acc* const narrow_;  // the block's workspace: [H], then [G·H], then [carried·H]
  Acc* const wide_ = narrow_ + hidden_;
  Acc* const carried_ = wide_ + Cell::sizes().gates * hidden_;
  Acc* const partials_ = static_cast<Acc*>(shared_memory());
  Acc passed_[kMostReduced] = {};
  bool runs_;  // whether the block has a row, and that has this step
};

template <class Cell, class Real>
__device__ __forceinline__ void general_loop(const PortableLaunch& call) {
  const Problem& p = call.problem;
  GeneralProduct<AccOf<Real>> product(call);
  for (int64_t index = blockIdx.x / call.plan.team;
       index < p.groups * ceil_div(p.batch, call.plan.team); index += call.plan.teams) {
    GeneralRow<Cell, Real>(call, product, index).run();
  }
}

}  // namespace jaxrnn::gpu::portable
