// c' = f·c + i·g and h' = o·tanh(c'). With peepholes, i and f see c, c' is clipped, and o sees c'.
#pragma once

#include "cells/cell.h"

namespace jaxrnn {

template <bool kPeephole>
struct BasicLstm {
  static constexpr const char* kName = kPeephole ? "peephole_lstm" : "lstm";
  static constexpr int kGates = 4, kVectors = kPeephole ? 7 : 4;
  static constexpr bool kHasC = true, kHasExtra = true, kNeedsH = false, kSplitGradient = false;
  static constexpr Range kRange = Range::kUnit;
  enum { kI, kF, kG, kO, kPeepI, kPeepF, kPeepO };

  template <class V>
  struct Step {
    V i, f, g, o, unclipped, c, tanh_c;
  };

  template <class V>
  struct Slopes {
    V gate[kGates];  // of c' for i, f and g; of h' for o
    V h_to_c, f, inside_clip, old_c, new_c;
  };

  template <class M, class V>
  static JAXRNN_INLINE Step<V> evaluate(const Saved<V, kGates>& saved, const V* vectors, V clip) {
    V a[kGates];
    for (int k = 0; k < kGates; ++k) a[k] = saved.gates[k] + vectors[k];
    if constexpr (kPeephole) {
      a[kI] += vectors[kPeepI] * saved.extra;
      a[kF] += vectors[kPeepF] * saved.extra;
    }
    Step<V> s;
    s.i = M::sigmoid(a[kI]);
    s.f = M::sigmoid(a[kF]);
    s.g = M::tanh(a[kG]);
    s.c = s.unclipped = s.f * saved.extra + s.i * s.g;
    if constexpr (kPeephole) {
      s.c = s.c > clip ? clip : s.c < -clip ? -clip : s.c;  // unlike min and max, this keeps NaN
      a[kO] += vectors[kPeepO] * s.c;
    }
    s.o = M::sigmoid(a[kO]);
    s.tanh_c = M::tanh(s.c);
    return s;
  }

  template <class M, class V>
  static JAXRNN_INLINE Saved<V, kGates> forward(const V* gates, const V* product, const V* vectors,
                                                V clip, State<V>& state) {
    Saved<V, kGates> saved{{}, state.c, state.h};
    for (int k = 0; k < kGates; ++k) saved.gates[k] = gates[k] + product[k];
    const Step<V> s = evaluate<M>(saved, vectors, clip);
    state = {s.o * s.tanh_c, s.c};
    return saved;
  }

  template <class M, class V>
  static JAXRNN_INLINE Slopes<V> slopes(const Saved<V, kGates>& saved, const V* vectors, V clip) {
    const Step<V> s = evaluate<M>(saved, vectors, clip);
    // c has no bound, and where it is large 1 - tanh²(c) cancels to noise. This form does not.
    const V tail = M::sigmoid(s.c < 0 ? 2 * s.c : -2 * s.c);
    return {{s.g * s.i * (1 - s.i), saved.extra * s.f * (1 - s.f), s.i * (1 - s.g * s.g),
             s.tanh_c * s.o * (1 - s.o)},
            s.o * 4 * tail * (1 - tail),
            s.f,
            s.c == s.unclipped ? V{} + 1 : V{},
            saved.extra,
            s.c};
  }

  template <class V>
  static JAXRNN_INLINE Gradient<V, kGates> backward(const Slopes<V>& s, const V* vectors,
                                                    State<V>& d, V* d_vectors) {
    Gradient<V, kGates> out;
    out.gates[kO] = d.h * s.gate[kO];
    V dc = d.c + d.h * s.h_to_c;
    if constexpr (kPeephole) dc = (dc + out.gates[kO] * vectors[kPeepO]) * s.inside_clip;
    for (int k = kI; k <= kG; ++k) out.gates[k] = dc * s.gate[k];
    for (int k = 0; k < kGates; ++k) d_vectors[k] += out.product[k] = out.gates[k];
    d = {V{}, dc * s.f};
    if constexpr (kPeephole) {
      d.c += out.gates[kI] * vectors[kPeepI] + out.gates[kF] * vectors[kPeepF];
      d_vectors[kPeepI] += out.gates[kI] * s.old_c;
      d_vectors[kPeepF] += out.gates[kF] * s.old_c;
      d_vectors[kPeepO] += out.gates[kO] * s.new_c;
    }
    return out;
  }
};

using Lstm = BasicLstm<false>;
using PeepholeLstm = BasicLstm<true>;

}  // namespace jaxrnn
