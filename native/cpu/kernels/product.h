// Matrix products. A tile of rows passes over a panel of packed weights with its sums in registers.
// Each sum runs over the depth in one order, whatever the shape of its tile.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/packing.h"
#include "cpu/kernels/simd.h"

namespace jaxrnn::cpu::JAXRNN_ISA {

constexpr int kTileRows = 6;
constexpr int kPrefetchBytes = 3072;  // how far ahead of a tile its weights are fetched

// Finishes a tile that overhangs the last column of an unpadded result.
template <class T>
__attribute__((noinline)) void store_edge(const T* sums, int rows, int width, int64_t columns,
                                          bool accumulate, T* out, int64_t stride) {
  for (int r = 0; r < rows; ++r, sums += width, out += stride) {
    for (int64_t j = 0; j < columns; ++j) out[j] = accumulate ? sums[j] + out[j] : sums[j];
  }
}

// kRows rows, from `row`, times kPanels panels, from `panel`.
template <class Acc, int kRows, int kPanels>
void multiply_tile(const Product& p, const Slab<Acc>& slab, int64_t row, int64_t panel) {
  using T = typename Acc::Scalar;
  using V = typename Acc::Vector;
  constexpr int kVectors = kPanels * kPanelVectors, kWidth = kPanelColumns<Acc>;
  const int64_t out_stride = p.out_stride, depth = slab.depth;
  const T* weights = static_cast<const T*>(p.weights) + slab.offset(panel);
  T* out = static_cast<T*>(p.out) + row * out_stride + panel * kWidth;
  const int64_t columns = p.columns - panel * kWidth;
  const bool whole = p.padded || columns >= kPanels * kWidth;

  const T* in[kRows];
  V sums[kRows][kVectors];
  JAXRNN_UNROLL for (int r = 0; r < kRows; ++r) {
    in[r] = static_cast<const T*>(p.in) + (row + r) * p.in_stride + slab.k;
    for (int j = 0; whole && j < kPanels * kWidth; j += kCacheLine / sizeof(T)) {
      prefetch<Acc>(out, r * out_stride + j);
    }
    JAXRNN_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = V{};
  }
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
    // Tiles of one or two rows are already limited by their loads.
    for (int byte = 0; kRows > 2 && byte < kPanelBytes; byte += kCacheLine) {
      prefetch<Acc>(weights + k * kWidth, (kPrefetchBytes + byte) / sizeof(T));
    }
    JAXRNN_UNROLL for (int r = 0; r < kRows; ++r) {
      const V value = splat<V>(in[r][k]);
      JAXRNN_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t at = (v / kPanelVectors * depth + k) * kWidth;
        sums[r][v] += value * load<Acc>(weights, at + v % kPanelVectors * Acc::kLanes);
      }
    }
  }

  const bool accumulate = p.accumulate || slab.k > 0;
  if (!whole) {
    T spilled[kRows * kPanels * kWidth];
    JAXRNN_UNROLL for (int r = 0; r < kRows; ++r) {
      JAXRNN_UNROLL for (int v = 0; v < kVectors; ++v) {
        store<Acc>(spilled, (r * kVectors + v) * Acc::kLanes, sums[r][v]);
      }
    }
    return store_edge(spilled, kRows, kPanels * kWidth, columns, accumulate, out, out_stride);
  }
  JAXRNN_UNROLL for (int r = 0; r < kRows; ++r) {
    JAXRNN_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t at = r * out_stride + v * Acc::kLanes;
      store<Acc>(out, at, accumulate ? sums[r][v] + load<Acc>(out, at) : sums[r][v]);
    }
  }
}

