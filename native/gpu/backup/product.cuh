// A team's matrix product in TF32, from global memory to global memory.
//
// A block takes one tile of outputs and rows at a time, and its operands arrive through a ring of
// stages in shared memory. Its warps stand four along the outputs by two along the rows.
//
// The weights are the MMA's A operand, with the even outputs of each 16 in its upper half. So with
// g = lane / 4 and c = lane % 4, a lane ends with the outputs 2g and 2g + 1 of the rows 2c and
// 2c + 1. Every load fills neighbouring registers in the MMA's own order. Otherwise the compiler
// adds four register moves to each MMA.
#pragma once

#include "gpu/tensor/ptx.cuh"
#include "plan/backup_launch.h"

namespace jaxrnn::gpu::backup {

// `lines` of `width` numbers, each `pitch` after the last.
struct Matrix {
  const float* values;
  int lines, width, pitch;

  JAXRNN_DEVICE Matrix from(int line, int column) const {
    return {values + (int64_t{line} * pitch + column), lines - line, width - column, pitch};
  }
};

// A stage's copy of kLines × kWidth numbers, swizzled so that loads have no bank conflicts: the
// index of each 16-byte packet is XORed with a number that depends on its line. For example, in the
// operand's stage packet 0 of lines 0 to 7 lies at the places 0 to 7.
//
// In lines along the depth, a load takes one packet from each of eight lines that are kApart apart.
// In lines along the outputs, it takes two packets from each of four lines.
template <int kLines, int kWidth, int kApart = 1>
struct Staged {
  static constexpr uint32_t kLineBytes = 4 * kWidth;

  static JAXRNN_DEVICE uint32_t offset(uint32_t line, uint32_t column) {
    const uint32_t turn = kWidth == kBackupDepth ? line / kApart % 8 : line % 4 * 2;
    return line * kLineBytes + 4 * (column ^ 4 * turn);
  }

  static JAXRNN_DEVICE bool is_filled_by(const Matrix& from) {
    return from.lines >= kLines && from.width >= kWidth;
  }

  // The whole block calls this. What lies outside the matrix becomes zeros.
  template <int kWords, bool kFilled = false>
  static JAXRNN_DEVICE void copy(uint32_t to, const Matrix& from) {
    constexpr int kAcross = kWidth / kWords, kDown = kBackupThreads / kAcross;
    constexpr int kTurns = ceil_div(kLines, kDown), kUnroll = kWords == 4 ? kTurns : 4;
    const uint32_t first = threadIdx.x / kAcross, column = threadIdx.x % kAcross * kWords;
    if (kLines < kDown && first >= kLines) return;
    const Matrix own = from.from(first, column);
    const int bytes = 4 * std::max(std::min(own.width, kWords), 0);
#pragma unroll kUnroll
    for (int i = 0; i < kTurns; ++i) {
      const uint32_t place = kWords == 4 ? offset(first, column) + i * kDown * kLineBytes
                                         : offset(first + i * kDown, column);
      copy_async_padded<4 * kWords>(
          to + place, advanced(reinterpret_cast<const char*>(own.values), i * kDown, 4 * own.pitch),
          kFilled                 ? 4 * kWords
          : i * kDown < own.lines ? bytes
                                  : 0);
    }
  }
};

template <class Change>
JAXRNN_DEVICE Packet changed(const Packet& four, Change change) {
  return {change(four.x), change(four.y), change(four.z), change(four.w)};
}
JAXRNN_DEVICE Packet to_nearest(const Packet& four) {
  return changed(four, [](uint32_t bits) { return to_tf32(bits); });
}

// A float is the sum of a high part that TF32 holds, and of a low part that it nearly holds.
constexpr uint32_t kTf32Bits = 0xffffe000;
JAXRNN_DEVICE Packet high(const Packet& four) {
  return changed(four, [](uint32_t bits) { return bits & kTf32Bits; });
}
JAXRNN_DEVICE Packet low(const Packet& four) {
  return changed(four, [](uint32_t bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & kTf32Bits));
  });
}

