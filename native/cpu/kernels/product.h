// The recurrent matrix product.
//
// Packed weights are cut into slabs of kSlabDepth rows, and each slab into panels a few vectors
// wide. A panel is contiguous, and stays in L1 while tiles of batch rows pass over it with their
// sums in registers. Each sum runs over the depth in one order, whatever the shape of its tile.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/simd.h"
#include "plan/cpu_plan.h"

namespace jaxrnn::cpu::JAXRNN_ISA {

constexpr int kTileRows = 6;
constexpr int kPanelVectors = kRegisters / 8;  // a full tile's sums take 3/4 of the registers
constexpr int kPanelBytes = kPanelVectors * kVectorBytes;
constexpr int64_t kSlabDepth = kPanelBytes > 64 ? 128 : 256;
static_assert(kWidestPanel % kPanelBytes == 0);

template <class Real>
constexpr int kPanelColumns = kPanelVectors * Real::kLanes;

// The weights from row `k`, `depth` of them.
template <class Real>
struct Slab {
  JAXRNN_INLINE Slab(int64_t k, int64_t total_depth, int64_t columns)
      : k(k),
        depth(smaller(kSlabDepth, total_depth - k)),
        panels(ceil_div(columns, kPanelColumns<Real>)) {}

  // Where a panel starts in the packed weights.
  JAXRNN_INLINE int64_t offset(int64_t panel) const {
    return (k * panels + panel * depth) * kPanelColumns<Real>;
  }

  int64_t k, depth, panels;
};

template <class Real>
void pack(const void* matrix, int64_t depth, int64_t columns, void* packed) {
  using Acc = typename Real::Acc;
  constexpr int kLanes = Real::kLanes, kWidth = kPanelColumns<Real>;
  constexpr int64_t kRowsAtOnce = 8;  // few enough streams for the hardware to prefetch
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const Slab<Real> slab(first - first % kSlabDepth, depth, columns);
    for (int64_t n = 0; n < slab.panels * kWidth; n += kLanes) {
      const int64_t to = slab.offset(n / kWidth) + n % kWidth;
      for (int64_t k = first; k < smaller(first + kRowsAtOnce, depth); ++k) {
        store<Acc>(packed, to + (k - slab.k) * kWidth,
                   n + kLanes <= columns ? load<Real>(matrix, k * columns + n)
                   : n < columns         ? load<Real>(matrix, k * columns + n, columns % kLanes)
                                         : typename Real::Vector{});
      }
    }
  }
}

template <class Real>
void pack_transposed(const void* transpose, int64_t depth, int64_t columns, void* packed) {
  using T = typename Real::Scalar;
  constexpr int kWidth = kPanelColumns<Real>;
  for (int64_t first = 0; first < columns; first += kWidth) {
    for (int64_t k = 0; k < depth; k += kSlabDepth) {
      const Slab<Real> slab(k, depth, columns);
      T* panel = static_cast<T*>(packed) + slab.offset(first / kWidth);
      if (first + kWidth > columns) __builtin_memset(panel, 0, slab.depth * kPanelBytes);
      for (int64_t n = first; n < smaller(first + kWidth, columns); ++n) {
        for_each_vector<Real>(slab.depth, [&](int64_t i, int64_t count) JAXRNN_INLINE_LAMBDA {
          const auto values = load<Real>(transpose, n * depth + k + i, count);
          for (int lane = 0; lane < count; ++lane) {
            panel[(i + lane) * kWidth + n - first] = values[lane];
          }
        });
      }
    }
  }
}

