// One hidden unit of one batch row, as the portable kernels step it: all of a step but the product.
// Steps outside the row's length are harmless: they read nothing, write nothing and keep the state.
#pragma once

#include "gpu/cell.cuh"

namespace jaxrnn::gpu::portable {

// Good to a few units in the last place.
struct ExactMath : CommonMath {
  static __device__ __forceinline__ float tanh(float x) { return ::tanhf(x); }
  static __device__ __forceinline__ double tanh(double x) { return ::tanh(x); }
  static __device__ __forceinline__ float exp(float x) { return ::expf(x); }
  static __device__ __forceinline__ double exp(double x) { return ::exp(x); }
  static __device__ __forceinline__ float sqrt(float x) { return ::sqrtf(x); }
  static __device__ __forceinline__ double sqrt(double x) { return ::sqrt(x); }
  template <class V>
  static __device__ __forceinline__ V divide(V a, V b) {
    return a / b;
  }

  // A sigmoid and its complement share one exponential.
  template <class V>
  static __device__ __forceinline__ V sigmoid(V x) {
    const V e = exp(-abs(x));
    return (x < 0 ? e : 1) * reciprocal(1 + e);
  }
  template <class V>
  static __device__ __forceinline__ V complement(V x) {
    const V e = exp(-abs(x));
    return (x > 0 ? e : 1) * reciprocal(1 + e);
  }
  template <class V>
  static __device__ __forceinline__ V tanh_slope(V x) {
    return 4 * sigmoid(x + x) * complement(x + x);
  }

 private:
  // One Newton step removes the fast reciprocal's bias, which a forget gate would compound over
  // the steps. A true division would do too, but its branch keeps the gates from overlapping.
  static __device__ __forceinline__ float reciprocal(float x) {
    const float guess = __fdividef(1, x);
    return ::fmaf(guess, ::fmaf(-x, guess, 1), guess);
  }
  static __device__ __forceinline__ double reciprocal(double x) { return 1 / x; }
};

template <class Cell, class Real>
class Unit {
  using Acc = AccOf<Real>;
  static constexpr int kStates = Cell::sizes().states, kVectors = Cell::sizes().vectors,
                       kTotals = Cell::sizes().totals;

  template <class Port>
  using Number = typename Port::template Number<Real>;

 public:
  static constexpr int kGates = Cell::sizes().gates;

  // As they lie in memory, so that nothing waits for a fetch until its step comes.
  struct Fetched {
    Acc wide[Cell::kSlots];
    uint32_t narrow[Cell::kSlots];  // each slot is in one of the two
  };
  struct Prepared {
    Acc values[Cell::kPrepared];
  };

  __device__ __forceinline__ Unit(const Problem& p, const Arrays& a, int64_t group, int64_t row,
                                  int64_t unit)
      : p_(p),
        a_(a),
        row_(p, a.lengths, group, row),
        state_row_(group * p.batch + row),
        unit_(unit) {
    for (int k = 0; k < kVectors; ++k) vectors_[k] = at<Acc>(a.vectors, group * kVectors + k);
  }

  __device__ __forceinline__ void start() {
#pragma unroll
    for (int s = 0; s < kStates; ++s)
      states_[s] = a_.initial[s] ? at<Acc>(a_.initial[s], state_row_) : 0;
  }

  // The final states and the totals, where a unit may also wait between steps.
  __device__ __forceinline__ void save() const {
#pragma unroll
    for (int s = 0; s < kStates; ++s) at<Acc>(a_.final[s], state_row_) = states_[s];
    for (int k = 0; k < kTotals; ++k) at<Acc>(a_.totals, state_row_ * kTotals + k) = totals_[k];
  }
  __device__ __forceinline__ void restore() {
#pragma unroll
    for (int s = 0; s < kStates; ++s) states_[s] = at<Acc>(a_.final[s], state_row_);
    for (int k = 0; k < kTotals; ++k) totals_[k] = at<Acc>(a_.totals, state_row_ * kTotals + k);
  }

