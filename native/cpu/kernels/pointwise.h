// Applies a cell to one row at one step, a vector of units at a time.
//
// A record's fields are padded, so they are read in whole vectors. The padding's lanes hold values
// that mean nothing, and never reach another lane or an array of the caller's.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/activations.h"
#include "cpu/kernels/simd.h"

namespace jaxrnn::cpu::JAXRNN_ISA {

template <class Real>
void round_values(const void* in, int64_t count, void* out) {
  using Acc = typename Real::Acc;
  for (int64_t j = 0; j < count; j += Real::kLanes) {
    store<Acc>(out, j, Real::widen(Real::narrow(load<Acc>(in, j))));
  }
}

// `blocks[b]` takes `count` values from `index + b·hidden`.
template <class Real, int kBlocks>
JAXRNN_INLINE void load_blocks(typename Real::Vector (&blocks)[kBlocks], const void* array,
                               int64_t index, int64_t hidden, int64_t count = Real::kLanes) {
  JAXRNN_UNROLL for (int b = 0; b < kBlocks; ++b) {
    blocks[b] = load<Real>(array, index + b * hidden, count);
  }
}

template <class Real, int kBlocks>
JAXRNN_INLINE void store_blocks(const typename Real::Vector (&blocks)[kBlocks], void* array,
                                int64_t index, int64_t hidden, int64_t count = Real::kLanes) {
  JAXRNN_UNROLL for (int b = 0; b < kBlocks; ++b) {
    store<Real>(array, index + b * hidden, blocks[b], count);
  }
}

// Fetches, from a row kBlocks·H wide, the share that goes with units `j` and on.
template <class Real, int kBlocks = 1>
JAXRNN_INLINE void prefetch_share(const void* array, int64_t row, int64_t j) {
  JAXRNN_UNROLL for (int i = 0; i < kBlocks * Real::kLanes;
                     i += 64 / sizeof(typename Real::Stored)) {
    prefetch<Real>(array, (row + j) * kBlocks + i);
  }
}

template <class Cell, class Real>
void forward_step(const ForwardArrays& arrays, const RowStep& step) {
  using Acc = typename Real::Acc;
  using V = typename Real::Vector;
  constexpr int G = Cell::kGates;
  // Copies, which the stores below cannot alias.
  const ForwardArrays a = arrays;
  const RowStep s = step;
  const int64_t H = s.hidden, row = s.position * H, upcoming = s.upcoming * H;
  const V clip = splat<V>(static_cast<typename Real::Scalar>(s.clip));

  for_each_vector<Real>(H, [&](int64_t j, int64_t count) JAXRNN_INLINE_LAMBDA {
    V gates[G], product[G], vectors[Cell::kVectors];
    load_blocks<Real>(gates, a.gates, row * G + j, H, count);
    load_blocks<Acc>(product, s.product, j, H);
    load_blocks<Acc>(vectors, s.vectors, j, H, count);
    State<V> state{load<Acc>(s.h, j), Cell::kHasC ? load<Acc>(s.c, j) : V{}};
    prefetch_share<Real, G>(a.gates, upcoming, j);
    prefetch_share<Real>(a.y, upcoming, j);

    const auto saved =
        Cell::template forward<Activations<Acc>>(gates, product, vectors, clip, state);

    store<Acc>(s.h, j, state.h);
    if (Cell::kHasC) store<Acc>(s.c, j, state.c);
    store<Real>(a.y, row + j, state.h, count);
    if (!a.saved) return;
    store_blocks<Real>(saved.gates, a.saved, row * G + j, H, count);
    store<Real>(a.h_seen, row + j, saved.h, count);
    prefetch_share<Real>(a.h_seen, upcoming, j);
    if (!Cell::kHasExtra) return;
    store<Acc>(a.extra, row + j, saved.extra, count);
    prefetch_share<Acc>(a.extra, upcoming, j);
  });
}

// Leaves the gradient of h·R in the record's product, and that of h without its share of it.
template <class Cell, class Real>
void backward_step(const BackwardArrays& arrays, const RowStep& step) {
  using Acc = typename Real::Acc;
  using V = typename Real::Vector;
  constexpr int G = Cell::kGates;
  const BackwardArrays a = arrays;
  const RowStep s = step;
  const int64_t H = s.hidden, row = s.position * H, upcoming = s.upcoming * H;
  const int64_t padded = s.narrow / sizeof(typename Real::Scalar);
  const V clip = splat<V>(static_cast<typename Real::Scalar>(s.clip));

  for_each_vector<Real>(H, [&](int64_t j, int64_t count) JAXRNN_INLINE_LAMBDA {
    Saved<V, G> saved{};
    load_blocks<Real>(saved.gates, a.saved, row * G + j, H, count);
    prefetch_share<Real, G>(a.saved, upcoming, j);
    if (Cell::kHasExtra) {
      saved.extra = load<Acc>(a.extra, row + j, count);
      prefetch_share<Acc>(a.extra, upcoming, j);
    }
    if (Cell::kNeedsH) {
      saved.h = load<Real>(a.h_seen, row + j, count);
      prefetch_share<Real>(a.h_seen, upcoming, j);
    }
    State<V> d{load<Acc>(s.h, j), Cell::kHasC ? load<Acc>(s.c, j) : V{}};
    if (a.dy) {
      d.h += load<Real>(a.dy, row + j, count);
      prefetch_share<Real>(a.dy, upcoming, j);
    }
    V vectors[Cell::kVectors], d_vectors[Cell::kVectors];
    load_blocks<Acc>(vectors, s.vectors, j, H, count);
    load_blocks<Acc>(d_vectors, s.d_vectors, j, padded);

    const auto slopes = Cell::template slopes<Activations<Acc>>(saved, vectors, clip);
    const auto gradient = Cell::backward(slopes, vectors, d, d_vectors);

    store<Acc>(s.h, j, d.h);
    if (Cell::kHasC) store<Acc>(s.c, j, d.c);
    store_blocks<Acc>(d_vectors, s.d_vectors, j, padded);
    store_blocks<Acc>(gradient.product, s.product, j, H, count);
    store_blocks<Real>(gradient.gates, a.d_gates, row * G + j, H, count);
    if (!Cell::kSplitGradient) return;
    store_blocks<Real>(gradient.product, a.d_product, row * G + j, H, count);
    prefetch_share<Real, G>(a.d_product, upcoming, j);
  });
}

}  // namespace jaxrnn::cpu::JAXRNN_ISA
