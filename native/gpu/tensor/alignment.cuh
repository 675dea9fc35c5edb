// Vector accesses to the caller's arrays, which fall back to one element at a time in the variant
// of a kernel for misaligned arrays. gpu/alignment.h says when the host chooses that variant.
#pragma once

#include "gpu/tensor/numbers.cuh"

namespace jaxrnn::gpu {

// Whether every array of that kind begins at a multiple of 16 bytes.
#ifdef JAXRNN_MISALIGNED_SEQUENCES
constexpr bool kAlignedSequences = false;
#else
constexpr bool kAlignedSequences = true;
#endif
#ifdef JAXRNN_MISALIGNED_WEIGHTS
constexpr bool kAlignedWeights = false;
#else
constexpr bool kAlignedWeights = true;
#endif

// Copies kBytes of an array of N to shared memory, under the rules of `copy_async_if`. No
// asynchronous copy is smaller than a word, so smaller elements go through registers. Such a copy
// is complete at once, which those rules allow.
template <class N, int kBytes, bool kAligned>
JAXRNN_DEVICE void copy_elements_if(bool wanted, uint32_t address, const char* source) {
  constexpr int kWords = kBytes / 4, kInWord = 4 / sizeof(N);
  if constexpr (kAligned) {
    copy_async_if<kBytes>(wanted, address, source);
  } else if constexpr (kInWord == 1) {
    for_each<kWords>([&](int n) { copy_async_if<4>(wanted, address + 4 * n, source + 4 * n); });
  } else {
    uint32_t words[kWords] = {};
    for_each<kWords * kInWord>([&](int i) {
      const int byte = i * sizeof(N);
      words[byte / 4] |= load_bits_if<N>(wanted, source + byte) << byte % 4 * 8;
    });
    if (wanted) for_each<kWords>([&](int n) { store_shared(address + 4 * n, words[n]); });
  }
}

// Stores a `uint2` or a `Packet` of elements into a sequence of N.
template <class N, class Vector>
JAXRNN_DEVICE void store_elements_if(bool wanted, char* target, const Vector& vector) {
  if constexpr (kAlignedSequences) {
    store_global_if(wanted, target, vector);
  } else {
    using Bits = std::conditional_t<sizeof(N) == 2, uint16_t, uint32_t>;
    constexpr int kCount = sizeof(Vector) / sizeof(Bits);
    struct Elements {
      Bits at[kCount];
    };
    const Elements elements = bits_as<Elements>(vector);
    if (wanted)
      for_each<kCount>([&](int i) { reinterpret_cast<Bits*>(target)[i] = elements.at[i]; });
  }
}

}  // namespace jaxrnn::gpu
