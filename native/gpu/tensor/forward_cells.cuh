// The forward cells: take the product, apply the cell, and send the new operand to the whole team.
#pragma once

#include "gpu/tensor/bounded.cuh"
#include "gpu/tensor/packet/row_reducer.cuh"
#include "gpu/tensor/product_share.cuh"
#include "gpu/tensor/records.cuh"
#include "gpu/tensor/sequences.cuh"
#include "gpu/tensor/watch.cuh"

namespace jaxrnn::gpu {

//   Reader   await(turn), then read(turn, product)
//   Sender   put(turn, operand), then publish(turn)
template <class T, class Reader, class Sender>
class ForwardCells {
  using Cell = typename T::Cell;
  using Math = MathOf<T>;
  static constexpr int kWidth = T::kWidth;
  static constexpr bool kBounded = T::kBounded;
  // How many of a thread's units are neighbours, and how many lanes have those of one run of 32.
  static constexpr int kRun = T::kUnitStep == 1 ? kWidth : 1,
                       kRunLanes = std::min(T::kRowThreads, 32 / kRun);

 public:
  JAXRNN_DEVICE explicit ForwardCells(const T& team)
      : team_(team),
        records_(team),
        sender_(team),
        reader_(team),
        sequences_(team),
        reducer_(team),
        watch_(team, run_of_lanes<kRunLanes>()) {}

  JAXRNN_DEVICE void begin() {
    records_.begin([&](int tile, const ThreadPlace<T>& place) {
#pragma unroll 1
      for (int step = 0; step < records_.kPrefetchSteps; ++step) prefetch(step);
      if constexpr (kBounded) {
        records_.scale = first_scale(place);
        if (!starts_in_range<Cell>(records_.scale)) records_.stop_after(tile, 0);
      }
      send<0>({tile, 0});
    });
    load(records_.cursor, 0);
  }

  JAXRNN_DEVICE void prepare(Turn turn) {
    if (!has_rows()) return;
    const Turn next = team_.crews_next(turn);
    const Cursor cursor = records_.next_cursor(turn);
    typename Sequences<T>::Inputs inputs;
    sequences_.decode(inputs);
    for_each<kWidth>(
        [&](int i) { Cell::template prepare<Math>(inputs[i], records_.vectors[i], prepared_[i]); });
    load(cursor, ceil_div(next.round, T::kPhases) + team_.zero_after(prepared_));
    prefetch(step_of(turn) + records_.kPrefetchSteps);
  }

  template <int kPhase>
  JAXRNN_DEVICE void run(Turn turn, Index<kPhase>) {
    const Turn onward{turn.tile, turn.round + 1}, next = team_.crews_next(turn);
    reader_.await(turn);
    if (!has_rows()) return sender_.publish(onward);
    advance<kPhase>(turn);
    send<(kPhase + 1) % T::kPhases>(onward);
    if (kPhase + 1 < T::kPhases) return;
    if (records_.cursor.runs(step_of(turn)))
      sequences_.store(records_.position(records_.cursor, step_of(turn)), works_);
    records_.switch_tile(turn.tile, next.tile);
  }

  JAXRNN_DEVICE void finish() {
    records_.finish([&](int tile) {
      const ThreadPlace<T> place(team_, tile);
      if (!place.occupied) return;
      place.store_states(records_.states);
      place.for_padding([&](uint32_t position) { sequences_.clear(position); });
      if (team_.rank == 0 && team_.local_unit == 0) place.hand_over(records_.cursor.length);
    });
  }

 private:
  JAXRNN_DEVICE bool has_rows() const { return !T::kAllCellWarps || team_.warp_has_rows; }

  static JAXRNN_DEVICE uint32_t step_of(Turn turn) { return turn.round / T::kPhases; }

  template <int kPhase>
  JAXRNN_DEVICE void send(Turn turn) const {
    using Share = ProductShare<T, kPhase>;
    constexpr int kDepth = Share::kDepth;
    float operand[kWidth];
    for_each<kWidth>([&](int i) {
      // The states of a thread with no unit stay zeros.
      const bool wanted =
          (kPhase == 0 && i == 0 && kDepth == T::hidden) || sequences_.within(i, kDepth);
      const float value = kPhase ? works_[i].passed[0] : records_.states[i][0];
      operand[i] = wanted ? value * (kBounded ? records_.scale.apply() : 1.f) : 0;
    });
    for_each<kWidth / kRun>([&](int n) { watch_.template check<kRun>(operand + n * kRun); });
    if (Share::has_operand(team_)) sender_.put(turn, operand);
    sender_.publish(turn);
  }

  JAXRNN_DEVICE Scale first_scale(const ThreadPlace<T>& place) const {
    constexpr int kLanes = std::min(T::kRowThreads, 16);
    return Scale(
        largest_of_lanes<kLanes>(largest_initial<kLanes>(team_, place, team_.lane % kLanes)));
  }

  template <int kPhase>
  JAXRNN_DEVICE void advance(Turn turn) {
    using Share = ProductShare<T, kPhase>;
    const float unscale = kBounded ? records_.scale.undo() : 1.f;
    float product[kWidth][Share::kGates], next[kWidth][T::kStates];
    reader_.read(turn, product);
    if (watch_.stops(product[0][0])) records_.stop_after(turn.tile, step_of(turn));
    for_each<kWidth>([&](int i) {
      for_each<Share::kGates>(
          [&](int k) { works_[i].product[Share::kFirstGate + k] = product[i][k] * unscale; });
      for_each<T::kStates>([&](int s) { next[i][s] = records_.states[i][s]; });
    });
    run_phase<kPhase, Math>(reducer_, sequences_, prepared_, records_.vectors, next, works_);
    if (kPhase + 1 == T::kPhases && records_.cursor.runs(step_of(turn))) {
      for_each<kWidth>(
          [&](int i) { for_each<T::kStates>([&](int s) { records_.states[i][s] = next[i][s]; }); });
    }
    if constexpr (kBounded) records_.scale = after_step(records_.scale, works_[0]);
  }

  JAXRNN_DEVICE void load(const Cursor& cursor, uint32_t step) {
    sequences_.load_if(cursor.runs(step), records_.position(cursor, step));
  }
  JAXRNN_DEVICE void prefetch(uint32_t step) const {
    sequences_.prefetch_if(records_.cursor.runs(step), records_.position(records_.cursor, step));
  }

  const T& team_;
  Records<T> records_;
  const Sender sender_;
  const Reader reader_;
  Sequences<T> sequences_;
  RowReducer<T> reducer_;
  const RangeWatch<T> watch_;
  float prepared_[kWidth][Cell::kPrepared] = {};
  Work<Cell> works_[kWidth] = {};
};

}  // namespace jaxrnn::gpu
