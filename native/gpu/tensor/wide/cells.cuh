// The wide kernel's cells, in either pass: a thread's units of its two rows.
//
// A row that does not run yields garbage, which stays in its own row of the product and is dropped.
#pragma once

#include "gpu/tensor/wide/input_product.cuh"
#include "gpu/tensor/wide/product.cuh"

namespace jaxrnn::gpu {

template <class T>
class WideCells {
  using Cell = typename T::Cell;
  using Math = MathOf<T>;
  using Given = typename WideProduct<T>::Given;
  using Taken = typename WideProduct<T>::Taken;
  static constexpr int kWidth = T::kWidth, kStates = Cell::sizes().states;
  static constexpr int kVectors = Cell::sizes().vectors, kTotals = Cell::sizes().totals;
  static constexpr int kUnits = T::layout().units, kVectorsAt = T::layout().vectors_at();

 public:
  // A barrier must follow.
  JAXRNN_DEVICE explicit WideCells(const T& block) : block_(block), input_product_(block) {
    const auto* vectors = static_cast<const float*>(arrays().vectors);
    if (block.thread < T::hidden) {
      for_each<kVectors>([&](int k) {
        const float value =
            vectors[(int64_t{block.group} * kVectors + k) * T::hidden + block.thread];
        store_shared(vector_at(k, block.thread), __float_as_uint(value));
      });
    }
    for_own([&](int half, int i) {
      for_each<kStates>([&](int s) {
        if (arrays().initial[s]) states_[half][i][s] = *unit_in(arrays().initial[s], half, i);
      });
    });
  }

  // What the first product takes. Backward, its result is dropped.
  JAXRNN_DEVICE void begin(Given& given) const {
    if constexpr (!T::kBackward) for_each<2>([&](int half) { give_state(half, given); });
  }

  JAXRNN_DEVICE void run(uint32_t round, const Taken& taken, Given& given) {
    if constexpr (T::kBackward) receive(round, taken);
    typename InputProduct<T>::Gates gates;
    if constexpr (T::kFeatures > 0) input_product_.multiply(round, gates);
    float vectors[kWidth][room_for(kVectors)];
    for_each<kVectors>([&](int k) {
      const Packet four = load_shared<Packet>(vector_at(k, block_.unit));
      for_each<kWidth>([&](int i) { vectors[i][k] = __uint_as_float(word_of(four, i)); });
    });
    for_each<2>([&](int half) {
      const bool runs = block_.runs(half, round);
      float inputs[kWidth][Cell::kSlots];
      Work<Cell> works[kWidth] = {};
      read_inputs(block_, round, block_.own_row(half), inputs);
      for_each<kWidth>([&](int i) {
        float prepared[Cell::kPrepared], next[kStates], (&states)[kStates] = states_[half][i];
        if constexpr (T::kFeatures > 0)
          for_each<T::kGates>([&](int k) { inputs[i][k] = gates[half][i][k]; });
        if constexpr (!T::kBackward)
          for_each<T::kGates>([&](int k) { works[i].product[k] = taken[half][i][k]; });
        for_each<kStates>([&](int s) { next[s] = states[s]; });
        Cell::template prepare<Math>(inputs[i], vectors[i], prepared);
        Cell::template step<0, Math>(prepared, vectors[i], next, works[i]);
        for_each<kStates>([&](int s) { states[s] = runs ? next[s] : states[s]; });
        for_each<kTotals>([&](int k) {
          if (runs) totals_[half][i][k] += works[i].totals[k];
        });
        if constexpr (T::kBackward) {
          const bool wanted = within(i, Cell::product(0).units(T::hidden));
          for_each<T::kGates>([&](int k) { given[half][i][k] = wanted ? works[i].product[k] : 0; });
        }
      });
      if constexpr (!T::kBackward) give_state(half, given);
      write_outputs(block_, round, block_.own_row(half), works);
    });
  }

  // Backward: takes what came through the product from the round before.
  JAXRNN_DEVICE void receive(uint32_t round, const Taken& taken) {
    for_each<2 * kWidth>([&](int n) {
      const int half = n / kWidth, i = n % kWidth;
      if (block_.runs(half, round - 1)) states_[half][i][0] += taken[half][i][0];
    });
  }

  JAXRNN_DEVICE void finish() const {
    for_own([&](int half, int i) {
      if (block_.unit + i == 0) block_.row(block_.own_row(half)).hand_over(block_.lengths[half]);
      for_each<kStates>([&](int s) { *unit_in(arrays().final[s], half, i) = states_[half][i][s]; });
      for_each<kTotals>([&](int k) {
        unit_in(arrays().totals, half, i, kTotals)[k * T::hidden] = totals_[half][i][k];
      });
    });
  }

 private:
  JAXRNN_DEVICE const Arrays& arrays() const { return block_.call.arrays; }

  JAXRNN_DEVICE uint32_t vector_at(int k, int unit) const {
    return block_.shared + kVectorsAt + (k * kUnits + unit) * sizeof(float);
  }

  // Whether the thread's unit i is among the first `units`. What the others compute may be NaN.
  JAXRNN_DEVICE bool within(int i, int units) const {
    return units >= kUnits || block_.unit + (units % kWidth ? i : 0) < units;
  }

  JAXRNN_DEVICE void give_state(int half, Given& given) const {
    for_each<kWidth>([&](int i) {
      given[half][i][0] = within(i, Cell::product(0).rows(T::hidden)) ? states_[half][i][0] : 0;
    });
  }

  // Calls `visit(half, i)` for those of the thread's units that exist.
  template <class Visit>
  JAXRNN_DEVICE void for_own(Visit visit) const {
    for_each<2>([&](int half) {
      if (block_.row(block_.own_row(half)).exists && within(0, T::hidden))
        for_each<kWidth>([&](int i) { visit(half, i); });
    });
  }

  // One of them in a float array of shape [V, D, B, blocks, H].
  JAXRNN_DEVICE float* unit_in(const void* array, int half, int i, int blocks = 1) const {
    return block_.row(block_.own_row(half)).in(array, blocks) + block_.unit + i;
  }

  const T& block_;
  const InputProduct<T> input_product_;
  float states_[2][kWidth][kStates] = {};
  float totals_[2][kWidth][room_for(kTotals)] = {};
};

}  // namespace jaxrnn::gpu
