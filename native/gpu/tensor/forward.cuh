// The forward loop. Each step, a block gathers all of h, multiplies it into its own units' gates,
// applies the cell, and sends its part of the new h to the whole team.
#pragma once

#include "gpu/tensor/forward_product.cuh"

namespace jaxrnn::gpu {

// One unit of one row: its state, and its traffic with global memory.
template <class T, class Cell, class Real>
struct ForwardElement {
  static constexpr int kGates = Cell::kGates;
  using Residuals = Saved<float, kGates>;

  struct Bits {
    uint32_t gates[kGates], reset;
  };
  struct Inputs {
    float gates[kGates];
    uint32_t keep;  // zero after a reset, else all ones
  };

  Cursor cursor;
  State<float> state;
  Scale scale;  // under which h travels; every block derives the same one for a row

  JAXRNN_DEVICE void begin(const T& team, int tile, int element) {
    const ForwardArrays& a = team.call.arrays;
    cursor = team.cursor(tile, element);
    state = team.load_state(a.h0, a.c0, tile, element);
#pragma unroll 1
    for (int step = 0; step < kPrefetchSteps; ++step) team.prefetch(cursor, step);
    if constexpr (T::kScaled) {
      uint32_t largest = 0;
      if (a.h0 && team.has_row(tile, element)) {
        const float* h0 = static_cast<const float*>(a.h0) + team.state_row(tile, element) * team.hidden;
#pragma unroll 4
        for (int u = team.lane % 16; u < team.hidden; u += 16) largest = max(largest, magnitude(h0[u]));
      }
      scale = Scale(largest_of_lanes<16>(largest));
    }
  }

  JAXRNN_DEVICE float outgoing() const { return T::kScaled ? state.h * scale.apply() : state.h; }

  JAXRNN_DEVICE Residuals advance(const T& team, int step, const Inputs& in, float (&product)[kGates]) {
#pragma unroll
    for (int k = 0; k < kGates; ++k) {
      // The product is linear in h, so a reset may as well drop it here.
      product[k] = masked(T::kScaled ? product[k] * scale.undo() : product[k], in.keep);
    }
    State<float> next{masked(state.h, in.keep), masked(state.c, in.keep)};
    const Residuals saved = Cell::template forward<Activations<Real>>(in.gates, product, team.vectors, team.clip, next);
    if (cursor.runs(step)) state = next;
    if constexpr (T::kScaled) {
      scale = Cell::kRange == Range::kUnit || !in.keep ? Scale::unit() : scale.at_least_unit();
    }
    return saved;
  }

  JAXRNN_DEVICE Bits load(const T& team, uint32_t step) const {
    const uint32_t position = team.position(cursor, step);
    Bits bits;
    team.load_gates_if(cursor.runs(step), bits.gates, team.call.arrays.gates, position);
    bits.reset = team.load_reset_if(cursor.runs(step), position);
    return bits;
  }

  static JAXRNN_DEVICE Inputs decode(const T& team, const Bits& bits) {
    Inputs in{{}, bits.reset ? 0 : ~0u};
    for_each<kGates>([&](int k) { in.gates[k] = team.decode(bits.gates[k]); });
    return in;
  }

  JAXRNN_DEVICE void store(const T& team, uint32_t step, const Residuals& saved) const {
    store_if(cursor.runs(step), team, team.position(cursor, step), state.h, saved);
  }

  static JAXRNN_DEVICE void store_if(bool wanted, const T& team, uint32_t position, float y, const Residuals& saved) {
    const ForwardArrays& a = team.call.arrays;
    store_rounded_if<Real>(wanted, team.in_real(a.y, position), y);
    wanted = wanted && a.saved;
    team.store_gates_if(wanted, a.saved, position, saved.gates);
    if (Cell::kHasExtra) store_rounded_if<float>(wanted, team.in_acc(a.extra, position), saved.extra);
    store_rounded_if<Real>(wanted, team.in_real(a.h_seen, position), saved.h);
  }

  JAXRNN_DEVICE void finish(const T& team, int tile, int element) const {
    if (!team.owns(tile, element)) return;
    team.store_state(team.call.arrays.h, team.call.arrays.c, tile, element, state);
    team.for_padding(tile, element, [&](uint32_t position) { store_if(true, team, position, 0, {}); });
  }
};

template <class Cell, class Real, int kShape>
JAXRNN_DEVICE void run_loop(const Launch<ForwardArrays>& call, uint32_t shared) {
  using T = Team<Cell, Real, kShape, ForwardArrays>;
  using Element = ForwardElement<T, Cell, Real>;
  // Two row blocks leave no registers to hold a turn's results until the next product.
  constexpr bool kLateStores = T::kChoresInProduct && T::kRowBlocks == 1;
  T team(call, shared);
  ForwardProduct<T, OperandOf<Real>> product(team);
  Element elements[T::kTiles][T::kElements];
  typename Element::Bits bits[T::kElements];
  typename Element::Inputs inputs[T::kElements] = {};
  typename Element::Residuals saved[T::kElements] = {};

  const auto store = [&](Turn turn) {
    for_each<T::kElements>([&](int e) { elements[turn.tile][e].store(team, turn.round, saved[e]); });
  };
  const auto load = [&](Turn turn) {
    const uint32_t step = turn.round + (T::kChoresInProduct ? team.zero_after(inputs) : 0);
    for_each<T::kElements>([&](int e) {
      bits[e] = elements[turn.tile][e].load(team, step);
      team.prefetch(elements[turn.tile][e].cursor, turn.round + kPrefetchSteps);
    });
  };
  const auto decode = [&] { for_each<T::kElements>([&](int e) { inputs[e] = Element::decode(team, bits[e]); }); };

  team.begin();
  for_each<T::kTiles>([&](int tile) {
    for_each<T::kElements>([&](int e) {
      elements[tile][e].begin(team, tile, e);
      product.put({tile, 0}, e, elements[tile][e].outgoing());
    });
    product.publish({tile, 0}, team.steps > 0);
  });
  load({0, 0});
  product.prefetch({0, 0});

  for (uint32_t step = 0; step < team.steps; ++step) {
#pragma unroll
    for (int tile = 0; tile < T::kTiles; ++tile) {
      const Turn turn{tile, step}, next = T::after(turn);
      product.multiply(
          turn,
          [&] {
            if (T::kChoresInProduct) decode(), load(next);
            if (kLateStores) store(T::before(turn));
          },
          [&] {
            if (T::kTiles > 1) product.prefetch(next);
          });
      __syncthreads();

      if (T::kRowBlocks > 1 || team.warp_has_rows()) {
        if (!T::kChoresInProduct) decode();
        float sums[T::kElements][Cell::kGates];
        for_each<T::kElements>([&](int e) { product.total(turn, e, sums[e]); });
        for_each<T::kElements>([&](int e) { saved[e] = elements[tile][e].advance(team, step, inputs[e], sums[e]); });
        for_each<T::kElements>([&](int e) { product.put({tile, step + 1}, e, elements[tile][e].outgoing()); });
      }
      product.publish({tile, step + 1}, step + 1 < team.steps);
      if (T::kRowBlocks > 1 || team.warp_has_rows()) {
        if (!T::kChoresInProduct) load(next);
        if (!kLateStores) store(turn);
      }
      if (T::kTiles == 1) product.prefetch(next);
    }
  }
  if (kLateStores) store(T::before({0, team.steps}));

  const T afresh(call, shared);
  for_each_element<T>([&](int tile, int e) { elements[tile][e].finish(afresh, tile, e); });
  product.close();
}

}  // namespace jaxrnn::gpu
