// A cell thread's loads and stores in the sequences.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// This thread's units in a sequence of `Number`s that is kBlocks·H wide.
template <class T, class Number, int kBlocks = 1>
class Column {
  static constexpr bool kAtOnce = T::layout().aligned, kOneWord = kAtOnce && sizeof(Number) == 2;
  static constexpr uint32_t kStepBytes = T::kUnitStep * sizeof(Number);
  static_assert(!kAtOnce || (T::kWidth == 2 && T::kUnitStep == 1));

 public:
  // What a load brings. Taking it apart waits for the load.
  struct Bits {
    uint32_t words[kBlocks][kOneWord ? 1 : T::kWidth];

    // For `from_bits`.
    JAXRNN_DEVICE uint32_t at(int unit, int block = 0) const {
      return kOneWord ? words[block][0] >> 16 * unit : words[block][kOneWord ? 0 : unit];
    }
  };

  JAXRNN_DEVICE Column(const T& team, uint32_t unit, const void* sequence)
      : first_(static_cast<const char*>(sequence)),
        block_bytes_(team.hidden * sizeof(Number)),
        unit_bytes_(unit * sizeof(Number)) {}

  JAXRNN_DEVICE char* at(uint32_t position) const {
    return const_cast<char*>(first_) + (uint64_t{position} * position_bytes() + unit_bytes_);
  }
  JAXRNN_DEVICE uint32_t block_bytes() const { return block_bytes_; }
  JAXRNN_DEVICE uint32_t position_bytes() const { return kBlocks * block_bytes_; }

  JAXRNN_DEVICE void load_if(bool wanted, uint32_t position, Bits& bits) const {
    for_blocks(position, [&](int k, const char* first) {
      if constexpr (kOneWord) {
        bits.words[k][0] = load_bits_if<uint32_t>(wanted, first);
      } else if constexpr (kAtOnce) {
        load_words_if(wanted, bits.words[k], first);
      } else {
        for_each<T::kWidth>([&](int i) {
          bits.words[k][i] = load_bits_if<Number>(wanted && exists(i), first + i * kStepBytes);
        });
      }
    });
  }

  // Stores `value(unit, block)`.
  template <class Value>
  JAXRNN_DEVICE void store(uint32_t position, Value value) const {
    for_blocks(position, [&](int k, char* first) {
      if constexpr (kOneWord) {
        store_global(first, pack_pair<Number>(value(0, k), value(1, k)));
      } else if constexpr (kAtOnce) {
        store_global(first, value(0, k), value(1, k));
      } else {
        for_each<T::kWidth>([&](int i) {
          if (exists(i)) store_rounded<Number>(first + i * kStepBytes, value(i, k));
        });
      }
    });
  }

 private:
  // A thread whose first unit does not exist never comes here.
  JAXRNN_DEVICE bool exists(int unit) const {
    return unit == 0 || unit_bytes_ + unit * kStepBytes < block_bytes_;
  }

  template <class Visit>
  JAXRNN_DEVICE void for_blocks(uint32_t position, Visit visit) const {
    char* first = at(position);
    for_each<kBlocks>([&](int k) {
      visit(k, first);
      first += block_bytes_;
    });
  }

  const char* const first_;
  const uint32_t block_bytes_, unit_bytes_;
};

}  // namespace jaxrnn::gpu
