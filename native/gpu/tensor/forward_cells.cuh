// The forward cells: take the product, apply the cell, and send the new operand to the whole team.
#pragma once

#include "gpu/tensor/records.cuh"
#include "gpu/tensor/sequences.cuh"

namespace jaxrnn::gpu {

//   Reader   await(turn), then read(turn, product)
//   Sender   put(turn, operand), then publish(turn)
template <class T, class Reader, class Sender>
class ForwardCells {
  using Cell = typename T::Cell;
  using Math = FastMath<std::is_same_v<typename T::Real, Bfloat16> && Cell::kForgiving>;
  using Stores = typename Sequences<T>::Stores;
  static constexpr int kWidth = T::kWidth;
  static constexpr bool kBounded = T::kScaled && !T::kSelfScaled;

 public:
  JAXRNN_DEVICE explicit ForwardCells(const T& team)
      : team_(team), records_(team), sender_(team), reader_(team), sequences_(team) {}

  JAXRNN_DEVICE void begin() {
    records_.begin([&](int tile, const ThreadPlace<T>& place) {
#pragma unroll 1
      for (int step = 0; step < records_.kPrefetchSteps; ++step) prefetch(step);
      if constexpr (kBounded) records_.scale = first_scale(place);
      send({tile, 0});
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
    load(cursor, next.round + team_.zero_after(prepared_));
    prefetch(turn.round + records_.kPrefetchSteps);
  }

  JAXRNN_DEVICE void run(Turn turn) {
    const Turn onward{turn.tile, turn.round + 1}, next = team_.crews_next(turn);
    reader_.await(turn);
    if (!has_rows()) return sender_.publish(onward);
    Stores stores;
    advance(turn, stores);
    send(onward);
    if (records_.cursor.runs(turn.round))
      sequences_.store(records_.position(records_.cursor, turn.round), stores);
    records_.switch_tile(turn.tile, next.tile);
  }

  JAXRNN_DEVICE void finish() {
    records_.finish([&](int tile) {
      const ThreadPlace<T> place(team_, tile);
      if (!place.occupied) return;
      place.store_states(records_.states);
      place.for_padding([&](uint32_t position) { sequences_.store(position, {}); });
    });
  }

 private:
  JAXRNN_DEVICE bool has_rows() const { return !T::kAllCellWarps || team_.warp_has_rows; }

  JAXRNN_DEVICE void send(Turn turn) const {
    float operand[kWidth];
    for_each<kWidth>([&](int i) {
      operand[i] = records_.states[i][0] * (kBounded ? records_.scale.apply() : 1.f);
    });
    sender_.put(turn, operand);
    sender_.publish(turn);
  }

  // What is not finite stays so under any scale, and must not decide that of the rest.
  JAXRNN_DEVICE Scale first_scale(const ThreadPlace<T>& place) const {
    constexpr int kLanes = std::min(T::kRowThreads, 16);
    uint32_t largest = 0;
    for_each<T::kStates>([&](int s) {
      const void* initial = team_.call.arrays.initial[s];
      if (!(Cell::kBounding >> s & 1) || !initial || !place.has_row) return;
      const float* row = place.row_in(initial);
#pragma unroll 4
      for (int u = team_.lane % kLanes; u < T::hidden; u += kLanes) {
        const uint32_t size = magnitude(row[u]);
        largest = max(largest, size < kInfinite ? size : 0);
      }
    });
    return Scale(largest_of_lanes<kLanes>(largest));
  }

  JAXRNN_DEVICE void advance(Turn turn, Stores& stores) {
    const float unscale = kBounded ? records_.scale.undo() : 1.f;
    float product[kWidth][T::kGates];
    reader_.read(turn, product);
    bool restart = false;
    for_each<kWidth>([&](int i) {
      float next[T::kStates];
      for (float& p : product[i]) p *= unscale;
      for_each<T::kStates>([&](int s) { next[s] = records_.states[i][s]; });
      restart = Cell::template step<Math>(prepared_[i], records_.vectors[i], product[i], next,
                                          stores[i], nullptr);
      if (records_.cursor.runs(turn.round))
        for_each<T::kStates>([&](int s) { records_.states[i][s] = next[s]; });
    });
    const Scale least(magnitude(Cell::bound()));
    if constexpr (kBounded) records_.scale = restart ? least : records_.scale.at_least(least);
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
  float prepared_[kWidth][Cell::kPrepared] = {};
};

}  // namespace jaxrnn::gpu
