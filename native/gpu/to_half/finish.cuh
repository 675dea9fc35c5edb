// Turns a product of float16 rows into the float32 product. call.h says which elements can be
// trusted. The others are *doubtful*, and are settled in two steps:
//
//   1. Most are small only because large terms cancel. A warp looks at a sample of the terms, and
//      one large term clears the element.
//   2. Otherwise the block multiplies the element's tile from the float32 operands, in TF32. It
//      does so at once if the tile has so many doubtful elements that sampling would take longer.
#pragma once

#include "gpu/tensor/ptx.cuh"
#include "gpu/to_half/exponents.cuh"

namespace jaxrnn::gpu {

JAXRNN_DEVICE float* moved(const float* from, uint32_t steps, uint32_t bytes) {
  return reinterpret_cast<float*>(advanced(reinterpret_cast<const char*>(from), steps, bytes));
}

// One of an operand's matrices. Its last line repeats, and past its depth it is zeros.
struct Matrix {
  const float* values;
  const int32_t* exponents;
  int lines, depth;
  uint32_t line_stride, depth_stride;  // in bytes

  JAXRNN_DEVICE Matrix(const Finish& f, const Lines& of, int64_t matrix, int64_t direction)
      : values(of.values + (matrix - direction) * of.count * f.depth +
               direction * (of.across ? of.count : f.depth)),
        exponents(of.exponents ? of.exponents + matrix * of.count : nullptr),
        lines(of.count),
        depth(f.depth),
        line_stride(4 * (of.across ? 1 : f.directions * f.depth)),
        depth_stride(4 * (of.across ? f.directions * of.count : 1)) {}

  JAXRNN_DEVICE float at(int line, int k) const {
    return k < depth ? *moved(moved(values, k, depth_stride), min(line, lines - 1), line_stride)
                     : 0;
  }
  JAXRNN_DEVICE int exponent(int line) const {
    return line >= lines ? kNoExponent : exponents ? exponents[line] : 0;
  }
};

// A block's share of one band. In each tile, a thread has one column and every eighth row. Bit
// `tile * kOwn + i` of a mask stands for its `i`th element of that tile.
class Finisher {
 public:
  static constexpr int kOwn = kTile / kFinishWarps;

  JAXRNN_DEVICE explicit Finisher(const FinishCall& call)
      : f_(call.arrays),
        band_(block_index() / call.shares),
        matrix_(band_ / call.bands),
        first_row_(band_ % call.bands * kTile) {}

  JAXRNN_DEVICE bool has_work() const {
    return f_.b.exponents || f_.result != f_.product ||
           __any_sync(kAllLanes, is_exponent(a().exponent(first_row_ + lane_)));
  }

  // Writes the thread's elements in the columns from `first` up to `end`, and returns the doubtful
  // ones.
  JAXRNN_DEVICE uint32_t rescale(int first, int end) const {
    const int column = first + lane_, rows = f_.a.count, columns = min(end, int(f_.b.count));
    Matrix right = b();
    right.lines = columns;
    const auto exists = [&](int i, int tile) {
      return row_of(i) < rows && column + tile * kTile < columns;
    };
    const float* const product = f_.product + matrix_ * f_.padded_rows * f_.padded_columns + column;
    float sums[kOwn][kMostTiles], least[kOwn];
    int of_rows[kOwn], of_columns[kMostTiles];
    for_each<kOwn>([&](int i) {
      const float* const from = moved(product, row_of(i), 4 * f_.padded_columns);
      for_each<kMostTiles>(
          [&](int tile) { sums[i][tile] = exists(i, tile) ? from[tile * kTile] : 0; });
      of_rows[i] = a().exponent(row_of(i)), least[i] = trusted(row_of(i));
    });
    for_each<kMostTiles>(
        [&](int tile) { of_columns[tile] = right.exponent(column + tile * kTile); });
    uint32_t doubtful = 0;
    for_each<kOwn>([&](int i) {
      float* const to = result(row_of(i), column);
      for_each<kMostTiles>([&](int tile) {
        const int exponent = of_rows[i] + of_columns[tile];
        const float sum = sums[i][tile],
                    scaled = times_two_to(sum, is_exponent(exponent) ? exponent : 0);
        if (exists(i, tile)) to[tile * kTile] = scaled;
        if (is_exponent(exponent) & (fabsf(sum) < least[i])) doubtful |= 1u << (tile * kOwn + i);
      });
    });
    return doubtful;
  }

  // Takes the warp's doubtful elements in turn, and clears those that have a large term. Returns
  // a bit for each tile that must be multiplied, whose other elements are then not looked at.
  JAXRNN_DEVICE uint32_t unsettled_tiles(int first, uint32_t& doubtful) const {
    uint32_t tiles = 0;
    for_each<kMostTiles>([&](int tile) {
      int own = 0;
      for_each<kOwn>([&](int i) { own += doubtful >> (tile * kOwn + i) & 1; });
      if (__reduce_add_sync(kAllLanes, own) > 1 + f_.depth / kDepthOfSample) tiles |= 1u << tile;
    });
#pragma unroll 1
    for (int bit = 0; bit < kOwn * kMostTiles; ++bit) {
      const int tile = bit / kOwn;
      while (!(tiles >> tile & 1)) {
        const int lane =
            int(__reduce_max_sync(kAllLanes, doubtful >> bit & 1 ? lane_ + 1u : 0)) - 1;
        if (lane < 0) break;
        if (!has_large_term(row_of(bit % kOwn), first + tile * kTile + lane)) {
          tiles |= 1u << tile;
        } else if (lane == lane_) {
          doubtful ^= 1u << bit;
        }
      }
    }
    return tiles;
  }

