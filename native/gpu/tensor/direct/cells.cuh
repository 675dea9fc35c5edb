// A compute warp's time loop, in either pass. Its states never leave their registers.
//
//   Product   give(turn, numbers), later take(turn, sums, meanwhile), and then rearm(turn)
//
// A row that does not run yields garbage, which stays in its own column of the product.
#pragma once

#include "gpu/tensor/bounded.cuh"
#include "gpu/tensor/direct/ring.cuh"
#include "gpu/tensor/watch.cuh"

namespace jaxrnn::gpu {

template <class T, class Product>
class DirectCells {
  using Cell = typename T::Cell;
  using Own = OwnCells<T>;
  using Ring = CellRing<T>;
  static constexpr int kWidth = T::kWidth, kTiles = T::kTiles, kOwnRows = Own::kOwnRows;
  static constexpr int kStates = T::kStates, kVectors = Cell::sizes().vectors,
                       kTotals = Cell::sizes().totals;
  static constexpr bool kBounded = T::kBounded;
  using Given = float[kWidth][T::layout().given()];
  using Taken = float[kWidth][T::layout().taken()];

 public:
  JAXRNN_DEVICE explicit DirectCells(const T& team)
      : team_(team), watch_(team, Own::lanes_of_row(team.lane)) {
    for_each<kWidth>([&](int i) {
      addresses_[i] = Ring::address(team, Own::row(team, i), Own::local_unit(team, i));
      load_vectors(team, unit(i - i % kOwnRows), vectors_[i]);
    });
    for_each<kTiles * kOwnRows>([&](int n) {
      const TileRow<T> row(team, n / kOwnRows, Own::row(team, n % kOwnRows));
      lengths_[n / kOwnRows][n % kOwnRows] = row.cursor().length;
      if constexpr (kBounded) {
        const Scale scale = scales_[n / kOwnRows][n % kOwnRows] = first_scale(row);
        if (!starts_in_range<Cell>(scale)) lengths_[n / kOwnRows][n % kOwnRows] = 0;
      }
    });
    for_own([&](int tile, int i, const TileRow<T>& row) {
      for_each<kStates>([&](int s) {
        if (arrays().initial[s]) states_[tile][i][s] = row.in(arrays().initial[s])[unit(i)];
      });
    });
  }

  // Backward, the first product is of zeros. Forward, the last is dropped.
  JAXRNN_DEVICE void run(Product& product) {
    for_each<kTiles>([&](int tile) {
      if constexpr (T::kBackward) {
        product.give({tile, 0}, {});
      } else {
        give_state(product, {tile, 0}, states_[tile]);
      }
    });
#pragma unroll 1
    for (uint32_t begun = 0; begun != team_.steps / kUnrolled; ++begun) {
      for_indices<kUnrolled * kTiles>([&](auto n) {
        constexpr int kRound = decltype(n)::value / kTiles;
        take_turn(product, {n.value % kTiles, begun * kUnrolled + kRound},
                  begun * (kUnrolled / Ring::kSteps) + kRound / Ring::kSteps,
                  kRound % Ring::kSteps);
      });
    }
    for_each<kTiles>([&](int tile) {
      Taken taken;
      product.take({tile, team_.steps}, taken, [] {});
      if constexpr (T::kBackward) receive({tile, team_.steps}, taken);
    });
  }

  JAXRNN_DEVICE void finish() const {
    for_own([&](int tile, int i, const TileRow<T>& row) {
      if (unit(i) == 0) row.hand_over(lengths_[tile][i % kOwnRows]);
      for_each<kStates>([&](int s) { row.in(arrays().final[s])[unit(i)] = states_[tile][i][s]; });
      for_each<kTotals>([&](int k) {
        row.in(arrays().totals, kTotals)[k * T::hidden + unit(i)] = totals_[tile][i][k];
      });
    });
  }

