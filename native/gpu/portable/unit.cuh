// One hidden unit of one batch row, as the portable kernels step it: all of a step but the product.
// Steps outside the row's length are harmless: they read nothing, write nothing and keep the state.
#pragma once

#include "gpu/real_types.cuh"

namespace jaxrnn::gpu::portable {

// Good to a few units in the last place.
struct ExactMath {
  static __device__ __forceinline__ float tanh(float x) { return ::tanhf(x); }
  static __device__ __forceinline__ double tanh(double x) { return ::tanh(x); }
  // One Newton step removes the fast reciprocal's bias, which a forget gate would compound over
  // the steps. A true division would do too, but its branch keeps the gates from overlapping.
  static __device__ __forceinline__ float sigmoid(float x) {
    const float denominator = 1 + ::expf(x < -80 ? 80 : -x), guess = __fdividef(1, denominator);
    return ::fmaf(guess, ::fmaf(-denominator, guess, 1), guess);
  }
  static __device__ __forceinline__ double sigmoid(double x) { return 1 / (1 + ::exp(-x)); }
};

template <class Cell, class Real>
class Unit {
 public:
  using Acc = AccOf<Real>;

  __device__ __forceinline__ Unit(const Problem& p, const SharedArrays& a, int64_t group,
                                  int64_t row, int64_t unit)
      : p_(p), row_(p, a.lengths, group, row), state_row_(group * p.batch + row), unit_(unit) {
    for (int k = 0; k < Cell::kVectors; ++k) {
      vectors_[k] = read<Acc>(a.vectors, group * Cell::kVectors + k);
    }
  }

  // Either array may be null, for zeros.
  __device__ __forceinline__ void load_state(const void* h, const void* c) {
    state_ = {h ? read<Acc>(h, state_row_) : 0, Cell::kHasC && c ? read<Acc>(c, state_row_) : 0};
  }

  __device__ __forceinline__ void store_state(void* h, void* c) const {
    write<Acc>(h, state_row_, state_.h);
    if constexpr (Cell::kHasC) write<Acc>(c, state_row_, state_.c);
  }

 protected:
  __device__ __forceinline__ bool runs(int64_t step) const {
    return static_cast<uint64_t>(step) < static_cast<uint64_t>(row_.length);
  }

  // This unit's element of the H-wide `line` of an array.
  template <class T>
  __device__ __forceinline__ T read(const void* array, int64_t line) const {
    return static_cast<const T*>(array)[line * p_.hidden + unit_];
  }

  template <class T>
  __device__ __forceinline__ void write(void* array, int64_t line, Acc value) const {
    static_cast<T*>(array)[line * p_.hidden + unit_] = from_float<T>(value);
  }

  __device__ __forceinline__ void write_gates(void* array, int64_t position,
                                              const Acc* gates) const {
    for (int g = 0; g < Cell::kGates; ++g)
      write<Real>(array, position * Cell::kGates + g, gates[g]);
  }

  const Problem& p_;
  Row row_;
  int64_t state_row_, unit_;
  Acc vectors_[Cell::kVectors];
  State<Acc> state_;  // backward, its gradient
};

template <class Cell, class Real>
class ForwardUnit : public Unit<Cell, Real> {
  using Base = Unit<Cell, Real>;
  using Acc = AccOf<Real>;
  using Base::p_, Base::row_, Base::state_;
  static constexpr int kGates = Cell::kGates;

 public:
  // As they lie in memory, so that nothing waits for a fetch until its step comes.
  struct Inputs {
    Real gates[kGates];
    uint32_t reset;
  };

  __device__ __forceinline__ ForwardUnit(const Problem& p, const ForwardArrays& a, int64_t group,
                                         int64_t row, int64_t unit)
      : Base(p, a, group, row, unit), a_(a) {}

  __device__ __forceinline__ Inputs fetch(int64_t step) const {
    Inputs in{};
    if (!this->runs(step)) return in;
    const int64_t position = row_.position(step);
    for (int g = 0; g < kGates; ++g) {
      in.gates[g] = this->template read<Real>(a_.gates, position * kGates + g);
    }
    if (a_.resets) in.reset = a_.resets[position];
    return in;
  }

  // Applies the step's reset, and returns h as the product takes it.
  __device__ __forceinline__ Acc begin(const Inputs& in) {
    if (in.reset) state_ = {};
    return to_float(from_float<Real>(state_.h));
  }

  __device__ __forceinline__ void finish(int64_t step, const Inputs& in, const Acc* product) {
    if (!this->runs(step)) return;
    Acc gates[kGates];
    for (int g = 0; g < kGates; ++g) gates[g] = to_float(in.gates[g]);
    const auto saved = Cell::template forward<ExactMath>(gates, product, this->vectors_,
                                                         static_cast<Acc>(p_.clip), state_);
    store(step, state_.h, saved);
  }

