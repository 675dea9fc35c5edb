// One hidden unit of one batch row, as the portable kernels step it: all of a step but its
// exchanges. The caller gives it only positions within the row's length.
#pragma once

#include "gpu/portable/math.cuh"

namespace jaxrnn::gpu::portable {

// A segment's reduction i of `count` numbers, always in the same order.
template <class Acc>
__device__ __forceinline__ Acc reduced(const Segment& segment, int i, const Acc* terms, int count) {
  const Acc none = neutral<Acc>(segment, i);
  Acc parts[4] = {none, none, none, none};
#pragma unroll 2
  for (int first = 0; first < count; first += 4) {
    for (int k = 0; k < 4; ++k)
      parts[k] = combined(segment, i, parts[k], first + k < count ? terms[first + k] : none);
  }
  return combined(segment, i, combined(segment, i, parts[0], parts[1]),
                  combined(segment, i, parts[2], parts[3]));
}

template <class Cell, class Real, class Math = ExactMath>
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
      : p_(p), a_(a), row_(p, a, group, row), state_row_(group * p.batch + row), unit_(unit) {
    for (int k = 0; k < kVectors; ++k) vectors_[k] = at<Acc>(a.vectors, group * kVectors + k);
  }

  __device__ __forceinline__ void start() {
#pragma unroll
    for (int s = 0; s < kStates; ++s)
      states_[s] = a_.initial[s] ? at<Acc>(a_.initial[s], state_row_) : 0;
  }

  // The final states and the totals, where a unit may also wait between steps.
  __device__ __forceinline__ void save() const {
    if (a_.unfinished && row_.length == 0) return;  // the kernel before has finished this row
#pragma unroll
    for (int s = 0; s < kStates; ++s) at<Acc>(a_.final[s], state_row_) = states_[s];
    for (int k = 0; k < kTotals; ++k) at<Acc>(a_.totals, state_row_ * kTotals + k) = totals_[k];
  }
  __device__ __forceinline__ void restore() {
#pragma unroll
    for (int s = 0; s < kStates; ++s) states_[s] = at<Acc>(a_.final[s], state_row_);
    for (int k = 0; k < kTotals; ++k) totals_[k] = at<Acc>(a_.totals, state_row_ * kTotals + k);
  }

  // Loads the inputs at a position. Where the loop forms x·W and kHasFormed is set, `formed` holds
  // this row's x·W, so that it is read and not computed.
  template <bool kHasFormed = false>
  __device__ __forceinline__ Fetched fetch_at(int64_t position, const Acc* formed = nullptr) const {
    Fetched in{};
    Cell::for_inputs([&](auto port) {
      using Port = decltype(port);
      using N = Number<Port>;
      const void* array = a_.inputs[Port::array];
      constexpr bool kFormed = chosen::kFormsGates && Port::array == 0;
      if constexpr (kFormed && kHasFormed) {
        for (int k = 0; k < kGates; ++k) in.wide[Port::first + k] = at<Acc>(formed, k);
      } else if constexpr (kFormed) {
        form_gates(position, in.wide + Port::first);
      }
      for (int k = 0; k < (kFormed ? 0 : Port::slots); ++k) {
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
    Cell::template prepare<Math>(inputs, vectors_, prepared.values);
    return prepared;
  }

  // Forward: what the phase's product multiplies, once it is rounded to Real.
  template <int kPhase>
  __device__ __forceinline__ Acc operand() const {
    const bool wanted = !Cell::product(kPhase).depth || unit_ < Cell::product(kPhase).depth;
    return !wanted ? 0 : kPhase ? work.passed[0] : states_[0];
  }

  // Backward: what the phase gives to one gate.
  template <int kPhase>
  __device__ __forceinline__ Acc gradient(int gate) const {
    constexpr ProductShape kShape = product_in<Cell>(kPhase);
    return kShape.has(gate) && (!kShape.width || unit_ < kShape.width) ? work.product[gate] : 0;
  }

  // Runs one segment, and with the last, ends the step.
  template <int kSegment>
  __device__ __forceinline__ void advance_at(int64_t position, const Prepared& prepared) {
    compute<kSegment>(prepared);
    if constexpr (kSegment + 1 == Cell::sizes().segments()) store(position, work);
  }

  // `advance_at` in two parts, so that a loop can send the new state before it stores the outputs.
  template <int kSegment>
  __device__ __forceinline__ void compute(const Prepared& prepared) {
    Cell::template step<kSegment, Math>(prepared.values, vectors_, states_, work);
    if constexpr (kSegment + 1 == Cell::sizes().segments()) {
      for (int k = 0; k < kTotals; ++k) totals_[k] += work.totals[k];
    }
  }
  __device__ __forceinline__ void store_at(int64_t position) const { store(position, work); }

  // Backward: adds what came back through the first product.
  __device__ __forceinline__ void receive(Acc sum) { states_[0] += sum; }

  // A kernel that hands rows over has done this already.
  __device__ __forceinline__ void zero_padding() const {
#pragma unroll 1
    for (int64_t step = row_.length; !a_.unfinished && step < p_.steps; ++step)
      store(row_.position(step), {});
  }

  __device__ __forceinline__ const Row& row() const { return row_; }

  Work<Cell> work = {};

 private:
  // This unit's x·W, as the backup of a kernel that forms it itself. Input 0 is then x.
  __device__ __forceinline__ void form_gates(int64_t position, Acc* gates) const {
    const int64_t group = state_row_ / p_.batch, directions = p_.directions;
    const Real* x = static_cast<const Real*>(a_.inputs[0]) + position / directions * p_.features;
#pragma unroll 4
    for (int64_t i = 0; i < p_.features; ++i) {
      const int64_t line = (group / directions * p_.features + i) * directions + group % directions;
      for (int k = 0; k < kGates; ++k)
        gates[k] += to_float(x[i]) * to_float(at<Real>(a_.input_weights, line * kGates + k));
    }
  }

  // This unit's element of the H-wide `line` of an array.
  template <class N>
  __device__ __forceinline__ N& at(const void* array, int64_t line) const {
    return static_cast<N*>(const_cast<void*>(array))[line * p_.hidden + unit_];
  }

  __device__ __forceinline__ void store(int64_t position, const Work<Cell>& from) const {
    Cell::for_outputs([&](auto port) {
      using Port = decltype(port);
      using N = Number<Port>;
      void* array = a_.outputs[Port::array];
      for (int k = 0; k < Port::slots; ++k) {
        const N x = from_float<N>(from.stores[Port::first + k]);
        if (!Port::shared) at<N>(array, position * Port::slots + k) = x;
        if (Port::shared && unit_ == 0) static_cast<N*>(array)[position] = x;
      }
    });
  }

  const Problem& p_;
  const Arrays& a_;
  Row row_;
  int64_t state_row_, unit_;
  Acc vectors_[room_for(kVectors)], states_[kStates], totals_[room_for(kTotals)] = {};
};

}  // namespace jaxrnn::gpu::portable
