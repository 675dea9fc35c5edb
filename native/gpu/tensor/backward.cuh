// The backward loop. Each step, a block adds up the partial sums of dh for its own units, applies
// the cell's derivative, multiplies the gate gradients into partial sums for every unit, and sends
// each to its owner. Owners add in a fixed order, so there are no atomics and the bits repeat.
#pragma once

#include "gpu/tensor/backward_product.cuh"

namespace jaxrnn::gpu {

// One unit of one row: its gradients, and its traffic with global memory.
template <class T, class Cell, class Real>
struct BackwardElement {
  static constexpr int kGates = Cell::kGates;
  using Gradients = Gradient<float, kGates>;

  struct Bits {
    uint32_t gates[kGates], extra, h, dy, reset;
  };

  // All of a step that does not depend on the incoming gradient.
  struct Prepared {
    typename Cell::template Slopes<float> slopes;
    float dy;
    uint32_t keep;  // zero after a reset, else all ones
  };

  Cursor cursor;
  State<float> d_state;
  float d_vectors[Cell::kVectors];
  uint32_t linked;  // all ones if the step just undone read the h before it, else zero

  JAXRNN_DEVICE void begin(const T& team, int tile, int element) {
    *this = {team.cursor(tile, element), team.load_state(team.call.arrays.dh, team.call.arrays.dc, tile, element)};
#pragma unroll 1
    for (int ahead = 1; ahead <= kPrefetchSteps; ++ahead) team.prefetch(cursor, team.steps - ahead);
  }

  JAXRNN_DEVICE Bits load(const T& team, uint32_t step) const {
    const BackwardArrays& a = team.call.arrays;
    const uint32_t position = team.position(cursor, step);
    const bool runs = cursor.runs(step);
    Bits bits{};
    team.load_gates_if(runs, bits.gates, a.saved, position);
    if (Cell::kHasExtra) bits.extra = load_bits_if<float>(runs, team.in_acc(a.extra, position));
    if (Cell::kNeedsH) bits.h = load_bits_if<Real>(runs, team.in_real(a.h_seen, position));
    bits.dy = load_bits_if<Real>(runs && a.dy, team.in_real(a.dy, position));
    bits.reset = team.load_reset_if(runs, position);
    return bits;
  }

  static JAXRNN_DEVICE Prepared prepare(const T& team, const Bits& in) {
    Saved<float, kGates> saved{{}, from_bits<float>(in.extra), from_bits<Real>(in.h)};
    for_each<kGates>([&](int k) { saved.gates[k] = from_bits<Real>(in.gates[k]); });
    return {Cell::template slopes<Activations<Real>>(saved, team.vectors, team.clip), team.decode(in.dy),
            in.reset ? 0 : ~0u};
  }

  JAXRNN_DEVICE void receive(float through_product) { d_state.h += masked(through_product, linked); }

  // A row that does not run yields garbage. That stays in its own column of the product, which
  // `linked` then drops.
  JAXRNN_DEVICE Gradients undo(const T& team, uint32_t step, const Prepared& prepared) {
    State<float> d{d_state.h + prepared.dy, d_state.c};
    float added[Cell::kVectors];
    for_each<Cell::kVectors>([&](int k) { added[k] = d_vectors[k]; });
    const Gradients gradients = Cell::backward(prepared.slopes, team.vectors, d, added);
    if (cursor.runs(step)) {
      d_state = {masked(d.h, prepared.keep), masked(d.c, prepared.keep)};
      linked = prepared.keep;
      for_each<Cell::kVectors>([&](int k) { d_vectors[k] = added[k]; });
    }
    return gradients;
  }

  JAXRNN_DEVICE void store(const T& team, uint32_t step, const Gradients& gradients) const {
    store_if(cursor.runs(step), team, team.position(cursor, step), gradients);
  }

  static JAXRNN_DEVICE void store_if(bool wanted, const T& team, uint32_t position, const Gradients& gradients) {
    team.store_gates_if(wanted, team.call.arrays.d_gates, position, gradients.gates);
    if (Cell::kSplitGradient) team.store_gates_if(wanted, team.call.arrays.d_product, position, gradients.product);
  }

