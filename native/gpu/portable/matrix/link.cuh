// The link of resident.cuh for matrix cores: how numbers get to the product, and back from it.
#pragma once

#include "gpu/portable/gather.cuh"
#include "gpu/portable/matrix/mailbox.cuh"
#include "gpu/portable/matrix/product.cuh"

namespace jaxrnn::gpu::portable {

// `Chosen::layout()` is the MatrixLayout, which also describes shared memory and the mailboxes.
template <class Chosen, class Real>
class MatrixLink {
  static constexpr int kTeam = Chosen::layout().team(), kUnits = Chosen::layout().units;
  static constexpr int kRows = Chosen::layout().rows, kSpan = Chosen::layout().span();
  static constexpr int kGates = Chosen::layout().gates, kHidden = Chosen::layout().hidden;
  static constexpr int kOperandPitch = Chosen::layout().operand_pitch();
  static constexpr int kSumsPitch = Chosen::layout().sums_pitch();
  static constexpr int kPartials = Chosen::layout().partial_sums();
  static constexpr int kSumsAt = Chosen::layout().operand_bytes();
  static constexpr int kTermsAt = kSumsAt + Chosen::layout().sums_bytes();
  static constexpr int kCacheAt = kTermsAt + Chosen::layout().terms_bytes();
  static constexpr int kProductSlot = Chosen::layout().product_slot();
  static constexpr int kReductionSlot = Chosen::layout().reduction_slot();
  static constexpr bool kScatters = Chosen::layout().scatters();
  static constexpr int kShare = kRows * kSpan / 2;  // the words that a block sends backward
  static constexpr int kRowThreads = kPortableThreads / kRows / 4 * 4;  // that receive one row

  // Neighbouring numbers, which move in as few accesses as their count allows.
  template <class Number, int kCount>
  struct alignas(sizeof(Number) * std::min(kCount & -kCount, 4)) Run {
    Number at[kCount];
  };

 public:
  static constexpr int kUnitsPerThread = Chosen::layout().units_per_thread();

  __device__ __forceinline__ MatrixLink(const Problem& p, const PortablePlan& plan, void* workspace)
      : mailbox_(static_cast<uint64_t*>(workspace) + mailboxes(plan)),
        gather_(
            p, plan,
            Mailbox<float>(static_cast<uint64_t*>(workspace) + mailboxes(plan) + 2 * kProductSlot,
                           kReductionSlot)),
        product_(operand(0), shared<void>(kCacheAt)) {
    // The padding must be zeros, and is never written again.
    for (int i = threadIdx.x; i < kSumsAt / 4; i += kPortableThreads) shared<uint32_t>(0)[i] = 0;
    shared_barrier();
  }

  __device__ __forceinline__ void load_weights(const void* packed, const Tile& tile) {
    product_.load_weights(static_cast<const FourWords*>(packed) +
                          (tile.group * kTeam + tile.member) * product_.kPerBlock);
  }

  __device__ __forceinline__ Gather<float>& gather() { return gather_; }
  __device__ __forceinline__ Lines<float> terms() const {
    return {shared<float>(kTermsAt), kHidden};
  }

  __device__ __forceinline__ void begin_operand() { mailbox_.next_round(); }

  // A slot is [row, unit]. The threads that stand for the padding send zeros.
  __device__ __forceinline__ void send_operand(const Place& place, float value) {
    const uint32_t bits = pack_pair<Real>(0, place.owner ? value : 0);
    if (place.tile_row >= kRows) return;
    if constexpr (kTeam == 1) {
      operand(place.tile_row)[place.local] = {static_cast<uint16_t>(bits >> 16)};
    } else {
      mailbox_.send(place.tile_row * kSpan + place.unit, bits);
    }
  }

  __device__ __forceinline__ void receive_operand(const Tile&) const {
    if constexpr (kTeam > 1) {
      constexpr int kCount = ceil_div(kSpan / 2, kRowThreads);
      if (!receiver_.exists) return;
      mailbox_.template receive<kCount, kRowThreads>(
          receiver_.from, receiver_.has_last, [&](int j, uint64_t word) {
            const uint32_t first = static_cast<uint32_t>(word),
                           second = static_cast<uint32_t>(word >> 32);
            shared<uint32_t>(receiver_.to)[j * kRowThreads] = first >> 16 | (second & 0xffff0000);
          });
    }
  }

  __device__ __forceinline__ void read_gates(const Place& place, float (&gates)[kGates]) const {
    add_partials(place.tile_row, place.local * kGates, gates);
  }

  __device__ __forceinline__ void write_gradients(const Place& place,
                                                  const float (&gates)[kGates]) const {
    Run<Real, kGates> run;
#pragma unroll
    for (int g = 0; g < kGates; ++g) run.at[g] = from_float<Real>(gates[g]);
    reinterpret_cast<Run<Real, kGates>*>(operand(place.tile_row))[place.local] = run;
  }