  // Overwrites the thread's `doubtful` elements of one tile. The warps share the depth, and their
  // sums are added in a fixed order.
  JAXRNN_DEVICE void multiply(int first_column, uint32_t doubtful) const {
    const Matrix left = a(), right = b();
    const int group = lane_ / 4, member = lane_ % 4;
    float sums[2][4][4] = {};  // [16 rows][8 columns][as `mma` has them]
#pragma unroll 1
    for (int k = 8 * warp_ + member; k - member < left.depth; k += 8 * kFinishWarps) {
      uint32_t rows[4][2], columns[4][2];  // [8 lines][4 deep]
      for_each<8>([&](int n) {
        const int line = n / 2 * 8 + group, own = k + n % 2 * 4;
        rows[n / 2][n % 2] = bits_as<uint32_t>(left.at(first_row_ + line, own));
        columns[n / 2][n % 2] = bits_as<uint32_t>(right.at(first_column + line, own));
      });
      for_each<8>([&](int n) {
        const auto &top = rows[n / 4 * 2], &bottom = rows[n / 4 * 2 + 1], &side = columns[n % 4];
        const Packet packet{to_tf32(top[0]), to_tf32(bottom[0]), to_tf32(top[1]),
                            to_tf32(bottom[1])};
        mma<float>(sums[n / 4][n % 4], packet, to_tf32(side[0]), to_tf32(side[1]));
      });
    }
    float* const parts = static_cast<float*>(shared_memory()) + 2 * kFinishWarps;
    for_each<32>([&](int n) {
      const int row = n / 16 * 16 + n / 2 % 2 * 8 + group,
                column = n / 4 % 4 * 8 + 2 * member + n % 2;
      parts[(warp_ * kTile + row) * kTile + column] = sums[n / 16][n / 4 % 4][n % 4];
    });
    __syncthreads();
    for_each<kOwn>([&](int i) {
      if (!(doubtful >> i & 1)) return;
      float sum = 0;
      for (int warp = 0; warp < kFinishWarps; ++warp)
        sum += parts[(warp * kTile + row_of(i) - first_row_) * kTile + lane_];
      *result(row_of(i), first_column + lane_) = sum;
    });
    __syncthreads();  // before the next tile's parts
  }

 private:
  static constexpr int kSamples = 8, kSampleRounds = 4;  // of an element's terms, for each lane
  // A warp reads as many bytes for one element's sample as for so much of a tile's depth.
  static constexpr int kDepthOfSample = 512;

  JAXRNN_DEVICE uint32_t direction() const { return uint32_t(matrix_) % uint32_t(f_.directions); }
  JAXRNN_DEVICE Matrix a() const { return {f_, f_.a, matrix_, direction()}; }
  JAXRNN_DEVICE Matrix b() const { return {f_, f_.b, matrix_, direction()}; }
  JAXRNN_DEVICE int row_of(int i) const { return first_row_ + warp_ + i * kFinishWarps; }
  JAXRNN_DEVICE float* result(int row, int column) const {
    return moved(f_.result + matrix_ * f_.a.count * f_.b.count + column, row, 4 * f_.b.count);
  }
  // The least sum, or term, that can be trusted.
  JAXRNN_DEVICE float trusted(int row) const {
    return 2.f * (f_.terms && row < f_.a.count ? f_.terms[matrix_ * f_.a.count + row] : f_.depth);
  }

  // The sample steps by the golden ratio. So it covers every stretch of time evenly, whether
  // time is the major or the minor axis of the depth.
  JAXRNN_DEVICE bool has_large_term(int row, int column) const {
    const Matrix left = a(), right = b();
#pragma unroll 1
    for (uint32_t first = lane_; first < 32 * kSamples * kSampleRounds; first += 32 * kSamples) {
      int largest = kNoExponent;
      for_each<kSamples>([&](int i) {
        const uint32_t fraction = (first + i * 32) * 0x9e3779b9u;
        const int k = uint64_t{fraction} * left.depth >> 32;
        const int x = exponent_of(left.at(row, k)), y = exponent_of(right.at(column, k));
        if (min(x, y) >= -126) largest = max(largest, x + y);
      });
      const float term = times_two_to(1, largest - left.exponent(row) - right.exponent(column));
      if (__any_sync(kAllLanes, term >= trusted(row))) return true;
    }
    return false;
  }

  const Finish& f_;
  const uint32_t band_;
  const int64_t matrix_;
  const int first_row_, thread_ = pinned(threadIdx.x), lane_ = thread_ % 32, warp_ = thread_ / 32;
};

// Each stage makes a Finisher of its own, or the addresses of one would stay in registers, and
// spill, throughout the others.
JAXRNN_DEVICE void finish_band(const FinishCall& call) {
  if (!Finisher(call).has_work()) return;
  uint32_t* const votes = static_cast<uint32_t*>(shared_memory());
  const int columns = call.tiles * kTile;
  int slot = 0;
  for (int first = blockIdx.x % call.shares * columns; first < call.arrays.b.count;
       first += call.shares * columns, slot ^= kFinishWarps) {
    uint32_t doubtful = Finisher(call).rescale(first, first + columns), tiles = 0;
    if (__any_sync(kAllLanes, doubtful != 0))
      tiles = Finisher(call).unsettled_tiles(first, doubtful);
    // Two slots are enough: a warp votes in this one again only after the next barrier.
    if (threadIdx.x % 32 == 0) votes[slot + threadIdx.x / 32] = tiles;
    __syncthreads();
    for_each<kFinishWarps>([&](int warp) { tiles |= votes[slot + warp]; });
    for (int tile = 0; tiles >> tile; ++tile) {
      if (tiles >> tile & 1)
        Finisher(call).multiply(first + tile * kTile, doubtful >> tile * Finisher::kOwn);
    }
  }
}

}  // namespace jaxrnn::gpu