// One or two rows have too few sums to hide an addition's latency, so they take several panels at
// once, in tiles of nearly equal width.
template <class Acc, int kRows, int... kIndex>
void multiply_few_rows(const Product& p, int64_t first, int64_t end,
                       std::integer_sequence<int, kIndex...>) {
  static constexpr decltype(&multiply_tile<Acc, 1, 1>) kTiles[] = {
      multiply_tile<Acc, kRows, kIndex + 1>...};
  const int64_t panels = end - first, tiles = ceil_div(panels, int{sizeof...(kIndex)});
  for (int64_t i = 0; i < tiles; ++i) {
    const int64_t tile = p.descending ? tiles - 1 - i : i;
    const int64_t from = panels * tile / tiles, to = panels * (tile + 1) / tiles;
    for (int64_t k = 0; k < p.depth; k += kSlabDepth)
      kTiles[to - from - 1](p, Slab<Acc>(k, p.depth, p.columns), 0, first + from);
  }
}

template <class Acc, int kRows = 1>
void multiply_panels(const Product& p, int64_t first, int64_t end) {
  constexpr int kWidest = 8 / (kRows * kPanelVectors);
  multiply_few_rows<Acc, kRows>(p, first, end, std::make_integer_sequence<int, kWidest>{});
}

template <class Acc>
void multiply(const Product& p, int rows) {
  const int64_t panels = ceil_div(p.columns, kPanelColumns<Acc>);
  if (rows == 1) return multiply_panels<Acc, 1>(p, 0, panels);
  if (rows == 2) return multiply_panels<Acc, 2>(p, 0, panels);
  static constexpr decltype(&multiply_tile<Acc, 1, 1>) kTiles[kTileRows - 2] = {
      multiply_tile<Acc, 3, 1>, multiply_tile<Acc, 4, 1>, multiply_tile<Acc, 5, 1>,
      multiply_tile<Acc, 6, 1>};
  // Tiles of nearly equal height: 8 rows are 4 + 4, since 6 + 2 would leave the second idling.
  const int tiles = ceil_div(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  for (int64_t k = 0; k < p.depth; k += kSlabDepth) {
    const Slab<Acc> slab(k, p.depth, p.columns);
    for (int64_t panel = 0; panel < panels; ++panel) {
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        const int count = height + (tile < taller);
        kTiles[count - 3](p, slab, row, panel);
        row += count;
      }
    }
  }
}

// Adds kDepth rows of the weights, from row `k`, to one row of the result.
template <class Real, int kDepth>
JAXRNN_INLINE void add_weight_rows(const Product& p, const void* in, int64_t k, void* out) {
  using Acc = typename Real::Acc;
  using V = typename Real::Vector;
  const void* weights = p.weights;
  const int64_t columns = p.columns;
  V values[kDepth];
  JAXRNN_UNROLL for (int i = 0; i < kDepth; ++i) {
    values[i] = splat<V>(static_cast<const typename Real::Scalar*>(in)[k + i]);
  }
  for_each_vector<Real>(columns, [&](int64_t n, int64_t count) JAXRNN_INLINE_LAMBDA {
    V sum = load<Acc>(out, n);
    JAXRNN_UNROLL for (int i = 0; i < kDepth; ++i) {
      sum += values[i] * load<Real>(weights, (k + i) * columns + n, count);
    }
    store<Acc>(out, n, sum);
  });
}

// The same product from the weights as they came, read once from start to end.
template <class Real>
void multiply_unpacked(const Product& p, int rows) {
  using T = typename Real::Scalar;
  constexpr int kDepth = 4;
  const T* in = static_cast<const T*>(p.in);
  T* out = static_cast<T*>(p.out);
  for (int r = 0; r < rows && !p.accumulate; ++r) {
    __builtin_memset(out + r * p.out_stride, 0, p.columns * sizeof(T));
  }
  for (int64_t k = 0; k < p.depth;) {
    const bool deep = k + kDepth <= p.depth;
    for (int r = 0; r < rows; ++r) {
      if (deep) {
        add_weight_rows<Real, kDepth>(p, in + r * p.in_stride, k, out + r * p.out_stride);
      } else {
        add_weight_rows<Real, 1>(p, in + r * p.in_stride, k, out + r * p.out_stride);
      }
    }
    k += deep ? kDepth : 1;
  }
}

}  // namespace jaxrnn::cpu::JAXRNN_ISA