  // The first barrier publishes the operand, and also ends the reading of the last results. The
  // second publishes the results, and frees the operand. If the sums go to other blocks, as
  // [sender, row, unit], the second is in `receive_gradients`.
  __device__ __forceinline__ void multiply(const Tile&) {
    shared_barrier();
    if constexpr (kScatters) mailbox_.next_round();
    uint64_t* const sent = kScatters ? mailbox_.address_of(first_sum_) : nullptr;
    product_.multiply([&](int row, int output, float first, float second) {
      if constexpr (kScatters) {
        constexpr bool kPadded = MatrixProduct<Chosen, Real>::kOutputs > kSpan;
        if (!kPadded || product_.first_sum_output() + output < kSpan)
          mailbox_.send_pair(sent + (row * kSpan + output) / 2, bits_as<uint32_t>(first),
                             bits_as<uint32_t>(second));
      } else {
        *shared<Run<float, 2>>(first_sum_ + 4 * (row * kSumsPitch + output)) = {{first, second}};
      }
    });
    if constexpr (!kScatters) shared_barrier();
  }

  __device__ __forceinline__ void receive_gradients(const Tile&) const {
    if constexpr (kScatters) {
      if (receiver_.exists) {
        Run<float, 2> sum{};
        mailbox_.template receive<ceil_div(kTeam, kPartials), kPartials * kShare>(
            receiver_.from, receiver_.has_last, [&](int, uint64_t word) {
              sum.at[0] += bits_as<float>(static_cast<uint32_t>(word) & ~1u);
              sum.at[1] += bits_as<float>(static_cast<uint32_t>(word >> 32));
            });
        *shared<Run<float, 2>>(receiver_.to) = sum;
      }
      shared_barrier();
    }
  }

  __device__ __forceinline__ float read_gradient(const Place& place) const {
    float sum[1];
    add_partials(place.tile_row, place.local, sum);
    return sum[0];
  }

 private:
  // A thread's part in receiving.
  struct Receiver {
    bool exists, has_last;
    unsigned from;  // its first word of a slot
    int to;         // a byte of shared memory
  };

  // Forward, a thread takes every kRowThreads-th word of one row. Backward, it adds what every
  // kPartials-th sender has for two of this block's units.
  static __device__ __forceinline__ Receiver receiver() {
    if constexpr (kScatters) {
      constexpr int kPairs = kUnits / 2;
      const int pair = threadIdx.x % kPairs, row = threadIdx.x / kPairs % kRows;
      const int part = threadIdx.x / (kPairs * kRows);
      return {part < kPartials, kTeam % kPartials == 0 || part < kTeam % kPartials,
              precomputed(part * kShare + row * (kSpan / 2) + blockIdx.x % kTeam * kPairs + pair),
              precomputed(kSumsAt + 8 * static_cast<int>(threadIdx.x))};
    } else {
      constexpr int kWords = kSpan / 2;
      const int row = threadIdx.x / kRowThreads, word = threadIdx.x % kRowThreads;
      return {row < kRows, kWords % kRowThreads == 0 || word < kWords % kRowThreads,
              precomputed<unsigned>(row * kWords + word),
              precomputed(2 * row * kOperandPitch + 4 * word)};
    }
  }

  // Where a thread's first sums go: a word of a slot, or a byte of shared memory.
  __device__ __forceinline__ unsigned first_sum() const {
    const int row = product_.first_sum_row(), output = product_.first_sum_output();
    if (kScatters) return blockIdx.x % kTeam * kShare + (row * kSpan + output) / 2;
    return kSumsAt + 4 * ((product_.slice() * kRows + row) * kSumsPitch + output);
  }

  // The word of the workspace at which the team's begin.
  static __device__ __forceinline__ int64_t mailboxes(const PortablePlan& plan) {
    constexpr int kPerTeam = Chosen::layout().mailbox_words();
    return precomputed(plan.packed_bytes / 8 + int64_t{blockIdx.x / kTeam} * kPerTeam);
  }

  template <class T>
  static __device__ __forceinline__ T* shared(int byte) {
    return reinterpret_cast<T*>(static_cast<char*>(shared_memory()) + byte);
  }
  static __device__ __forceinline__ Real* operand(int row) {
    return shared<Real>(0) + row * kOperandPitch;
  }
  static __device__ __forceinline__ float* sums(int part, int row) {
    return shared<float>(kSumsAt) + (part * kRows + row) * kSumsPitch;
  }

  // The partial sums add in a fixed order.
  template <int kCount>
  static __device__ __forceinline__ void add_partials(int row, int first, float (&totals)[kCount]) {
#pragma unroll
    for (int part = 0; part < kPartials; ++part) {
      const auto run = *reinterpret_cast<const Run<float, kCount>*>(sums(part, row) + first);
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] = part ? totals[i] + run.at[i] : run.at[i];
    }
  }

  TaggedMailbox<kProductSlot, kScatters> mailbox_;
  Gather<float> gather_;
  MatrixProduct<Chosen, Real> product_;
  const Receiver receiver_ = receiver();
  const unsigned first_sum_ = precomputed(first_sum());
};

}  // namespace jaxrnn::gpu::portable
