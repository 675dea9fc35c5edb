// The backward cells: add up the partial sums of dh, and turn them into gate gradients.
#pragma once

#include "gpu/tensor/rows.cuh"

namespace jaxrnn::gpu {

//   Receiver   request(turn), then total(turn, dh)
//   Writer     put(turn, gradients)
template <class T, class Receiver, class Writer>
class BackwardCells {
  using Cell = typename T::Cell;
  using Real = typename T::Real;
  using Gradients = Gradient<float, T::kGates>[T::kWidth];
  using Totals = typename Rows<T, uint32_t>::Totals;
  static constexpr int kGates = T::kGates, kVectors = Cell::kVectors, kWidth = T::kWidth;

  struct Bits {
    typename Column<T, Real, kGates>::Bits gates;
    typename Column<T, float>::Bits extra;
    typename Column<T, Real>::Bits h, dy;
    uint32_t reset;
  };
  struct Prepared {
    typename Cell::template Slopes<float> slopes[kWidth];
    float dy[kWidth];
    uint32_t keep;  // zero after a reset, else all ones
  };

 public:
  JAXRNN_DEVICE explicit BackwardCells(const T& team)
      : team_(team),
        rows_(team),
        receiver_(team),
        writer_(team),
        saved_(team, unit_, arrays().saved),
        d_gates_(team, unit_, arrays().d_gates),
        d_product_(team, unit_, arrays().d_product),
        h_seen_(team, unit_, arrays().h_seen),
        dy_(team, unit_, arrays().dy),
        extra_(team, unit_, arrays().extra) {
    const int input = team.lane % 8;
    rows_.prefetch_from(true, saved_, input % kGates);
    if (Cell::kHasExtra) rows_.prefetch_from(input == 4, extra_);
    if (Cell::kNeedsH) rows_.prefetch_from(input == 5, h_seen_);
    rows_.prefetch_from(input == 6 && arrays().dy, dy_);
  }

  JAXRNN_DEVICE void begin() {
    rows_.begin([&](int tile, const Seat<T>& seat) {
#pragma unroll 1
      for (int round = 0; round < rows_.kPrefetchSteps; ++round) rows_.prefetch(step_of(round));
      seat.load_state(arrays().dh, arrays().dc, rows_.states);
      rows_.note = 0;
      rows_.store_totals(tile, {});
    });
    load(rows_.cursor, step_of(0));
  }

  JAXRNN_DEVICE void prepare(Turn turn) {
    const Turn next = team_.crews_next(turn);
    const Cursor cursor = rows_.next_cursor(turn);
    const auto clip = static_cast<float>(team_.call.problem.clip);
    for_each<kWidth>([&](int i) {
      Saved<float, kGates> saved{
          {}, from_bits<float>(bits_.extra.at(i)), from_bits<Real>(bits_.h.at(i))};
      for_each<kGates>([&](int k) { saved.gates[k] = from_bits<Real>(bits_.gates.at(i, k)); });
      prepared_.slopes[i] = Cell::template slopes<Activations<true>>(saved, rows_.vectors[i], clip);
      prepared_.dy[i] = rows_.decode(bits_.dy.at(i));
    });
    prepared_.keep = rows_.decode_keep(bits_.reset);
    const uint32_t zero = rows_.zero_after(prepared_);
    receiver_.request({turn.tile, turn.round - 1 + zero});
    load(cursor, step_of(next.round) + zero);
    rows_.prefetch(step_of(turn.round + rows_.kPrefetchSteps));
  }

  // A row that does not run yields garbage. That stays in its own column of the product, which
  // `receive` then drops.
  JAXRNN_DEVICE void run(Turn turn) {
    receive(turn);
    // Adding to -0 changes nothing, so it costs nothing.
    Totals added, totals;
    for (float& x : added) x = -0.f;
    State<float> d[kWidth];
    Gradients gradients;
    for_each<kWidth>([&](int i) {
      d[i] = {rows_.states[i].h + prepared_.dy[i], rows_.states[i].c};
      gradients[i] =
          Cell::backward(prepared_.slopes[i], rows_.vectors[i], d[i], added + i * kVectors);
    });
    writer_.put(turn, gradients);
    if (rows_.cursor.runs(step_of(turn.round))) {
      const uint32_t keep = rows_.note = prepared_.keep;
      for_each<kWidth>(
          [&](int i) { rows_.states[i] = {masked(d[i].h, keep), masked(d[i].c, keep)}; });
      rows_.load_totals(turn.tile, totals);
      store(rows_.position(rows_.cursor, step_of(turn.round)), gradients);
      for_each<kWidth * kVectors>([&](int n) { totals[n] += added[n]; });
      rows_.store_totals(turn.tile, totals);
    }
    rows_.switch_tile(turn.tile, team_.crews_next(turn).tile);
  }

  JAXRNN_DEVICE void finish() {
    rows_.finish([&](int tile) {
      receiver_.request({tile, team_.steps - 1});
      receive({tile, team_.steps});
      const Seat seat(team_, tile);
      if (!seat.occupied) return;
      seat.store_state(arrays().dh0, arrays().dc0, rows_.states);
      Totals totals;
      rows_.load_totals(tile, totals);
      seat.for_units([&](int i) {
        float* d_vectors = seat.unit_in(arrays().d_vectors, i, kVectors);
        for_each<kVectors>([&](int k) { d_vectors[k * team_.hidden] = totals[i * kVectors + k]; });
      });
      seat.for_padding([&](uint32_t position) { store(position, {}); });
    });
  }

 private:
  JAXRNN_DEVICE const BackwardArrays& arrays() const { return team_.call.arrays; }
  // Past the first step it wraps around, to a step that no row runs.
  JAXRNN_DEVICE uint32_t step_of(uint32_t round) const { return team_.steps - 1 - round; }

  // Adds what came through the product in the round before.
  JAXRNN_DEVICE void receive(Turn turn) {
    if (turn.round == 0) return;
    float dh[kWidth];
    receiver_.total({turn.tile, turn.round - 1}, dh);
    for_each<kWidth>([&](int i) { rows_.states[i].h += masked(dh[i], rows_.note); });
  }

  JAXRNN_DEVICE void load(const Cursor& cursor, uint32_t step) {
    const uint32_t position = rows_.position(cursor, step);
    const bool runs = cursor.runs(step);
    saved_.load_if(runs, position, bits_.gates);
    if (Cell::kHasExtra) extra_.load_if(runs, position, bits_.extra);
    if (Cell::kNeedsH) h_seen_.load_if(runs, position, bits_.h);
    dy_.load_if(runs && arrays().dy, position, bits_.dy);
    bits_.reset = rows_.load_reset_if(runs, position);
  }

  JAXRNN_DEVICE void store(uint32_t position, const Gradients& gradients) const {
    d_gates_.store(position, [&](int i, int k) { return gradients[i].gates[k]; });
    if (Cell::kSplitGradient)
      d_product_.store(position, [&](int i, int k) { return gradients[i].product[k]; });
  }

  const T& team_;
  const uint32_t unit_ = pinned(team_.unit);
  Rows<T, uint32_t> rows_;  // the note is all ones if the step just undone read the h before it
  Receiver receiver_;
  const Writer writer_;
  const Column<T, Real, kGates> saved_, d_gates_, d_product_;
  const Column<T, Real> h_seen_, dy_;
  const Column<T, float> extra_;
  Bits bits_ = {};
  Prepared prepared_;
};

}  // namespace jaxrnn::gpu
