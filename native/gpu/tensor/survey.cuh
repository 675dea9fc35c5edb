// Judges the float32 weights that one block packs. mixing.cuh says why, and how the loop reads it.
#pragma once

#include "gpu/tensor/zero_patterns.cuh"

namespace jaxrnn::gpu {

// What unit `from` adds to one gate of unit `to`. Any of the three may lie past its end.
struct Weight {
  int from, gate, to;
};

// A block sees its weights in *packets* of eight near neighbours. For example, in a matrix with
//
//   two heads of 64 units     half of the packets are empty, each in an empty tile     kBlocks
//   a diagonal                most are empty, also in tiles that are not               kSparse
//   a unit on its own         its runs are empty, among weights that are not zeros     kSparse
//   heads that alternate      none is empty, and zero_patterns.cuh tells it from chance   kSparse
//   dropout of one half       one in 256 is empty                                      kDense
//   one weight of 1e9         nearly all others are under a thousandth of the largest  kUneven
template <class T, int kSurveyWarps>
class WeightSurvey {
 public:
  // The block is the `holder`th of its group. This reads a few weights of its own, so make it while
  // the block's loads are on their way.
  JAXRNN_DEVICE WeightSurvey(const TensorLaunch& call, int64_t group, int holder)
      : call_(call), group_(group), holder_(holder) {
    if constexpr (T::kScaled) {
      constexpr int kHolders = weight_scales(T::layout(), T::blocks);
      counts_[kDeadEnds] =
          ZeroPatterns<T>(call, group)
              .has_dead_end(holder + kHolders * threadIdx.x, kHolders * 32 * kSurveyWarps);
    }
  }

  // Takes the magnitude of the block's largest weight, before any packet.
  JAXRNN_DEVICE void begin(uint32_t largest) { largest_ = largest; }

  // Takes a packet, of which `existing` weights exist and the others are zeros. It has two *runs*
  // of four weights from one line of the matrix, and they take turns after every kTogether values.
  // If this returns true, the packet is empty, and `add_empty` must follow.
  template <int kTogether>
  JAXRNN_DEVICE bool add(const float (&values)[8], int existing) {
    float least = ::fabsf(values[0]);
    for_each<8>([&](int i) {
      least = ::fminf(least, ::fabsf(values[i]));
      counts_[kAlike] += ::fabsf(values[i]) > below(kAlikeBinades);
    });
    counts_[kExisting] += existing;
    if (least > below(kClearBinades)) return false;  // as nearly all packets are

    uint32_t runs[2] = {};
    counts_[kZeros] -= 8 - existing;
    for_each<8>([&](int i) {
      runs[i / kTogether % 2] |= magnitude(values[i]);
      counts_[kZeros] += values[i] == 0;
      counts_[kFaint] += (values[i] != 0) & (::fabsf(values[i]) <= below(kClearBinades));
    });
    const int full_runs = (runs[0] != 0) + (runs[1] != 0);
    counts_[kEmptyRuns] += existing / 4 - full_runs == 1;
    return existing == 8 && full_runs == 0;
  }

  // Takes an empty packet's first weight, and looks at the corner of its tile.
  JAXRNN_DEVICE void add_empty(Weight w) {
    const auto corner = find_weight<typename T::Cell, float>(
        call_.arrays, T::hidden, group_, w.from / 32 * 32, w.gate, w.to / 32 * 32);
    counts_[kInEmptyPackets] += 8;
    counts_[kStrayPackets] += *corner.address != 0;
  }

  // The whole block calls this at the end. The call's first block also notes that no row has been
  // handed over yet.
  JAXRNN_DEVICE void store() {
    __shared__ int parts[kSurveyWarps][kCounts];
    const uint32_t lane = threadIdx.x % 32;
    for_each<kCounts>([&](int n) {
      const int sum = __reduce_add_sync(kAllLanes, counts_[n]);
      if (lane == 0) parts[threadIdx.x / 32][n] = sum;
    });
    __syncthreads();
    if (threadIdx.x >= 32) return;
    for_each<kCounts>([&](int n) {
      counts_[n] = __reduce_add_sync(kAllLanes, lane < kSurveyWarps ? parts[lane][n] : 0);
    });
    // Every block of a matrix with such a pattern has these zeros, so one block is enough to ask.
    Mixing found = mixing();
    if (holder_ == 0 && found == Mixing::kDense && !has_few_zeros() &&
        !ZeroPatterns<T>(call_, group_).zeros_are_random())
      found = Mixing::kSparse;
    if (lane != 0) return;
    reinterpret_cast<SurveyWord*>(survey_words<T>(call_, group_))[holder_] =
        SurveyWord::of(Scale(largest_), found, largest_ == 0);
    if (call_.first_item == 0 && blockIdx.x == 0) call_.arrays.unfinished[0] = 0;
  }

 private:
  enum Count {
    kExisting,        // weights
    kZeros,           // among those
    kAlike,           // within kAlikeBinades of the largest
    kFaint,           // more than kClearBinades below it, but not zeros
    kEmptyRuns,       // runs of zeros, in packets that are not empty
    kInEmptyPackets,  // weights
    kStrayPackets,    // empty packets in a tile of 32 × 32 whose first weight is not zero
    kDeadEnds,        // threads that have found one, anywhere in the matrix
    kCounts
  };

  // A weight further below the largest is *faint*: it may lose its own digits, or be meant for an
  // operand so large that the others lose theirs. Operands in packets have the least range.
  static constexpr int kClearBinades = T::layout().packet_scales() ? 17 : 24;
  // Up to this size, a few zeros may cut some units off from the rest, and true float32 is cheap.
  static constexpr int kSmallHidden = 64;

  JAXRNN_DEVICE float below(uint32_t binades) const {
    return __uint_as_float(max(largest_, binades << 23) - (binades << 23));
  }

  JAXRNN_DEVICE bool has_few_zeros() const { return 33 * counts_[kZeros] < counts_[kExisting]; }

  JAXRNN_DEVICE Mixing mixing() const {
    const int existing = counts_[kExisting], nonzero = existing - counts_[kZeros],
              empty = counts_[kInEmptyPackets], faint = counts_[kFaint];
    // Chance makes a few weights faint. A faint row or column of the matrix makes more than these.
    const int by_chance = std::min(11, (T::hidden - 1) / 4) + (nonzero >> (kClearBinades - 5));
    if (largest_ >= kInfinite || 2 * counts_[kAlike] < nonzero || faint > by_chance)
      return Mixing::kUneven;
    const float rest = existing - empty, zeros = (rest - nonzero) / max(existing - empty, 1);
    // Whether zeros are few, or leave no more runs and packets empty than chance would.
    const float empty_run = zeros * zeros * zeros * zeros;
    const bool scattered = T::hidden <= kSmallHidden
                               ? zeros < 1.f / 33 && counts_[kStrayPackets] == 0
                               : counts_[kEmptyRuns] <= 2 + empty_run * rest &&
                                     counts_[kStrayPackets] <= 2 + empty_run * empty_run * rest;
    const bool mixes = scattered && counts_[kDeadEnds] == 0;
    if (mixes && 4 * empty <= existing && 4 * nonzero >= existing) return Mixing::kDense;
    if (mixes && zeros < 0.125f && counts_[kStrayPackets] == 0) return Mixing::kBlocks;
    return faint ? Mixing::kUneven : Mixing::kSparse;  // a faint weight may be a result's only term
  }

  const TensorLaunch& call_;
  const int64_t group_;
  const int holder_;
  uint32_t largest_ = 0;
  int counts_[kCounts] = {};
};

}  // namespace jaxrnn::gpu
