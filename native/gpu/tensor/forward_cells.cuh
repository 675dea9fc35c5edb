// The forward cells: add x·W to the product, update the state, and send h to the whole team.
#pragma once

#include "gpu/tensor/rows.cuh"

namespace jaxrnn::gpu {

//   Reader   await(turn), then read(turn, product)
//   Sender   put(turn, h), then publish(turn)
template <class T, class Reader, class Sender>
class ForwardCells {
  using Cell = typename T::Cell;
  using Real = typename T::Real;
  using Residuals = Saved<float, T::kGates>;
  using Gates = Column<T, Real, T::kGates>;
  static constexpr int kGates = T::kGates, kWidth = T::kWidth;

  struct Inputs {
    float gates[kWidth][kGates];
    uint32_t keep;  // zero after a reset, else all ones
  };

 public:
  JAXRNN_DEVICE explicit ForwardCells(const T& team)
      : team_(team),
        rows_(team),
        sender_(team),
        reader_(team),
        gates_(team, unit_, arrays().gates),
        saved_(team, unit_, arrays().saved),
        y_(team, unit_, arrays().y),
        h_seen_(team, unit_, arrays().h_seen),
        extra_(team, unit_, arrays().extra) {
    rows_.prefetch_from(true, gates_, team.lane % kGates);
  }

  JAXRNN_DEVICE void begin() {
    rows_.begin([&](int tile, const Seat<T>& seat) {
#pragma unroll 1
      for (int step = 0; step < rows_.kPrefetchSteps; ++step) rows_.prefetch(step);
      seat.load_state(arrays().h0, arrays().c0, rows_.states);
      rows_.note = first_scale(seat);
      send({tile, 0});
    });
    load(rows_.cursor, 0);
  }

  JAXRNN_DEVICE void prepare(Turn turn) {
    if (!has_rows()) return;
    const Turn next = team_.crews_next(turn);
    const Cursor cursor = rows_.next_cursor(turn);
    for_each<kWidth * kGates>([&](int n) {
      inputs_.gates[n / kGates][n % kGates] = rows_.decode(gate_bits_.at(n / kGates, n % kGates));
    });
    inputs_.keep = rows_.decode_keep(reset_bits_);
    load(cursor, next.round + rows_.zero_after(inputs_));
    rows_.prefetch(turn.round + rows_.kPrefetchSteps);
  }

  JAXRNN_DEVICE void run(Turn turn) {
    const Turn onward{turn.tile, turn.round + 1}, next = team_.crews_next(turn);
    reader_.await(turn);
    if (!has_rows()) return sender_.publish(onward);
    Residuals saved[kWidth];
    advance(turn, saved);
    send(onward);
    if (rows_.cursor.runs(turn.round))
      store(rows_.position(rows_.cursor, turn.round), rows_.states, saved);
    rows_.switch_tile(turn.tile, next.tile);
  }

  JAXRNN_DEVICE void finish() {
    rows_.finish([&](int tile) {
      const Seat seat(team_, tile);
      if (!seat.occupied) return;
      seat.store_state(arrays().h, arrays().c, rows_.states);
      seat.for_padding([&](uint32_t position) { store(position, {}, {}); });
    });
  }

 private:
  JAXRNN_DEVICE const ForwardArrays& arrays() const { return team_.call.arrays; }
  JAXRNN_DEVICE bool has_rows() const { return !T::kAllCellWarps || team_.warp_has_rows; }

  JAXRNN_DEVICE void send(Turn turn) const {
    float h[kWidth];
    for_each<kWidth>(
        [&](int i) { h[i] = rows_.states[i].h * (T::kScaled ? rows_.note.apply() : 1.f); });
    sender_.put(turn, h);
    sender_.publish(turn);
  }

  JAXRNN_DEVICE Scale first_scale(const Seat<T>& seat) const {
    constexpr int kLanes = std::min(T::kRowThreads, 16);
    uint32_t largest = 0;
    if (T::kScaled && arrays().h0 && seat.has_row) {
      const float* h0 = seat.row_in(arrays().h0);
#pragma unroll 4
      for (int u = team_.lane % kLanes; u < team_.hidden; u += kLanes)
        largest = max(largest, magnitude(h0[u]));
    }
    return Scale(T::kScaled ? largest_of_lanes<kLanes>(largest) : 0);
  }

  JAXRNN_DEVICE void advance(Turn turn, Residuals (&saved)[kWidth]) {
    Scale& scale = rows_.note;
    const uint32_t keep = inputs_.keep;
    const float unscale = T::kScaled ? scale.undo() : 1.f;
    const auto clip = static_cast<float>(team_.call.problem.clip);
    float product[kWidth][kGates];
    reader_.read(turn, product);
    for_each<kWidth>([&](int i) {
      // The product is linear in h, so a reset may drop it here.
      for (float& p : product[i]) p = masked(p * unscale, keep);
      State<float> next{masked(rows_.states[i].h, keep), masked(rows_.states[i].c, keep)};
      saved[i] = Cell::template forward<Activations<!std::is_same_v<Real, Bfloat16>>>(
          inputs_.gates[i], product[i], rows_.vectors[i], clip, next);
      if (rows_.cursor.runs(turn.round)) rows_.states[i] = next;
    });
    if (T::kScaled)
      scale = Cell::kRange == Range::kUnit || !keep ? Scale::unit() : scale.at_least_unit();
  }

  JAXRNN_DEVICE void load(const Cursor& cursor, uint32_t step) {
    const uint32_t position = rows_.position(cursor, step);
    gates_.load_if(cursor.runs(step), position, gate_bits_);
    reset_bits_ = rows_.load_reset_if(cursor.runs(step), position);
  }

  JAXRNN_DEVICE void store(uint32_t position, const State<float> (&states)[kWidth],
                           const Residuals (&saved)[kWidth]) const {
    y_.store(position, [&](int i, int) { return states[i].h; });
    if (!arrays().saved) return;
    saved_.store(position, [&](int i, int k) { return saved[i].gates[k]; });
    if (Cell::kHasExtra) extra_.store(position, [&](int i, int) { return saved[i].extra; });
    h_seen_.store(position, [&](int i, int) { return saved[i].h; });
  }

  const T& team_;
  const uint32_t unit_ = pinned(team_.unit);
  Rows<T, Scale> rows_;  // h travels under that scale; every block derives the same one for a row
  const Sender sender_;
  const Reader reader_;
  const Gates gates_, saved_;
  const Column<T, Real> y_, h_seen_;
  const Column<T, float> extra_;
  typename Gates::Bits gate_bits_;
  uint32_t reset_bits_;
  Inputs inputs_ = {};
};

}  // namespace jaxrnn::gpu
