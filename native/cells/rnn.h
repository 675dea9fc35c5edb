// h' = activation(x·W + h·R + b).
#pragma once

#include "cells/cell.h"

namespace jaxrnn {

template <bool kRelu>
struct BasicRnn {
  static constexpr const char* kName = kRelu ? "rnn_relu" : "rnn_tanh";
  static constexpr int kGates = 1, kVectors = 1;
  static constexpr bool kHasC = false, kHasExtra = false, kNeedsH = false, kSplitGradient = false;
  static constexpr Range kRange = kRelu ? Range::kUnbounded : Range::kUnit;

  template <class V>
  struct Slopes {
    V gate;
  };

  template <class M, class V>
  static JAXRNN_INLINE V evaluate(const Saved<V, kGates>& saved, const V* vectors) {
    const V a = saved.gates[0] + vectors[0];
    if constexpr (kRelu) {
      return a < 0 ? V{} : a;  // unlike max, this keeps NaN
    } else {
      return M::tanh(a);
    }
  }

  template <class M, class V>
  static JAXRNN_INLINE Saved<V, kGates> forward(const V* gates, const V* product, const V* vectors,
                                                V /*clip*/, State<V>& state) {
    const Saved<V, kGates> saved{{gates[0] + product[0]}, V{}, state.h};
    state.h = evaluate<M>(saved, vectors);
    return saved;
  }

  template <class M, class V>
  static JAXRNN_INLINE Slopes<V> slopes(const Saved<V, kGates>& saved, const V* vectors,
                                        V /*clip*/) {
    const V h = evaluate<M>(saved, vectors);
    if constexpr (kRelu) {
      return {h > 0 ? V{} + 1 : V{}};
    } else {
      return {1 - h * h};
    }
  }

  template <class V>
  static JAXRNN_INLINE Gradient<V, kGates> backward(const Slopes<V>& s, const V* /*vectors*/,
                                                    State<V>& d, V* d_vectors) {
    const V da = d.h * s.gate;
    d_vectors[0] += da;
    d.h = V{};
    return {{da}, {da}};
  }
};

using RnnTanh = BasicRnn<false>;
using RnnRelu = BasicRnn<true>;

}  // namespace jaxrnn