// Forward, the weights are [depth, outputs]. kTransposed ones are [outputs, depth]. The whole block
// calls each of its functions.
template <class Tiling, bool kTransposed>
class Product {
  static constexpr BackupTile kTile = Tiling::tile();
  static constexpr int kOutputs = kTile.outputs, kRows = kTile.rows, kStages = kTile.stages;
  static constexpr bool kCompensated = kTile.compensated;
  static constexpr int kStageBytes = 4 * kTile.stage_words(), kDepth = kBackupDepth;
  static constexpr int kWide = kOutputs / 4 / 16, kTall = kRows / 2 / 8;  // a warp's MMAs

  using StagedWeights =
      std::conditional_t<kTransposed, Staged<kOutputs, kDepth, 2>, Staged<kDepth, kOutputs>>;
  using StagedOperand = Staged<kRows, kDepth>;
  using Sums = float[kWide][kTall][4];

 public:
  // The operand is [rows, depth], in lines that begin at multiples of 16 bytes, and has been
  // through `rounded`.
  JAXRNN_DEVICE Product(const Matrix& operand, const Matrix& weights, const BackupProduct& shares,
                        int team)
      : operand_(operand), weights_(weights), shares_(shares), team_(team) {}

  static JAXRNN_DEVICE float rounded(float x) {
    return kCompensated ? x : __uint_as_float(to_tf32(__float_as_uint(x)));
  }

  // Writes the items of the team's `member`th block to `sums`, which is [parts, rows, outputs].
  JAXRNN_DEVICE void run(int member, float* sums) const {
    Item ahead = item(member);
    int free_slot = 0, slot = 0;
    const auto fetch = [&] {
      if (ahead.index < shares_.tiles * shares_.parts) {
        copy(ahead, free_slot);
        if (++ahead.stage == ahead.end) ahead = item(ahead.index + team_);
      }
      end_copy_group();
      free_slot = (free_slot + 1) % kStages;
    };
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch();

    for (int index = member; index < shares_.tiles * shares_.parts; index += team_) {
      const Item now = item(index);
      Sums own = {}, corrections = {};
#pragma unroll 1
      for (int stage = now.stage; stage < now.end; ++stage, slot = (slot + 1) % kStages) {
        // The barrier publishes this stage, and frees the slot of the one before.
        await_copy_groups<kStages - 2>();
        __syncthreads();
        // Of the two warps that share a tensor core, one multiplies while the other copies.
        if (warp_ < 4) fetch();
        multiply(slot, 0, own, corrections);
        if (warp_ >= 4) fetch();
        multiply(slot, kDepth / 2, own, corrections);
      }
      store(now, own, corrections, sums);
    }
    __syncthreads();  // before the ring is used again
  }

 private:
  // One part of one tile.
  struct Item {
    int index, row, output, part;
    int stage, end;
  };

  // Neighbouring blocks read the same weights, and so share their trip to L2.
  JAXRNN_DEVICE Item item(uint32_t index) const {
    const uint32_t tile = index % shares_.tiles, part = index / shares_.tiles;
    return {int(index),
            int(tile % shares_.row_tiles * kRows),
            int(tile / shares_.row_tiles * kOutputs),
            int(part),
            int(part * shares_.stages / shares_.parts),
            int((part + 1) * shares_.stages / shares_.parts)};
  }

  JAXRNN_DEVICE uint32_t weights_in(int slot) const { return ring_ + slot * kStageBytes; }
  JAXRNN_DEVICE uint32_t operand_in(int slot) const {
    return weights_in(slot) + 4 * kOutputs * kDepth;
  }

  JAXRNN_DEVICE void copy(const Item& item, int slot) const {
    const int depth = item.stage * kDepth;
    const Matrix weights =
        kTransposed ? weights_.from(item.output, depth) : weights_.from(depth, item.output);
    const Matrix operand = operand_.from(item.row, depth);
    if (reinterpret_cast<uintptr_t>(weights_.values) % 16 || weights_.pitch % 4) {
      StagedWeights::template copy<1>(weights_in(slot), weights);
    } else if (StagedWeights::is_filled_by(weights)) {
      StagedWeights::template copy<4, true>(weights_in(slot), weights);
    } else {
      StagedWeights::template copy<4>(weights_in(slot), weights);
    }
    StagedOperand::template copy<4>(operand_in(slot), operand);
  }

