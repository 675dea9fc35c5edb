// Rewrites the weights that a streamed shape cannot read as they lie. One block packs one slab.
#pragma once

#include "gpu/tensor/alignment.cuh"
#include "gpu/tensor/streamed/slab.cuh"

namespace jaxrnn::gpu {

template <class T>
class SlabPacker {
  using Real = typename T::Real;
  using Values = float[8];
  static constexpr int kEach = T::layout().weight_stage_packets() / kThreads,
                       kStagesAtOnce = StreamedLayout::kPackerThreads / kThreads;
  static constexpr int kPackerWarps = StreamedLayout::kPackerThreads / 32;
  static constexpr int kTurns = ceil_div(Slab<T>::kStages, kStagesAtOnce);
  static constexpr bool kReadsPackets = T::layout().regular() && kAlignedWeights;

 public:
  JAXRNN_DEVICE explicit SlabPacker(const TensorLaunch& call) : call_(call) {}

  JAXRNN_DEVICE void run() const {
    Packet* packed =
        static_cast<Packet*>(call_.weights) + group_ * weight_packets(T::layout(), T::blocks);
    const uint32_t size = T::kScaled ? largest() : 0;
    const float scale = T::kScaled ? Scale(size).apply() : 1;
    WeightSurvey<T, kPackerWarps> survey(call_, group_, rank_);
    survey.begin(size);
    // From the end, which `largest` has left in L2.
#pragma unroll 1
    for (int turn = kTurns - 1; turn >= 0; --turn) {
      for_pieces(turn, [&](Piece<T> piece, uint32_t stage, const Values& v, int existing) {
        const auto word = [&](int i) {
          return pack_pair<typename T::Operand>(scale * v[2 * i], scale * v[2 * i + 1]);
        };
        const uint32_t at = slab_.template offset<true>(piece) + stage * Slab<T>::kPackedStride;
        store_global_if(slab_.template has<true>(piece, stage), packed + at / 8,
                        Packet{word(0), word(1), word(2), word(3)});
        if constexpr (T::kScaled) {
          if (survey.template add<4>(v, existing)) survey.add_empty(slab_.weight(piece, stage, 0));
        }
      });
    }
    if constexpr (T::kScaled) survey.store();
  }

 private:
  JAXRNN_DEVICE uint32_t largest() const {
    __shared__ uint32_t maxima[kPackerWarps];
    uint32_t own = 0;
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) {
      for_pieces(turn, [&](Piece<T>, uint32_t, const Values& v, int) {
        for_each<8>([&](int i) { own = max(own, magnitude(v[i])); });
      });
    }
    own = largest_of_lanes<32>(own);
    if (threadIdx.x % 32 == 0) maxima[threadIdx.x / 32] = own;
    __syncthreads();
    return largest_of_lanes<32>(maxima[threadIdx.x % kPackerWarps]);
  }

  // Calls `visit(piece, stage, values, how many exist)` for the thread's pieces of one stage, with
  // the loads of several in flight at once.
  template <class Visit>
  JAXRNN_DEVICE void for_pieces(int turn, Visit visit) const {
    constexpr int kAtOnce = !kReadsPackets ? 1 : kEach % 4 == 0 ? 4 : kEach % 2 == 0 ? 2 : kEach;
    const uint32_t stage = turn * kStagesAtOnce + threadIdx.x / kThreads;
    const auto piece = [](int n) {
      return Piece<T>::template of<false, kThreads>(threadIdx.x % kThreads, n);
    };
#pragma unroll 1
    for (int first = 0; first < kEach; first += kAtOnce) {
      Values values[kAtOnce];
      int existing[kAtOnce];
      for_each<kAtOnce>([&](int n) { existing[n] = load(piece(first + n), stage, values[n]); });
      for_each<kAtOnce>([&](int n) { visit(piece(first + n), stage, values[n], existing[n]); });
    }
  }

  JAXRNN_DEVICE int load(Piece<T> piece, uint32_t stage, Values& values) const {
    const bool wanted = slab_.template has<false>(piece, stage);
    if constexpr (kReadsPackets) {
      constexpr int kInPacket = kPacketBytes / sizeof(Real), kInWord = kInPacket / 4;
      const Packet* first = reinterpret_cast<const Packet*>(
          Slab<T>::lying(call_.arrays, group_) +
          (slab_.template offset<false>(piece) + stage * Slab<T>::kLyingStride));
      for_each<8 / kInPacket>([&](int n) {
        Packet packet = {};
        if (wanted) packet = first[n];
        for_each<kInPacket>([&](int i) {
          values[n * kInPacket + i] =
              from_bits<Real>(word_of(packet, i / kInWord) >> i % kInWord * 16);
        });
      });
      return 8 * wanted;
    } else {
      int existing = 0;
      for_each<8>([&](int i) {
        const Weight w = slab_.weight(piece, stage, i);
        const auto weight = find_weight<typename T::Cell, Real>(call_.arrays, T::hidden, group_,
                                                                w.from, w.gate, w.to);
        values[i] = from_bits<Real>(load_bits_if<Real>(wanted && weight.exists, weight.address));
        existing += wanted && weight.exists;
      });
      return existing;
    }
  }

  const TensorLaunch& call_;
  const uint32_t rank_ = blockIdx.x % T::blocks;
  const int64_t group_ = call_.first_new_group() + blockIdx.x / T::blocks;
  const Slab<T> slab_{rank_};
};

}  // namespace jaxrnn::gpu
