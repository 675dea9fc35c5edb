// Judges the float32 weights that one block packs. mixing.cuh says why, and how the loop reads it.
#pragma once

#include "gpu/tensor/team.cuh"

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
//   dropout of one half       one in 256 is empty                                      kDense
//   one weight of 1e9         nearly all others are under a thousandth of the largest  kUneven
template <class T, int kSurveyWarps>
class WeightSurvey {
 public:
  // `largest` is the magnitude of the block's largest weight.
  JAXRNN_DEVICE WeightSurvey(const TensorLaunch& call, int64_t group, uint32_t largest)
      : call_(call), group_(group), largest_(largest) {}

  // Takes a packet, of which `existing` weights exist and the others are zeros. It has two *runs*
  // of four weights from one line of the matrix, and they take turns after every kTogether values.
  // If this returns true, the packet is empty, and `add_empty` must follow.
  template <int kTogether>
  JAXRNN_DEVICE bool add(const float (&values)[8], int existing) {
    uint32_t runs[2] = {};
    for_each<8>([&](int i) {
      const uint32_t size = magnitude(values[i]);
      runs[i / kTogether % 2] |= size;
      counts_[kNonzero] += size != 0;
      counts_[kAlike] += size > below(kAlikeBinades);
      counts_[kClear] += size > below(kClearBinades);
    });
    counts_[kExisting] += existing;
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
  JAXRNN_DEVICE void store(int holder) {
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
    if (lane != 0) return;
    reinterpret_cast<SurveyWord*>(survey_words<T>(call_, group_))[holder] =
        SurveyWord::of(Scale(largest_), mixing(), largest_ == 0);
    if (call_.first_item == 0 && blockIdx.x == 0) call_.arrays.unfinished[0] = 0;
  }

 private:
  enum Count {
    kExisting,        // weights
    kNonzero,         // of those
    kAlike,           // within kAlikeBinades of the largest
    kClear,           // within kClearBinades of it, and so not faint
    kEmptyRuns,       // runs of zeros, in packets that are not empty
    kInEmptyPackets,  // weights
    kStrayPackets,    // empty packets in a tile of 32 × 32 whose first weight is not zero
    kCounts
  };

  // A weight further below the largest is *faint*: it may lose its own digits, or be meant for an
  // operand so large that the others lose theirs. Operands in packets have the least range.
  static constexpr int kClearBinades = T::layout().packet_scales() ? 17 : 24;
  // Up to this size, a few zeros may cut some units off from the rest, and true float32 is cheap.
  static constexpr int kSmallHidden = 64;

  JAXRNN_DEVICE uint32_t below(uint32_t binades) const {
    return max(largest_, binades << 23) - (binades << 23);
  }

  JAXRNN_DEVICE Mixing mixing() const {
    const int existing = counts_[kExisting], nonzero = counts_[kNonzero],
              empty = counts_[kInEmptyPackets], faint = nonzero - counts_[kClear];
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
    if (scattered && 4 * empty <= existing && 4 * nonzero >= existing) return Mixing::kDense;
    if (scattered && zeros < 0.125f && counts_[kStrayPackets] == 0) return Mixing::kBlocks;
    return faint ? Mixing::kUneven : Mixing::kSparse;  // a faint weight may be a result's only term
  }

  const TensorLaunch& call_;
  const int64_t group_;
  const uint32_t largest_;
  int counts_[kCounts] = {};
};

}  // namespace jaxrnn::gpu
