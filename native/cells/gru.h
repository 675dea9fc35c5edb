// n = tanh(x·W + b + r·(h·R + b')) and h' = (1 - z)·n + z·h.
#pragma once

#include "cells/cell.h"

namespace jaxrnn {

struct Gru {
  static constexpr const char* kName = "gru";
  static constexpr int kGates = 3, kVectors = 4;
  static constexpr bool kHasC = false, kHasExtra = true, kNeedsH = true, kSplitGradient = true;
  static constexpr Range kRange = Range::kShrinking;
  enum { kR, kZ, kN, kRecurrentBias };

  template <class V>
  struct Step {
    V r, z, n, recurrent;
  };

  template <class V>
  struct Slopes {
    V gate[kGates];  // of n's pre-activation for r; of h' for z and n
    V r, z;
  };

  template <class M, class V>
  static JAXRNN_INLINE Step<V> evaluate(const Saved<V, kGates>& saved, const V* vectors) {
    const V r = M::sigmoid(saved.gates[kR] + vectors[kR]);
    const V recurrent = saved.extra + vectors[kRecurrentBias];
    return {r, M::sigmoid(saved.gates[kZ] + vectors[kZ]),
            M::tanh(saved.gates[kN] + vectors[kN] + r * recurrent), recurrent};
  }

  template <class M, class V>
  static JAXRNN_INLINE Saved<V, kGates> forward(const V* gates, const V* product, const V* vectors,
                                                V /*clip*/, State<V>& state) {
    const Saved<V, kGates> saved{
        {gates[kR] + product[kR], gates[kZ] + product[kZ], gates[kN]}, product[kN], state.h};
    const Step<V> s = evaluate<M>(saved, vectors);
    state.h = (1 - s.z) * s.n + s.z * state.h;
    return saved;
  }

  template <class M, class V>
  static JAXRNN_INLINE Slopes<V> slopes(const Saved<V, kGates>& saved, const V* vectors,
                                        V /*clip*/) {
    const Step<V> s = evaluate<M>(saved, vectors);
    return {{s.recurrent * s.r * (1 - s.r), (saved.h - s.n) * s.z * (1 - s.z),
             (1 - s.z) * (1 - s.n * s.n)},
            s.r,
            s.z};
  }

  template <class V>
  static JAXRNN_INLINE Gradient<V, kGates> backward(const Slopes<V>& s, const V* /*vectors*/,
                                                    State<V>& d, V* d_vectors) {
    const V dn = d.h * s.gate[kN], dr = dn * s.gate[kR], dz = d.h * s.gate[kZ];
    const Gradient<V, kGates> out{{dr, dz, dn}, {dr, dz, dn * s.r}};
    for (int k = 0; k < kGates; ++k) d_vectors[k] += out.gates[k];
    d_vectors[kRecurrentBias] += out.product[kN];
    d.h *= s.z;
    return out;
  }
};

}  // namespace jaxrnn
