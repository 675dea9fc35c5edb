// The backward cells: add up the partial sums of the operand's gradient, and turn them into that of
// the product.
#pragma once

#include "gpu/tensor/packet/row_reducer.cuh"
#include "gpu/tensor/product_share.cuh"
#include "gpu/tensor/records.cuh"
#include "gpu/tensor/sequences.cuh"

namespace jaxrnn::gpu {

//   Receiver   request(turn), then total(turn, sums); with several products, total<kProduct>
//   Writer     put(turn, gradients)
template <class T, class Receiver, class Writer>
class BackwardCells {
  using Cell = typename T::Cell;
  using Math = FastMath<false>;
  using Totals = typename Records<T>::Totals;
  static constexpr int kWidth = T::kWidth, kTotals = Cell::sizes().totals;

 public:
  JAXRNN_DEVICE explicit BackwardCells(const T& team)
      : team_(team),
        records_(team),
        receiver_(team),
        writer_(team),
        sequences_(team),
        reducer_(team) {}

  JAXRNN_DEVICE void begin() {
    records_.begin([&](int tile, const ThreadPlace<T>&) {
#pragma unroll 1
      for (int round = 0; round < records_.kPrefetchSteps; ++round) prefetch(step_of(0) - round);
      records_.store_totals(tile, {});
    });
    load(records_.cursor, step_of(0));
  }

  JAXRNN_DEVICE void prepare(Turn turn) {
    const Turn next = team_.crews_next(turn);
    const Cursor cursor = records_.next_cursor(turn);
    typename Sequences<T>::Inputs inputs;
    sequences_.decode(inputs);
    for_each<kWidth>(
        [&](int i) { Cell::template prepare<Math>(inputs[i], records_.vectors[i], prepared_[i]); });
    const uint32_t zero = team_.zero_after(prepared_);
    receiver_.request({turn.tile, turn.round - 1 + zero});
    load(cursor, step_of(next.round + T::kPhases - 1) + zero);
    prefetch(step_of(turn.round) - records_.kPrefetchSteps);
  }

  // A row that does not run yields garbage. That stays in its own column of the product, which
  // `receive` then drops.
  template <int kPhase>
  JAXRNN_DEVICE void run(Turn turn, Index<kPhase>) {
    using Share = ProductShare<T, product_of<T>(kPhase)>;
    receive<kPhase>(turn);
    float next[kWidth][T::kStates], gradients[kWidth][Share::kGates];
    for_each<kWidth>(
        [&](int i) { for_each<T::kStates>([&](int s) { next[i][s] = records_.states[i][s]; }); });
    run_phase<kPhase, Math>(reducer_, sequences_, prepared_, records_.vectors, next, works_);
    for_each<kWidth>([&](int i) {
      const bool wanted = sequences_.within(i, Share::kUnits);
      for_each<Share::kGates>(
          [&](int k) { gradients[i][k] = wanted ? works_[i].product[Share::kFirstGate + k] : 0; });
    });
    writer_.put(turn, gradients);
    if (kPhase + 1 < T::kPhases) return;
    if (records_.cursor.runs(step_of(turn.round))) {
      for_each<kWidth>(
          [&](int i) { for_each<T::kStates>([&](int s) { records_.states[i][s] = next[i][s]; }); });
      Totals totals;
      records_.load_totals(turn.tile, totals);
      sequences_.store(records_.position(records_.cursor, step_of(turn.round)), works_);
      for_each<kWidth>([&](int i) {
        for_each<kTotals>([&](int k) { totals[i * kTotals + k] += works_[i].totals[k]; });
      });
      records_.store_totals(turn.tile, totals);
    }
    records_.switch_tile(turn.tile, team_.crews_next(turn).tile);
  }

  JAXRNN_DEVICE void finish() {
    records_.finish([&](int tile) {
      receiver_.request({tile, team_.rounds - 1});
      receive<0>({tile, team_.rounds});
      const ThreadPlace<T> place(team_, tile);
      if (!place.occupied) return;
      place.store_states(records_.states);
      Totals totals;
      records_.load_totals(tile, totals);
      place.for_units([&](int i) {
        for_each<kTotals>([&](int k) {
          place.unit_in(team_.call.arrays.totals, i, kTotals)[k * T::hidden] =
              totals[i * kTotals + k];
        });
      });
      place.for_padding([&](uint32_t position) { sequences_.clear(position); });
      if (team_.rank == 0 && team_.local_unit == 0) place.hand_over(records_.cursor.length);
    });
  }

 private:
  // Past the first step it wraps around, to a step that no row runs.
  JAXRNN_DEVICE uint32_t step_of(uint32_t round) const {
    return team_.steps - 1 - round / T::kPhases;
  }

  // Takes what came through the product in the round before.
  template <int kPhase>
  JAXRNN_DEVICE void receive(Turn turn) {
    if (kPhase == 0 && turn.round == 0) return;
    constexpr int kProduct = product_of<T>(kPhase - 1);
    float sums[kWidth] = {};
    if constexpr (T::kPhases == 1) {
      receiver_.total({turn.tile, turn.round - 1}, sums);
    } else if (ProductShare<T, kProduct>::has_operand(team_)) {
      receiver_.template total<kProduct>({turn.tile, turn.round - 1}, sums);
    }
    const bool ran = records_.cursor.runs(step_of(turn.round - 1));
    for_each<kWidth>([&](int i) {
      if (kPhase > 0) works_[i].passed[0] = sums[i];
      if (kPhase == 0 && ran) records_.states[i][0] += sums[i];
    });
  }

  JAXRNN_DEVICE void load(const Cursor& cursor, uint32_t step) {
    sequences_.load_if(cursor.runs(step), records_.position(cursor, step));
  }
  JAXRNN_DEVICE void prefetch(uint32_t step) const {
    sequences_.prefetch_if(records_.cursor.runs(step), records_.position(records_.cursor, step));
  }

  const T& team_;
  Records<T> records_;
  Receiver receiver_;
  const Writer writer_;
  Sequences<T> sequences_;
  RowReducer<T> reducer_;
  float prepared_[kWidth][Cell::kPrepared];
  Work<Cell> works_[kWidth] = {};
};

}  // namespace jaxrnn::gpu
