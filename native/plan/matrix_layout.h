// How the portable kernel divides a block's product among matrix cores. The planner chooses one
// layout, and the kernel is compiled for it.
//
// The product takes `inputs()` numbers of each row to `outputs()` sums. Its weights are cut into
// *fragments* of 16 outputs by 32 inputs, padded with zeros. The waves form `slices` sets, which
// divide the inputs, and the waves of a set divide the outputs.
//
// Example: forward, an LSTM with H = 512 and 32 units to a block has 512 inputs and 128 outputs.
// With 8 waves in 2 slices, a wave multiplies 256 inputs into 32 outputs. That is 8 fragments
// deep and 2 wide.
#pragma once

#include "program/sizes.h"

namespace jaxrnn {

constexpr int kPortableThreads = 256;

// The instruction with which a card multiplies small matrices of 16-bit numbers.
enum class MatrixCores {
  kNone,
  kMmaFloat16,  // NVIDIA's sm_75, which has no bfloat16
  kMma,         // NVIDIA's later cards
  kMfma,        // AMD's CDNA, from gfx90a
  kWmma11,      // AMD's RDNA 3, or gfx11
  kWmma12,      // AMD's RDNA 4, or gfx12
};

constexpr bool is_mma(MatrixCores cores) {
  return cores == MatrixCores::kMmaFloat16 || cores == MatrixCores::kMma;
}
constexpr bool has_bfloat16(MatrixCores cores) { return cores != MatrixCores::kMmaFloat16; }
constexpr int lanes_of(MatrixCores cores) { return cores == MatrixCores::kMfma ? 64 : 32; }

// The batch rows that one instruction multiplies.
constexpr int rows_of(MatrixCores cores) { return is_mma(cores) ? 8 : 16; }

constexpr int kFragmentOutputs = 16, kFragmentInputs = 32;
constexpr int kFragmentBytes = kFragmentOutputs * kFragmentInputs * 2;

// The lanes that hold different parts of a fragment. On gfx11, the other 16 hold copies.
constexpr int holders_of(MatrixCores cores) {
  return cores == MatrixCores::kWmma11 ? 16 : lanes_of(cores);
}
constexpr int fragment_registers(MatrixCores cores) {
  return kFragmentBytes / 4 / holders_of(cores);
}

struct MatrixLayout {
  MatrixCores cores;
  bool backward, reduces;  // `reduces`: whether the cell has reductions
  int hidden, gates;
  int units;   // owned by a block: even, and in a team a multiple of 8
  int rows;    // in a tile
  int slices;  // a power of two; 1 where the sums go straight to other blocks
  // A wave's first fragments are in registers, the next in shared memory, and the rest streamed.
  int held, cached;

  constexpr int team() const { return (hidden + units - 1) / units; }
  constexpr int span() const { return team() * units; }  // H, padded
  constexpr bool scatters() const { return backward && team() > 1; }
  constexpr int units_per_thread() const { return (rows * units - 1) / kPortableThreads + 1; }

  // A unit's gates lie next to each other.
  constexpr int inputs() const { return backward ? units * gates : span(); }
  constexpr int outputs() const { return backward ? span() : units * gates; }

  // A wave's weights, in fragments.
  constexpr int waves() const { return kPortableThreads / lanes_of(cores); }
  constexpr int deep() const { return (inputs() - 1) / (kFragmentInputs * slices) + 1; }
  constexpr int wide() const { return (outputs() - 1) / (kFragmentOutputs * waves() / slices) + 1; }
  constexpr int fragments() const { return deep() * wide(); }
  constexpr int streamed() const { return fragments() - held - cached; }
  constexpr int packed_bytes() const { return waves() * fragments() * kFragmentBytes; }

  // Backward in a team, every block sends a share of each unit's gradient. The receiver's threads
  // take two units each, and form this many sets, which divide the senders.
  constexpr int collectors() const {
    const int most = 2 * kPortableThreads / (rows * units), wanted = (team() + 3) / 4;
    const int senders = (team() - 1) / (wanted < most ? wanted : most) + 1;
    return (team() - 1) / senders + 1;
  }

  // Shared memory holds the following, in this order. The pitches are in numbers, and are padded
  // so that the rows begin in different banks.
  constexpr int operand_pitch() const { return slices * deep() * kFragmentInputs + 8; }
  constexpr int operand_bytes() const { return rows * operand_pitch() * 2; }
  constexpr int partial_sums() const { return scatters() ? collectors() : slices; }
  constexpr int sums_pitch() const {
    return scatters() ? units : waves() / slices * wide() * kFragmentOutputs + 8;
  }
  constexpr int sums_bytes() const { return partial_sums() * rows * sums_pitch() * 4; }
  constexpr int terms_bytes() const { return reduces ? (rows * hidden + 3) / 4 * 16 : 0; }
  constexpr int cache_bytes() const { return waves() * cached * kFragmentBytes; }
  constexpr int shared_bytes() const {
    return operand_bytes() + sums_bytes() + terms_bytes() + cache_bytes();
  }

  // A team's mailboxes, in 64-bit words: two slots for the product, and two for reductions.
  constexpr int product_slot() const {
    return team() == 1 ? 0 : (backward ? team() : 1) * rows * span() / 2;
  }
  constexpr int reduction_slot() const { return team() > 1 && reduces ? rows * span() : 0; }
  constexpr int mailbox_words() const { return 2 * (product_slot() + reduction_slot()); }
};

}  // namespace jaxrnn