  JAXRNN_DEVICE void finish(const T& team, int tile, int element) const {
    if (!team.owns(tile, element)) return;
    const BackwardArrays& a = team.call.arrays;
    team.store_state(a.dh0, a.dc0, tile, element, d_state);
    float* out = static_cast<float*>(a.d_vectors) + team.state_row(tile, element) * Cell::kVectors * team.hidden;
    for_each<Cell::kVectors>([&](int k) { out[k * team.hidden + team.unit] = d_vectors[k]; });
    team.for_padding(tile, element, [&](uint32_t position) { store_if(true, team, position, {}); });
  }
};

template <class Cell, class Real, int kShape>
JAXRNN_DEVICE void run_loop(const Launch<BackwardArrays>& call, uint32_t shared) {
  using T = Team<Cell, Real, kShape, BackwardArrays>;
  using Element = BackwardElement<T, Cell, Real>;
  constexpr bool kPooled = T::layout().squad > 1;
  T team(call, shared);
  const BackwardProduct<T, OperandOf<Real>> product(team);
  const GateGradients<T, OperandOf<Real>> operand(team);
  Element elements[T::kTiles][T::kElements];
  typename Element::Bits bits[T::kElements];
  typename Element::Prepared prepared[T::kElements] = {};
  typename Element::Gradients gradients[T::kElements] = {};

  const auto step_of = [&](Turn turn) { return team.steps - 1 - turn.round; };
  const auto store = [&](Turn turn) {
    for_each<T::kElements>([&](int e) { elements[turn.tile][e].store(team, step_of(turn), gradients[e]); });
  };
  const auto load = [&](Turn turn) {
    const uint32_t step = step_of(turn) + team.zero_after(prepared);
    for_each<T::kElements>([&](int e) {
      bits[e] = elements[turn.tile][e].load(team, step);
      team.prefetch(elements[turn.tile][e].cursor, step_of(turn) - kPrefetchSteps);
    });
  };
  const auto chores_before = [&](Turn turn) {
    store(T::before(turn));
    for_each<T::kElements>([&](int e) { prepared[e] = Element::prepare(team, bits[e]); });
    load(T::after(turn));
  };
  // Takes the partial sums of the round before. In round 0 no element is linked yet.
  const auto receive = [&](Turn turn, auto meanwhile) {
    const Turn sent{turn.tile, turn.round - 1};
    if (turn.round > 0) product.wait(sent);
    for_each<T::kElements>([&](int e) {
      elements[turn.tile][e].receive(product.total(sent, e, turn.round > 0, meanwhile));
    });
  };

  team.begin();
  for_each_element<T>([&](int tile, int e) { elements[tile][e].begin(team, tile, e); });
  load({0, 0});
  if (T::kChoresInProduct) chores_before({0, 0});

  for (uint32_t round = 0; round < team.steps; ++round) {
#pragma unroll
    for (int tile = 0; tile < T::kTiles; ++tile) {
      const Turn turn{tile, round};
      if (team.warp_has_rows()) {
        if (!T::kChoresInProduct && T::kTiles == 1) chores_before(turn);
        receive(turn, [&] {
          if (T::kTiles > 1) chores_before(turn);
        });
        for_each<T::kElements>([&](int e) { gradients[e] = elements[tile][e].undo(team, step_of(turn), prepared[e]); });
        for_each<T::kElements>([&](int e) { operand.put(turn, e, gradients[e].product); });
      }
      if constexpr (!kPooled) {
        __syncthreads();
        product.multiply(operand, turn, [&] { chores_before(T::after(turn)); });
        product.flush();
      }
    }
    if constexpr (kPooled) {
      if (team.warp_has_rows()) operand.pool(round);
      __syncthreads();
#pragma unroll 1
      for (int tile = 0; tile < T::kTiles; ++tile) product.multiply(operand, {tile, round}, [] {});
    }
  }

  if (!T::kChoresInProduct) store(T::before({0, team.steps}));
  if (team.warp_has_rows()) for_each<T::kTiles>([&](int tile) { receive({tile, team.steps}, [] {}); });
  const T afresh(call, shared);
  for_each_element<T>([&](int tile, int e) { elements[tile][e].finish(afresh, tile, e); });
  product.close();
}

}  // namespace jaxrnn::gpu
