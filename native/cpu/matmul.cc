#include "cpu/matmul.h"

#include <algorithm>
#include <cstring>

#include "cpu/memory.h"
#include "plan/cpu_plan.h"

namespace jaxrnn::cpu {
namespace {

constexpr int64_t kBandRows = 96;       // of `a`: they stay in L2 while a slab of `b` goes by
constexpr int64_t kBandUnit = 24;       // whole tiles, and whole vectors to transpose
constexpr int64_t kWidestBlock = 4096;  // bytes of a row of the result

struct Span {
  int64_t first, size;
};

// One of `parts` nearly equal parts of `total`, cut at multiples of `unit`.
Span part_of(int64_t total, int64_t unit, int64_t parts, int64_t part) {
  const int64_t units = ceil_div(total, unit), first = units * part / parts * unit;
  return {first, std::min(units * (part + 1) / parts * unit, total) - first};
}

// A block of one group's matrix in a [V, rows, D, columns] array, or its transpose's block.
Matrix block_of(const MatmulShape& s, const void* array, int64_t group, bool transposed,
                int64_t rows, int64_t columns, Span down, Span across) {
  if (transposed) std::swap(rows, columns), std::swap(down, across);
  const int64_t row =
      (group / s.directions * rows + down.first) * s.directions + group % s.directions;
  return {at(array, (row * columns + across.first) * size_of(s.dtype)), down.size, across.size,
          s.directions * columns};
}

}  // namespace

Matmul::Matmul(const MatmulShape& s, const Kernels& kernels, int64_t threads)
    : s_(s),
      kernels_(kernels),
      row_blocks_(1),
      column_blocks_(ceil_div(s.columns * size_of(s.dtype), kWidestBlock)) {
  // A task packs its own rows of `a` and columns of `b`, so large, square blocks waste least.
  // While they are very large, more of them even out threads that run at different speeds.
  constexpr int64_t kSmallest = 64, kLarge = 1024;
  while (threads > 1) {
    const int64_t height = s.rows / row_blocks_, width = s.columns / column_blocks_;
    const bool even = tasks() % threads == 0 || tasks() >= 8 * threads;
    const int64_t limit = !even ? kSmallest : tasks() < 8 * threads ? kLarge : INT64_MAX;
    const bool taller = height >= width;
    int64_t& blocks = taller ? row_blocks_ : column_blocks_;
    if ((taller ? s.rows : s.columns) / (blocks + 1) < limit) break;
    ++blocks;
  }
}

void Matmul::run(const void* a, const void* b, void* out, int64_t task) const {
  const int64_t size = size_of(s_.dtype), line = kCacheLine / size;
  const int64_t group = task / (row_blocks_ * column_blocks_);
  const Span rows = part_of(s_.rows, 1, row_blocks_, task / column_blocks_ % row_blocks_);
  const Span columns = part_of(s_.columns, line, column_blocks_, task % column_blocks_);
  const int64_t bands = ceil_div(rows.size, kBandRows);

  const int64_t deepest = round_up(std::min(s_.depth, kernels_.slab_depth), line);
  const int64_t band_stride = deepest + line;  // so that a tile's rows fall in different cache sets
  const int64_t band_bytes = kBandRows * band_stride * size;
  const int64_t slab_bytes = deepest * round_up(columns.size * size, kWidestPanel);
  const Scratch scratch(band_bytes + slab_bytes);
  char* band = scratch.data();
  char* slab = band + band_bytes;

  // The slabs are those of packed weights, so that a loop which forms x·W gets the same bits.
  for (int64_t k = 0; k < s_.depth; k += kernels_.slab_depth) {
    const Span depth{k, std::min(kernels_.slab_depth, s_.depth - k)};
    const auto pack = s_.transposed_b ? kernels_.pack_transposed : kernels_.pack;
    pack(block_of(s_, b, group, s_.transposed_b, s_.depth, s_.columns, depth, columns), slab);
    for (int64_t i = 0; i < bands; ++i) {
      Span part = part_of(rows.size, kBandUnit, bands, i);
      part.first += rows.first;
      const Matrix m = block_of(s_, a, group, s_.transposed_a, s_.rows, s_.depth, part, depth);
      if (s_.transposed_a) kernels_.transpose(m, band, band_stride);
      for (int64_t r = 0; !s_.transposed_a && r < m.rows; ++r) {
        std::memcpy(band + r * band_stride * size, at(m.data, r * m.stride * size),
                    m.columns * size);
      }
      char* corner = at(out, ((group * s_.rows + part.first) * s_.columns + columns.first) * size);
      kernels_.multiply({slab, depth.size, columns.size, band, corner, band_stride, s_.columns,
                         /*padded=*/false, /*accumulate=*/k > 0},
                        part.size);
    }
  }
}

}  // namespace jaxrnn::cpu