  __device__ __forceinline__ Fetched fetch(int64_t step) const {
    Fetched in{};
    if (!runs(step)) return in;
    const int64_t position = row_.position(step);
    Cell::for_inputs([&](auto port) {
      using Port = decltype(port);
      using N = Number<Port>;
      const void* array = a_.inputs[Port::array];
      for (int k = 0; k < Port::slots; ++k) {
        const N x = Port::shared ? static_cast<const N*>(array)[position]
                                 : at<N>(array, position * Port::slots + k);
        if constexpr (sizeof(N) == 1) {
          in.narrow[Port::first + k] = x;
        } else if constexpr (sizeof(N) == 2) {
          in.narrow[Port::first + k] = x.bits;
        } else {
          in.wide[Port::first + k] = x;
        }
      }
    });
    return in;
  }

  __device__ __forceinline__ Prepared prepare(const Fetched& in) const {
    Acc inputs[Cell::kSlots];
    Cell::for_inputs([&](auto port) {
      using Port = decltype(port);
      using N = Number<Port>;
      for (int slot = Port::first; slot < Port::first + Port::slots; ++slot) {
        if constexpr (sizeof(N) == 2) {
          inputs[slot] = to_float(N{static_cast<uint16_t>(in.narrow[slot])});
        } else {
          inputs[slot] = sizeof(N) == 1 ? Acc(in.narrow[slot] != 0) : in.wide[slot];
        }
      }
    });
    Prepared prepared;
    Cell::template prepare<ExactMath>(inputs, vectors_, prepared.values);
    return prepared;
  }

  // Forward: state 0 as the product takes it.
  __device__ __forceinline__ Acc operand() const { return to_float(from_float<Real>(states_[0])); }

  // Reads `product` in the forward pass, and writes its gradient there in the backward pass.
  __device__ __forceinline__ void advance(int64_t step, const Prepared& prepared,
                                          Acc (&product)[kGates]) {
    if (!runs(step)) return;
    Acc stores[Cell::kStores], added[room_for(kTotals)];
    Cell::template step<ExactMath>(prepared.values, vectors_, product, states_, stores, added);
    for (int k = 0; k < kTotals; ++k) totals_[k] += added[k];
    store(step, stores);
  }

  // Backward: the same, with the gradient going to `operand`, one gate every `stride`.
  __device__ __forceinline__ void undo(int64_t step, const Prepared& prepared, Acc* operand,
                                       int64_t stride) {
    Acc gradient[kGates] = {};
    advance(step, prepared, gradient);
    for (int g = 0; g < kGates; ++g) operand[g * stride] = gradient[g];
  }

  // Backward: adds what came back through R.
  __device__ __forceinline__ void receive(int64_t step, Acc sum) {
    if (runs(step)) states_[0] += sum;
  }

  __device__ __forceinline__ void zero_padding() const {
#pragma unroll 1
    for (int64_t step = row_.length; step < p_.steps; ++step) store(step, {});
  }

 private:
  __device__ __forceinline__ bool runs(int64_t step) const {
    return static_cast<uint64_t>(step) < static_cast<uint64_t>(row_.length);
  }

  // This unit's element of the H-wide `line` of an array.
  template <class N>
  __device__ __forceinline__ N& at(const void* array, int64_t line) const {
    return static_cast<N*>(const_cast<void*>(array))[line * p_.hidden + unit_];
  }

  __device__ __forceinline__ void store(int64_t step, const Acc (&stores)[Cell::kStores]) const {
    const int64_t position = row_.position(step);
    Cell::for_outputs([&](auto port) {
      using Port = decltype(port);
      using N = Number<Port>;
      for (int k = 0; k < Port::slots; ++k)
        at<N>(a_.outputs[Port::array], position * Port::slots + k) =
            from_float<N>(stores[Port::first + k]);
    });
  }

  const Problem& p_;
  const Arrays& a_;
  Row row_;
  int64_t state_row_, unit_;
  Acc vectors_[room_for(kVectors)], states_[kStates], totals_[room_for(kTotals)] = {};
};

}  // namespace jaxrnn::gpu::portable