  // The A operand for 16 outputs, from `depth` on.
  JAXRNN_DEVICE Packet load_weights(int slot, int wide, int depth) const {
    const uint32_t stage = weights_in(slot);
    if constexpr (kTransposed) {
      const uint32_t output = first_output() + lane_ % 8 * 2 + lane_ / 8 % 2;
      return load_four_matrices<false>(stage + 16 * wide * StagedWeights::kLineBytes +
                                       (StagedWeights::offset(output, lane_ / 16 * 4) ^ 4 * depth));
    } else {
      const uint32_t own = StagedWeights::offset(lane_ % 4, first_output() + lane_ / 4 * 2);
      const uint32_t address = stage + (own ^ 64 * wide) + depth * StagedWeights::kLineBytes;
      const auto near = load_shared<uint2>(address),
                 far = load_shared<uint2>(address + 4 * StagedWeights::kLineBytes);
      return {near.x, near.y, far.x, far.y};
    }
  }

  // Two B operands for 8 rows, from `depth` on.
  JAXRNN_DEVICE Packet load_rows(int slot, int tall, int depth) const {
    const uint32_t own = StagedOperand::offset(first_row() + lane_ % 8, lane_ / 8 * 4);
    return load_four_matrices<false>(operand_in(slot) + (own ^ 4 * depth) +
                                     8 * tall * StagedOperand::kLineBytes);
  }

  // Adds a depth of 16.
  static JAXRNN_DEVICE void add(float (&sums)[4], const Packet (&weights)[2], const Packet& rows) {
    mma<float>(sums, weights[0], rows.x, rows.y);
    mma<float>(sums, weights[1], rows.z, rows.w);
  }

  // Adds half of a stage.
  JAXRNN_DEVICE void multiply(int slot, int depth, Sums& own, Sums& corrections) const {
    Packet weights[kWide][2], low_weights[kWide][2];
    for_each<kWide * 2>([&](int n) {
      const Packet loaded = load_weights(slot, n / 2, depth + n % 2 * 8);
      weights[n / 2][n % 2] = kCompensated ? high(loaded) : to_nearest(loaded);
      low_weights[n / 2][n % 2] = low(loaded);
    });
    for_each<kTall>([&](int tall) {
      const Packet rows = load_rows(slot, tall, depth);
      for_each<kWide>([&](int wide) {
        if constexpr (kCompensated) {
          // The tensor cores round sums toward zero, so the long sum is taken outside them.
          float sums[4] = {};
          add(sums, weights[wide], high(rows));
          for_each<4>([&](int i) { own[wide][tall][i] += sums[i]; });
          add(corrections[wide][tall], weights[wide], low(rows));
          add(corrections[wide][tall], low_weights[wide], high(rows));
        } else {
          add(own[wide][tall], weights[wide], rows);
        }
      });
    });
  }

  JAXRNN_DEVICE void store(const Item& item, const Sums& own, const Sums& corrections,
                           float* sums) const {
    const int outputs = kTransposed ? weights_.lines : weights_.width;
    const int pitch = BackupProduct::pitch(outputs);
    const int output = item.output + first_output() + lane_ / 4 * 2;
    const int row = item.row + first_row() + lane_ % 4 * 2;
    float* const corner = sums + ((item.part * operand_.lines + row) * int64_t{pitch} + output);
    for_each<kWide * kTall * 2>([&](int n) {
      const int wide = n % kWide, tall = n / kWide / 2, next = n / kWide % 2;
      const auto word = [&](int i) {
        const float sum = own[wide][tall][i], correction = corrections[wide][tall][i];
        // The low part of an infinity is NaN.
        return __float_as_uint(kCompensated && sum - sum == 0 ? sum + correction : sum);
      };
      store_global_if(row + 8 * tall + next < operand_.lines && output + 16 * wide < outputs,
                      corner + ((8 * tall + next) * pitch + 16 * wide),
                      uint2{word(next), word(2 + next)});
    });
  }

  // Of this warp, in the tile.
  JAXRNN_DEVICE uint32_t first_output() const { return warp_ % 4 * (kOutputs / 4); }
  JAXRNN_DEVICE uint32_t first_row() const { return warp_ / 4 * (kRows / 2); }

  const Matrix operand_, weights_;
  const BackupProduct shares_;
  const int team_;
  const uint32_t lane_ = threadIdx.x % 32, warp_ = threadIdx.x / 32;
  const uint32_t ring_ = shared_address(shared_memory());
};

}  // namespace jaxrnn::gpu::backup