  __device__ __forceinline__ void zero_padding() const {
#pragma unroll 1
    for (int64_t step = row_.length; step < p_.steps; ++step) store(step, 0, {});
  }

 private:
  __device__ __forceinline__ void store(int64_t step, Acc y,
                                        const Saved<Acc, kGates>& saved) const {
    const int64_t position = row_.position(step);
    this->template write<Real>(a_.y, position, y);
    if (!a_.saved) return;
    this->write_gates(a_.saved, position, saved.gates);
    if constexpr (Cell::kHasExtra) this->template write<Acc>(a_.extra, position, saved.extra);
    this->template write<Real>(a_.h_seen, position, saved.h);
  }

  const ForwardArrays& a_;
};

template <class Cell, class Real>
class BackwardUnit : public Unit<Cell, Real> {
  using Base = Unit<Cell, Real>;
  using Acc = AccOf<Real>;
  using Base::p_, Base::row_, Base::state_;
  static constexpr int kGates = Cell::kGates;

 public:
  struct Inputs {
    Real gates[kGates], h, dy;
    Acc extra;
    uint32_t reset;
  };

  // The part of a step that does not depend on the incoming gradient.
  struct Prepared {
    typename Cell::template Slopes<Acc> slopes;
    Acc dy;
    bool reset;
  };

  __device__ __forceinline__ BackwardUnit(const Problem& p, const BackwardArrays& a, int64_t group,
                                          int64_t row, int64_t unit)
      : Base(p, a, group, row, unit), a_(a) {}

  __device__ __forceinline__ Inputs fetch(int64_t step) const {
    Inputs in{};
    if (!this->runs(step)) return in;
    const int64_t position = row_.position(step);
    for (int g = 0; g < kGates; ++g) {
      in.gates[g] = this->template read<Real>(a_.saved, position * kGates + g);
    }
    if constexpr (Cell::kHasExtra) in.extra = this->template read<Acc>(a_.extra, position);
    if constexpr (Cell::kNeedsH) in.h = this->template read<Real>(a_.h_seen, position);
    if (a_.dy) in.dy = this->template read<Real>(a_.dy, position);
    if (a_.resets) in.reset = a_.resets[position];
    return in;
  }

  __device__ __forceinline__ Prepared prepare(const Inputs& in) const {
    Saved<Acc, kGates> saved{{}, in.extra, to_float(in.h)};
    for (int g = 0; g < kGates; ++g) saved.gates[g] = to_float(in.gates[g]);
    return {Cell::template slopes<ExactMath>(saved, this->vectors_, static_cast<Acc>(p_.clip)),
            to_float(in.dy), in.reset != 0};
  }

  // Writes the gradient of h·R to `operand`, one gate every `stride`, as the product takes it.
  __device__ __forceinline__ void begin(int64_t step, const Prepared& prepared, Acc* operand,
                                        int64_t stride) {
    if (!this->runs(step)) return;
    state_.h += prepared.dy;
    const auto gradient = Cell::backward(prepared.slopes, this->vectors_, state_, d_vectors_);
    for (int g = 0; g < kGates; ++g) operand[g * stride] = gradient.product[g];
    store(step, gradient);
  }

  // Adds the gradient that came back through R. None passes a reset.
  __device__ __forceinline__ void finish(int64_t step, bool reset, Acc product) {
    if (!this->runs(step)) return;
    state_.h += product;
    if (reset) state_ = {};
  }

  __device__ __forceinline__ void load_sums() {
    for (int k = 0; k < Cell::kVectors; ++k) {
      d_vectors_[k] = this->template read<Acc>(a_.d_vectors, this->state_row_ * Cell::kVectors + k);
    }
  }

  __device__ __forceinline__ void store_sums() const {
    for (int k = 0; k < Cell::kVectors; ++k) {
      this->template write<Acc>(a_.d_vectors, this->state_row_ * Cell::kVectors + k, d_vectors_[k]);
    }
  }

  __device__ __forceinline__ void zero_padding() const {
#pragma unroll 1
    for (int64_t step = row_.length; step < p_.steps; ++step) store(step, {});
  }

 private:
  __device__ __forceinline__ void store(int64_t step, const Gradient<Acc, kGates>& gradient) const {
    const int64_t position = row_.position(step);
    this->write_gates(a_.d_gates, position, gradient.gates);
    if constexpr (Cell::kSplitGradient) this->write_gates(a_.d_product, position, gradient.product);
  }

  const BackwardArrays& a_;
  Acc d_vectors_[Cell::kVectors] = {};
};

}  // namespace jaxrnn::gpu::portable
