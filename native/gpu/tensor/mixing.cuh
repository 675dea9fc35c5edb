// How float32 weights mix a row's units, which decides whether float16 can multiply them.
//
// Under one power of two, float16 keeps 11 bits of the numbers within 2^28 of the largest, and
// loses the rest. That does no harm if every result has a term from the large numbers, since TF32
// would round that term by more than all that is lost. It does harm if some results are made of
// small numbers alone, as with a diagonal matrix, or if large weights meet the small numbers.
//
// So the kernel that packs the weights also surveys them (survey.cuh). Each of its blocks leaves
// one word, a power of two whose free bits hold the findings, and the time loop reads all words of
// its group. Weights that it cannot take go to the backup (plan/hand_over.h).
#pragma once

#include "gpu/tensor/numbers.cuh"

namespace jaxrnn::gpu {

// Each asks more of a kernel than the one before.
enum class Mixing {
  kDense,   // alike in size, and with few zeros or scattered ones, as dropout leaves
  kBlocks,  // likewise, but for whole tiles of 32 × 32 zeros, as between heads
  kSparse,  // with other patterns of zeros: diagonal, banded, triangular, or nearly empty
  kUneven,  // of very different sizes, very large, or not finite
};

// Weights that lie within this many binades of the largest count as alike.
constexpr uint32_t kAlikeBinades = 10;

// What one block of the packing kernel found.
struct SurveyWord {
  uint32_t bits;

  static JAXRNN_DEVICE SurveyWord of(Scale scale, Mixing mixing, bool all_zeros) {
    return {__float_as_uint(scale.undo()) | uint32_t{all_zeros} << 2 | uint32_t(mixing)};
  }
  JAXRNN_DEVICE float unscale() const { return __uint_as_float(bits & kInfinite); }
  JAXRNN_DEVICE uint32_t mixing() const { return bits & 3; }
  JAXRNN_DEVICE bool all_zeros() const { return bits & 4; }
};

// The whole warp must call this. `reach` bounds the operands whose products must not overflow.
template <int kCount>
JAXRNN_DEVICE Mixing mixing_of(const Packet* words, float reach) {
  uint32_t worst = 0, largest = 0, smallest = kInfinite;
#pragma unroll 4
  for (int first = threadIdx.x % 32 * 4; first < kCount; first += 32 * 4) {
    const Packet four = words[first / 4];
    for_each<4>([&](int i) {
      if (kCount % 4 != 0 && first + i >= kCount) return;
      const SurveyWord word{word_of(four, i)};
      worst = max(worst, word.mixing()), largest = max(largest, word.bits);
      smallest = min(smallest, word.all_zeros() ? kInfinite : word.bits);
    });
  }
  largest = largest_of_lanes<32>(largest), smallest = ~largest_of_lanes<32>(~smallest);
  worst = largest_of_lanes<32>(worst);
  if (smallest == kInfinite) return Mixing::kDense;  // every product is exactly zero
  const bool alike = largest >> 23 <= (smallest >> 23) + kAlikeBinades;
  return alike && SurveyWord{largest}.unscale() * reach < 0x1p70f ? Mixing(worst) : Mixing::kUneven;
}

}  // namespace jaxrnn::gpu
