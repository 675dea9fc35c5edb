// How the weights of a product are laid out.
//
// They are cut into slabs of kSlabDepth rows, and each slab into panels a few vectors wide. A panel
// is contiguous, and small enough to stay in L1 while tiles of rows pass over it.
#pragma once

#include <utility>

#include "cpu/kernels.h"
#include "cpu/kernels/simd.h"
#include "plan/cpu_plan.h"

namespace jaxrnn::cpu::JAXRNN_ISA {

constexpr int kPanelVectors = kRegisters / 8;  // the sums of six rows take 3/4 of the registers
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
void pack(const Matrix& matrix, void* packed) {
  using Acc = typename Real::Acc;
  constexpr int kLanes = Real::kLanes, kWidth = kPanelColumns<Real>;
  constexpr int64_t kRowsAtOnce = 8;  // few enough streams for the hardware to prefetch
  const Matrix m = matrix;
  for (int64_t first = 0; first < m.rows; first += kRowsAtOnce) {
    const Slab<Real> slab(first - first % kSlabDepth, m.rows, m.columns);
    for (int64_t panel = 0; panel < slab.panels; ++panel) {
      const int64_t n = panel * kWidth;
      for (int64_t k = first; k < smaller(first + kRowsAtOnce, m.rows); ++k) {
        const int64_t from = k * m.stride + n, to = slab.offset(panel) + (k - slab.k) * kWidth;
        if (n + kWidth <= m.columns) {
          JAXRNN_UNROLL for (int j = 0; j < kWidth; j += kLanes) {
            store<Acc>(packed, to + j, load<Real>(m.data, from + j));
          }
          continue;
        }
        for (int j = 0; j < kWidth; j += kLanes) store<Acc>(packed, to + j, typename Acc::Vector{});
        for_each_vector<Real>(m.columns - n, [&](int64_t j, int64_t count) JAXRNN_INLINE_LAMBDA {
          store<Acc>(packed, to + j, load<Real>(m.data, from + j, count));
        });
      }
    }
  }
}

// Every instruction set shuffles cheaply within 16 bytes.
template <class Real>
constexpr int kSquare = 16 / sizeof(typename Real::Scalar);

// Within each run of N lanes, alternates between the lower or the upper halves of a and b.
template <int N, bool kUpper, class V, int... kLane>
JAXRNN_INLINE V interleave(V a, V b, std::integer_sequence<int, kLane...>) {
#define JAXRNN_SOURCE \
  (kLane / N * N + kUpper * N / 2 + kLane % N / 2 + kLane % 2 * int{sizeof...(kLane)})
#if defined(__clang__)
  return __builtin_shufflevector(a, b, JAXRNN_SOURCE...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){JAXRNN_SOURCE...});
#endif
#undef JAXRNN_SOURCE
}

// Transposes kSquare rows of one vector each.
template <class Real>
JAXRNN_INLINE void transpose_strip(const Matrix& m, int64_t from, typename Real::Scalar* out,
                                   int64_t out_stride) {
  using V = typename Real::Vector;
  constexpr int N = kSquare<Real>;
  constexpr auto kLanes = std::make_integer_sequence<int, Real::kLanes>{};
  V rows[N], next[N];
  JAXRNN_UNROLL for (int i = 0; i < N; ++i) rows[i] = load<Real>(m.data, from + i * m.stride);
  JAXRNN_UNROLL for (int round = 1; round < N; round *= 2) {
    JAXRNN_UNROLL for (int i = 0; i < N / 2; ++i) {
      next[2 * i] = interleave<N, false>(rows[i], rows[i + N / 2], kLanes);
      next[2 * i + 1] = interleave<N, true>(rows[i], rows[i + N / 2], kLanes);
    }
    JAXRNN_UNROLL for (int i = 0; i < N; ++i) rows[i] = next[i];
  }
  JAXRNN_UNROLL for (int j = 0; j < Real::kLanes; ++j) {
    const V row = rows[j % N];
    __builtin_memcpy(out + j * out_stride, reinterpret_cast<const char*>(&row) + j / N * 16, 16);
  }
}

template <class Real>
void transpose(const Matrix& matrix, void* result, int64_t out_stride) {
  constexpr int N = kSquare<Real>, kLanes = Real::kLanes;
  const Matrix m = matrix;
  auto* out = static_cast<typename Real::Scalar*>(result);
  for (int64_t first = 0; first < m.rows; first += N) {
    int64_t done = 0;
    for (; first + N <= m.rows && done + kLanes <= m.columns; done += kLanes) {
      transpose_strip<Real>(m, first * m.stride + done, out + done * out_stride + first,
                            out_stride);
    }
    for (int64_t i = first; i < smaller(first + N, m.rows); ++i) {
      for (int64_t j = done; j < m.columns; ++j) {
        out[j * out_stride + i] = load<Real>(m.data, i * m.stride + j, 1)[0];
      }
    }
  }
}

template <class Real>
void pack_transposed(const Matrix& m, void* packed) {
  constexpr int kWidth = kPanelColumns<Real>;
  for (int64_t n = 0; n < m.rows; n += kWidth) {
    const int64_t width = smaller(kWidth, m.rows - n);
    for (int64_t k = 0; k < m.columns; k += kSlabDepth) {
      const Slab<Real> slab(k, m.columns, m.rows);
      auto* panel = static_cast<typename Real::Scalar*>(packed) + slab.offset(n / kWidth);
      if (width < kWidth) __builtin_memset(panel, 0, slab.depth * kPanelBytes);
      const auto* corner = static_cast<const typename Real::Stored*>(m.data) + n * m.stride + k;
      transpose<Real>({corner, width, slab.depth, m.stride}, panel, kWidth);
    }
  }
}

}  // namespace jaxrnn::cpu::JAXRNN_ISA
