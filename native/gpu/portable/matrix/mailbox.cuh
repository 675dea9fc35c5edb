// How the blocks of a team exchange the operands and the sums of 16-bit products.
//
// As in ../mailbox.cuh, there is no barrier and no fence, and there are two slots. But a number
// takes half the room: 32 bits, of which the lowest is a tag. That leaves all of a 16-bit operand,
// and all but the last bit of a float. The tag flips with each use of a slot, so every round must
// write every number of its slot. The mailboxes are zeroed before the launch.
#pragma once

#include "gpu/wait.cuh"

namespace jaxrnn::gpu::portable {

// A slot is kSlotWords 64-bit words. With kPairs, senders write whole words, and only their first
// numbers are tagged.
template <int kSlotWords, bool kPairs>
class TaggedMailbox {
  static constexpr int kMostInFlight = 12;

 public:
  __device__ __forceinline__ explicit TaggedMailbox(uint64_t* words) : words_(words) {}

  // Every thread of the team calls this before each exchange.
  __device__ __forceinline__ void next_round() {
    slot_ ^= kSlotWords;
    tag_ ^= slot_ == 0;
  }

  __device__ __forceinline__ void send(unsigned index, uint32_t bits) const {
    store_half_word(reinterpret_cast<uint32_t*>(words_) + (2 * slot_ + index), tagged(bits));
  }
  __device__ __forceinline__ void send_pair(uint64_t* word, uint32_t first, uint32_t second) const {
    store_word(word, uint64_t{second} << 32 | tagged(first));
  }

  // The address of a word of this round's slot.
  __device__ __forceinline__ uint64_t* address_of(unsigned word) const {
    return words_ + precomputed(int64_t{slot_ + word});
  }

  // Waits for the words `first + j * kStride`, for j below kCount, and calls `take(j, word)` for
  // each in turn, with its tags. The last is left out unless `has_last`.
  template <int kCount, int kStride, class Take>
  __device__ __forceinline__ void receive(unsigned first, bool has_last, Take take) const {
    constexpr int kBatch = ceil_div(kCount, ceil_div(kCount, kMostInFlight));
    const uint64_t* const from = address_of(first);
    for_indices<ceil_div(kCount, kBatch)>([&](auto batch) {
      constexpr int kFirst = decltype(batch)::value * kBatch;
      constexpr int kWords = std::min(kBatch, kCount - kFirst);
      const auto exists = [&](int j) { return kFirst + j + 1 < kCount || has_last; };
      const auto load = [&](int j) {
        return exists(j) ? load_word(from + (kFirst + j) * kStride) : uint64_t{tag_} << 32 | tag_;
      };
      uint64_t words[kWords];
      // Loading all again is faster than finding out which words are stale.
      for (uint32_t polls = 0;; count_poll(polls)) {
#pragma unroll
        for (int j = 0; j < kWords; ++j) words[j] = load(j);
        uint32_t any = 0;
#pragma unroll
        for (int j = 0; j < kWords; ++j) any |= stale(words[j]);
        if (!(precomputed(any) & 1)) break;  // or the compiler makes a long chain of comparisons
      }
#pragma unroll
      for (int j = 0; j < kWords; ++j) {
        if (exists(j)) take(kFirst + j, words[j]);
      }
    });
  }

 private:
  __device__ __forceinline__ uint32_t tagged(uint32_t bits) const { return (bits & ~1u) | tag_; }

  // Its lowest bit says whether the word holds anything of an earlier round.
  __device__ __forceinline__ uint32_t stale(uint64_t word) const {
    const uint32_t first = static_cast<uint32_t>(word), second = static_cast<uint32_t>(word >> 32);
    return (first ^ tag_) | (kPairs ? 0 : second ^ tag_);
  }

  uint64_t* const words_;
  unsigned slot_ = kSlotWords;  // the first word of this round's
  uint32_t tag_ = 0;
};

}  // namespace jaxrnn::gpu::portable
