// How the blocks of a team exchange numbers through global memory, with no barrier and no fence.
// Every 64-bit word carries 32 bits of a number and the round that it belongs to, so it vouches
// for itself. Rounds count from 1, and the mailboxes are zeroed before the launch.
//
// Two slots are enough: a block sends round n + 2 only after it has every peer's round n + 1,
// which that peer sent after it had read round n.
#pragma once

#include <cstring>

#include "gpu/wait.cuh"
#include "plan/portable_launch.h"

namespace jaxrnn::gpu::portable {

template <class Acc>
class Mailbox {
 public:
  static constexpr int kPieces = sizeof(Acc) / 4, kBatch = kWordsInFlight / kPieces;

  // `words` are the team's two slots.
  __device__ __forceinline__ Mailbox(uint64_t* words, int slot_words)
      : slot_words_(slot_words), words_(words) {}

  // Every thread of the team calls this before each exchange.
  __device__ __forceinline__ void next_round() { ++round_; }

  __device__ __forceinline__ void send(int index, Acc value) const {
    uint32_t pieces[kPieces];
    memcpy(pieces, &value, sizeof value);
    for (int i = 0; i < kPieces; ++i) {
      store_word(slot() + index * kPieces + i, uint64_t{round_} << 32 | pieces[i]);
    }
  }

  // Calls `take(index, value)` for `first`, `first + stride`, ... below `end`, in that order.
  template <class Take>
  __device__ __forceinline__ void receive(int first, int stride, int end, Take take) const {
#pragma unroll 1
    for (; first < end; first += kBatch * stride) {
      uint64_t words[kBatch][kPieces];
      for (uint32_t polls = 0; !poll(first, stride, end, words);) count_poll(polls);
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        uint32_t pieces[kPieces];
        for (int i = 0; i < kPieces; ++i) pieces[i] = static_cast<uint32_t>(words[j][i]);
        Acc value;
        memcpy(&value, pieces, sizeof value);
        if (first + j * stride < end) take(first + j * stride, value);
      }
    }
  }

 private:
  __device__ __forceinline__ uint64_t* slot() const { return words_ + (round_ & 1) * slot_words_; }

  // Issues every load before it looks at any.
  __device__ __forceinline__ bool poll(int first, int stride, int end,
                                       uint64_t (&words)[kBatch][kPieces]) const {
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int index = first + j * stride;
      for (int i = 0; i < kPieces; ++i) {
        words[j][i] =
            index < end ? load_word(slot() + index * kPieces + i) : uint64_t{round_} << 32;
      }
    }
    bool complete = true;
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      for (int i = 0; i < kPieces; ++i) complete &= words[j][i] >> 32 == round_;
    }
    return complete;
  }

  const int slot_words_;
  uint64_t* const words_;
  uint32_t round_ = 0;
};

}  // namespace jaxrnn::gpu::portable