// kRows rows, from `row`, times kPanels panels, from `panel`.
template <class Acc, int kRows, int kPanels>
void multiply_tile(const Product& p, const Slab<Acc>& slab, int64_t row, int64_t panel) {
  using T = typename Acc::Scalar;
  using V = typename Acc::Vector;
  constexpr int kVectors = kPanels * kPanelVectors, kWidth = kPanelColumns<Acc>;
  const int64_t stride = p.stride / sizeof(T), depth = slab.depth;
  const T* in = static_cast<const T*>(p.in) + row * stride + slab.k;
  const T* weights = static_cast<const T*>(p.weights) + slab.offset(panel);

  V sums[kRows][kVectors];
  JAXRNN_UNROLL for (int r = 0; r < kRows; ++r) {
    JAXRNN_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = V{};
  }
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
    JAXRNN_UNROLL for (int r = 0; r < kRows; ++r) {
      const V value = splat<V>(in[r * stride + k]);
      JAXRNN_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t at = (v / kPanelVectors * depth + k) * kWidth;
        sums[r][v] += value * load<Acc>(weights, at + v % kPanelVectors * Acc::kLanes);
      }
    }
  }

  T* out = static_cast<T*>(p.out) + row * stride + panel * kWidth;
  const bool accumulate = p.accumulate || slab.k > 0;
  JAXRNN_UNROLL for (int r = 0; r < kRows; ++r) {
    JAXRNN_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t at = r * stride + v * Acc::kLanes;
      store<Acc>(out, at, accumulate ? sums[r][v] + load<Acc>(out, at) : sums[r][v]);
    }
  }
}

// One or two rows have too few sums to hide an addition's latency, so they take several panels at
// once. Returns how many panels that covered.
template <class Acc, int kRows>
int64_t multiply_few_rows(const Product& p, const Slab<Acc>& slab) {
  constexpr int kPanels = 8 / (kRows * kPanelVectors);
  int64_t panel = 0;
  for (; panel + kPanels <= slab.panels; panel += kPanels) {
    multiply_tile<Acc, kRows, kPanels>(p, slab, 0, panel);
  }
  return panel;
}

template <class Acc>
void multiply(const Product& p, int rows) {
  static constexpr decltype(&multiply_tile<Acc, 1, 1>) kTiles[kTileRows] = {
      multiply_tile<Acc, 1, 1>, multiply_tile<Acc, 2, 1>, multiply_tile<Acc, 3, 1>,
      multiply_tile<Acc, 4, 1>, multiply_tile<Acc, 5, 1>, multiply_tile<Acc, 6, 1>};
  // Tiles of nearly equal height: 8 rows are 4 + 4, since 6 + 2 would leave the second idling.
  const int tiles = ceil_div(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  for (int64_t k = 0; k < p.depth; k += kSlabDepth) {
    const Slab<Acc> slab(k, p.depth, p.columns);
    int64_t panel = rows == 1   ? multiply_few_rows<Acc, 1>(p, slab)
                    : rows == 2 ? multiply_few_rows<Acc, 2>(p, slab)
                                : 0;
    for (; panel < slab.panels; ++panel) {
      for (int tile = 0, row = 0; tile < tiles; ++tile) {
        const int count = height + (tile < taller);
        kTiles[count - 1](p, slab, row, panel);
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
  constexpr int kDepth = 4;
  const auto* in = static_cast<const char*>(p.in);
  auto* out = static_cast<char*>(p.out);
  const int64_t bytes = ceil_div(p.columns, Real::kLanes) * kVectorBytes, end = rows * p.stride;
  for (int64_t at = 0; at < end && !p.accumulate; at += p.stride) {
    __builtin_memset(out + at, 0, bytes);
  }
  int64_t k = 0;
  for (; k + kDepth <= p.depth; k += kDepth) {
    for (int64_t at = 0; at < end; at += p.stride) {
      add_weight_rows<Real, kDepth>(p, in + at, k, out + at);
    }
  }
  for (; k < p.depth; ++k) {
    for (int64_t at = 0; at < end; at += p.stride)
      add_weight_rows<Real, 1>(p, in + at, k, out + at);
  }
}

}  // namespace jaxrnn::cpu::JAXRNN_ISA
