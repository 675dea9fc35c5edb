#include "cpu/expand.h"

#include <algorithm>
#include <cstring>

// These loops wait for memory, so the narrowest vectors are enough.
#define JAXRNN_ISA baseline
#include "cpu/kernels/simd.h"

namespace jaxrnn::cpu {
namespace {

// The gradient takes wide rows in strips, which keeps its sums in cache. Narrower strips would let
// more threads share a row that has most of the copies, but they defeat the hardware's prefetching.
constexpr int64_t kStripBytes = 4096;

struct Piece {
  int64_t plane;       // counted across the groups
  int64_t begin, end;  // rows of the output
  int64_t strip;
};

// A constant `kRowBytes` turns the copy of one narrow row into a move. 0 stands for any size.
template <int kRowBytes>
void expand(const Expansion& e, const Piece& piece) {
  const Sequences sequences(e, piece.plane / e.planes);
  const int64_t row_bytes = kRowBytes ? kRowBytes : e.row_bytes;
  const char* packed = static_cast<const char*>(e.input) + piece.plane * e.rows * row_bytes;
  char* expanded = static_cast<char*>(e.output) + piece.plane * e.total * row_bytes;

  int64_t row = piece.begin;
  for (int64_t s = sequences.copied_at(row); s < e.sequences && row < piece.end; ++s) {
    const int64_t end = std::min(sequences.start(s + 1), piece.end), length = sequences.length(s);
    const char* source = packed + sequences.first(s) * row_bytes;
    if (length == 1) {
      for (; row < end; ++row) std::memcpy(expanded + row * row_bytes, source, row_bytes);
    } else if (row < end) {
      for (int64_t skip = (row - sequences.start(s)) % length; row < end; skip = 0) {
        const int64_t run = std::min(length - skip, end - row);
        std::memcpy(expanded + row * row_bytes, source + skip * row_bytes, run * row_bytes);
        row += run;
      }
    }
  }
  std::memset(expanded + row * row_bytes, 0, (piece.end - row) * row_bytes);
}

template <class Real>
void sum_copies(const Expansion& e, const Piece& piece) {
  using Vector = typename Real::Vector;
  constexpr int64_t kItemBytes = sizeof(typename Real::Stored), kStrip = kStripBytes / kItemBytes;
  constexpr int kLanes = Real::kLanes;
  const Sequences sequences(e, piece.plane / e.planes);
  const int64_t width = e.row_bytes / kItemBytes, column = piece.strip * kStrip;
  const int64_t columns = std::min(kStrip, width - column);
  const auto* expanded =
      static_cast<const typename Real::Stored*>(e.input) + piece.plane * e.total * width + column;
  auto* packed =
      static_cast<typename Real::Stored*>(e.output) + piece.plane * e.rows * width + column;
  const auto each = [=](auto body)
                        JAXRNN_INLINE_LAMBDA { baseline::for_each_vector<Real>(columns, body); };

  // Sums up to kFold copies, from row `copy` on, and moves `copy` past them.
  const auto sum_run = [=](int64_t& copy, int64_t end, int64_t stride, Vector* sums) {
    const auto* row = expanded + copy * width;
    each([=](size_t i, int64_t n)
             JAXRNN_INLINE_LAMBDA { sums[i / kLanes] = baseline::load<Real>(row, i, n); });
    end = std::min(end, copy + kFold * stride);
    for (copy += stride; copy < end; copy += stride) {
      row += stride * width;
      each([=](size_t i, int64_t n)
               JAXRNN_INLINE_LAMBDA { sums[i / kLanes] += baseline::load<Real>(row, i, n); });
    }
  };

  // Runs go into the total whole, so that a long sum loses little to rounding.
  Vector total[kStrip / kLanes], run[kStrip / kLanes];
  int64_t s = sequences.owner(piece.begin);
  for (int64_t row = piece.begin; row < piece.end; ++row) {
    if (s == e.sequences || row >= sequences.first(s + 1)) s = sequences.owner(row);
    int64_t copy = s < e.sequences ? sequences.start(s) + row - sequences.first(s) : 0;
    const int64_t end = s < e.sequences ? sequences.start(s + 1) : 0;
    if (copy >= end) {
      std::memset(packed + row * width, 0, columns * kItemBytes);
      continue;
    }
    sum_run(copy, end, sequences.length(s), total);
    while (copy < end) {
      sum_run(copy, end, sequences.length(s), run);
      for (int64_t v = 0; v < ceil_div(columns, kLanes); ++v) total[v] += run[v];
    }
    each([&](size_t i, int64_t n) JAXRNN_INLINE_LAMBDA {
      baseline::store<Real>(packed + row * width, i, total[i / kLanes], n);
    });
  }
}

using Kernel = void (*)(const Expansion&, const Piece&);

Kernel kernel_for(const Expansion& e, bool gradient) {
  if (!gradient) {
    const int64_t n = e.row_bytes;
    return n == 4 ? expand<4> : n == 8 ? expand<8> : n == 16 ? expand<16> : expand<0>;
  }
  if (e.dtype == Dtype::kFloat16) return sum_copies<baseline::Float16>;
  if (e.dtype == Dtype::kBfloat16) return sum_copies<baseline::Bfloat16>;
  if (e.dtype == Dtype::kFloat32) return sum_copies<baseline::Float32>;
  return sum_copies<baseline::Float64>;
}

}  // namespace

void find_starts(const Expansion& e) {
  for (int64_t group = 0; group < e.groups; ++group) {
    const Sequences sequences(e, group);
    int64_t row = sequences.start(0) = 0;
    for (int64_t s = 0; s < e.sequences; ++s) {
      sequences.start(s + 1) = row = sequences.cut(row + sequences.size(s));
    }
  }
}

ExpansionTasks::ExpansionTasks(const Expansion& e, bool gradient, int64_t threads)
    : e_(e), gradient_(gradient), strips_(gradient ? ceil_div(e.row_bytes, kStripBytes) : 1) {
  // Rows of the gradient differ in cost, so each thread gets several ranges to even that out.
  const int64_t rows = gradient ? e.rows : e.total;
  rows_per_range_ = ceil_div(rows, ceil_div(16 * threads, e.groups * e.planes));
  ranges_ = ceil_div(rows, rows_per_range_);
}

void ExpansionTasks::run(int64_t task) const {
  const int64_t begin = task / strips_ % ranges_ * rows_per_range_;
  const int64_t end = std::min(begin + rows_per_range_, gradient_ ? e_.rows : e_.total);
  kernel_for(e_, gradient_)(e_, {task / strips_ / ranges_, begin, end, task % strips_});
}

}  // namespace jaxrnn::cpu