 private:
  // The turn's round is the nth of its stage.
  JAXRNN_DEVICE void take_turn(Product& product, Turn turn, uint32_t stage, int nth) {
    const uint32_t offset = (stage % Ring::kStages * Ring::kSteps + nth) * Ring::kStepBytes +
                            turn.tile * T::kRows * Ring::kRowBytes;
    float prepared[kWidth][Cell::kPrepared], next[kWidth][kStates];
    Taken taken;
    product.take(turn, taken, [&] {
      if (turn.tile == 0 && nth == 0) Ring::await(team_, Ring::kPrepared, stage);
      for_each<kWidth>([&](int i) { Ring::read(addresses_[i] + offset, prepared[i]); });
    });
    if constexpr (T::kBackward) receive(turn, taken);

    Work<Cell> works[kWidth] = {};
    for_each<kWidth>([&](int i) {
      if constexpr (!T::kBackward) {
        const float unscale =
            kBounded ? product.unscale() * scales_[turn.tile][i % kOwnRows].undo() : 1.f;
        for_each<T::kGates>([&](int k) { works[i].product[k] = taken[i][k] * unscale; });
      }
      for_each<kStates>([&](int s) { next[i][s] = states_[turn.tile][i][s]; });
      Cell::template step<0, MathOf<T>>(prepared[i], vectors_[i], next[i], works[i]);
    });
    if constexpr (T::kBackward) {
      give_gradient(product, {turn.tile, turn.round + 1}, works);
    } else {
      for_each<kBounded ? kOwnRows : 0>(
          [&](int r) { scales_[turn.tile][r] = after_step(scales_[turn.tile][r], works[r]); });
      give_state(product, {turn.tile, turn.round + 1}, next);
    }

    product.rearm(turn);
    for_each<kWidth>([&](int i) {
      uint32_t& length = lengths_[turn.tile][i % kOwnRows];
      const bool ran = runs(turn, i) & !watch_.stops(taken[i][0]);
      if (kBounded && !ran) length = min(length, turn.round);
      if (kBounded && !ran) works[i].stores[0] = __uint_as_float(Ring::kStopped);
      Ring::write(addresses_[i] + offset, works[i].stores);
      for_each<kStates>(
          [&](int s) { states_[turn.tile][i][s] = ran ? next[i][s] : states_[turn.tile][i][s]; });
      for_each<kTotals>([&](int k) {
        if (ran) totals_[turn.tile][i][k] += works[i].totals[k];
      });
    });
    if (turn.tile + 1 == kTiles && nth + 1 == Ring::kSteps)
      Ring::announce(team_, Ring::kComputed, stage);
  }

  JAXRNN_DEVICE void give_gradient(Product& product, Turn turn,
                                   const Work<Cell> (&works)[kWidth]) const {
    Given given;
    for_each<kWidth>([&](int i) {
      const bool wanted = within(i, Cell::product(0).units(T::hidden));
      for_each<T::kGates>([&](int k) { given[i][k] = wanted ? works[i].product[k] : 0; });
    });
    product.give(turn, given);
  }

  JAXRNN_DEVICE void give_state(Product& product, Turn turn,
                                const float (&states)[kWidth][kStates]) const {
    Given given;
    for_each<kWidth>([&](int i) {
      const float scale = kBounded ? scales_[turn.tile][i % kOwnRows].apply() : 1.f;
      given[i][0] = within(i, Cell::product(0).rows(T::hidden)) ? states[i][0] * scale : 0;
      watch_.template check<1>(given[i]);
    });
    product.give(turn, given);
  }

  // Backward: takes what came through the product from the round before.
  JAXRNN_DEVICE void receive(Turn turn, const Taken& taken) {
    for_each<kWidth>([&](int i) {
      if (runs({turn.tile, turn.round - 1}, i)) states_[turn.tile][i][0] += taken[i][0];
    });
  }

  JAXRNN_DEVICE Scale first_scale(const TileRow<T>& row) const {
    return Scale(largest_of_column(largest_initial<8>(team_, row, team_.lane / 4)));
  }

  JAXRNN_DEVICE const Arrays& arrays() const { return team_.call.arrays; }
  JAXRNN_DEVICE int unit(int i) const { return team_.rank * T::kUnits + Own::local_unit(team_, i); }
  // Whether cell i is among the first `units`. What the others compute may be NaN.
  JAXRNN_DEVICE bool within(int i, int units) const {
    constexpr int kAll = T::kBlock ? kPartUnits * T::layout().parts() : T::blocks * T::kUnits;
    return units >= kAll || unit(i) < units;
  }
  JAXRNN_DEVICE bool runs(Turn turn, int i) const {
    const uint32_t step = T::kBackward ? team_.steps - 1 - turn.round : turn.round;
    return step < lengths_[turn.tile][i % kOwnRows];
  }

  // Calls `visit(tile, i, row)` for those of the thread's cells that exist.
  template <class Visit>
  JAXRNN_DEVICE void for_own(Visit visit) const {
    for_each<kTiles * kWidth>([&](int n) {
      const int tile = n / kWidth, i = n % kWidth;
      const TileRow<T> row(team_, tile, Own::row(team_, i));
      if (row.exists && within(i, T::hidden)) visit(tile, i, row);
    });
  }

  const T& team_;
  const RangeWatch<T> watch_;
  uint32_t addresses_[kWidth], lengths_[kTiles][kOwnRows];
  Scale scales_[kTiles][kOwnRows];  // that a bounded operand travels under
  float vectors_[kWidth][room_for(kVectors)];
  float states_[kTiles][kWidth][kStates] = {};
  float totals_[kTiles][kWidth][room_for(kTotals)] = {};
};

}  // namespace jaxrnn::gpu
