// The backward product: multiplies gate gradients by Rᵀ into partial sums of dh for every unit, and
// sends each to the block that owns it.
#pragma once

#include "gpu/tensor/packet/gate_gradients.cuh"
#include "gpu/tensor/product_share.cuh"
#include "gpu/tensor/weights.cuh"

namespace jaxrnn::gpu {

// A mailbox holds partial sums as [sender][row slot][unit], a word each.
template <class T>
struct PartialSums {
  static constexpr bool kPaired = T::layout().paired;
  static constexpr int kSlotPackets = T::kUnits / 4;
  static constexpr int kSenderPackets = T::layout().row_slots(T::kRows) * kSlotPackets;
};

template <class T>
class BackwardProduct {
  using Mailbox = PartialSums<T>;
  using Sums = float[2][4];  // of one chunk: [MMA tile]
  static constexpr int kSquad = T::layout().squad, kChunkWarps = kWarps / T::layout().splits();
  static constexpr int kChunks = T::layout().chunks_per_warp();
  static constexpr int kAllChunks = T::blocks * T::kUnits / kChunk;
  static constexpr int kChunkStep = T::layout().chunk_step(),
                       kPorts = ceil_div(kAllChunks, kChunkStep);

  template <int kProduct>
  struct Part : ProductShare<T, kProduct> {
    using Share = ProductShare<T, kProduct>;
    static constexpr int kSteps = T::layout().depth_steps(Share::kGates);
    static constexpr int kFirstFragment = T::layout().fragments_before(kProduct, T::blocks);
    static constexpr int kSentChunks = Share::operand_blocks() * T::kUnits / kChunk;
    // The most chunks that a warp has weights for, and that it sends.
    static constexpr int kHeld = T::layout().warp_chunks(kProduct, T::blocks),
                         kSent = ceil_div(kSentChunks, kChunkStep);
  };

 public:
  JAXRNN_DEVICE explicit BackwardProduct(const T& team)
      : team_(team),
        gradients_(team),
        outbox_(make_outbox<kPorts>(team, route(team))),
        chunks_(own_chunks<kAllChunks>(team)),
        spare_rows_(pinned(team.rows - team.lane % 4 * 2)),
        weights_(team) {}

  JAXRNN_DEVICE void run(Turn turn, int phase) {
    gradients_.acquire(turn);
    with_product<T>(phase, [&](auto product) {
      using P = Part<decltype(product)::value>;
      if (P::has_gates(team_)) send_sums<P>(turn);
    });
    if (T::kBlock) team_.meet_cells(turn);
  }

 private:
  template <class P>
  JAXRNN_DEVICE void send_sums(Turn turn) const {
    const int chunks = P::kSentChunks == kAllChunks ? chunks_ : own_chunks<P::kSentChunks>(team_);
    // A send holds up later reads of shared memory, so several chunks share one read.
    uint32_t b[P::kSteps][2] = {};
    if (kChunks > 1)
      for_each<P::kSteps>([&](int step) { gradients_.load(b[step], step, P::kGates); });
    const auto compute = [&](int chunk) {
      Sums d = {};
      if (chunk < P::kHeld) multiply<P>(d, chunk, b);
      send(d, chunk, turn);
    };
    // For the same reason, half the warps take the second panel first. All do if it is full and
    // their sums are short.
    constexpr bool kAll = Mailbox::kPaired && kAllChunks == kPorts * kWarps;
    if (T::kCluster && T::kPhases == 1 && kPorts > kChunks && chunks == kPorts &&
        (kAll || team_.warp >= kWarps / 2)) {
      for_each<kPorts>([&](int i) { compute(kPorts - 1 - i); });
    } else {
#pragma unroll
      for (int chunk = 0; chunk < P::kSent && chunk < chunks; ++chunk) compute(chunk);
    }
  }

  static JAXRNN_DEVICE int first_chunk(const T& team) {
    return team.rank % kSquad + kSquad * (team.warp % kChunkWarps);
  }

  // A grid hides the count. Were it known, its chunks would be interleaved, and spill.
  template <int kCount>
  static JAXRNN_DEVICE int own_chunks(const T& team) {
    const int count = T::template share<kCount, kChunkStep>(first_chunk(team));
    return T::kGrid ? __shfl_sync(kAllLanes, count + team.opaque_zero(), 0) : count;
  }

  // The packed weights give a lane four neighbouring units, which make one packet.
  static JAXRNN_DEVICE Route route(const T& team) {
    const int unit = first_chunk(team) * kChunk + team.lane / 4 * 4;
    const int sender = team.rank / kSquad * T::layout().splits() + team.warp / kChunkWarps,
              slot = T::layout().row_slots(team.lane % 4 * 2);
    return {unit / T::kUnits, kChunkStep * kChunk / T::kUnits,
            sender * Mailbox::kSenderPackets + slot * Mailbox::kSlotPackets + unit % T::kUnits / 4};
  }

  // The depth is cut into parts with accumulators of their own: one for each scale, and two at
  // least in a long chain, which would leave the tensor cores waiting on their own results.
  template <class P>
  JAXRNN_DEVICE void multiply(Sums& d, int chunk, uint32_t (&b)[P::kSteps][2]) const {
    constexpr int kScales = T::kScaled ? T::layout().depth_units() / T::layout().scale_units() : 1;
    constexpr bool kLone = kChunks == 1 || (T::kDirect && T::kScaled);
    constexpr int kSets = kLone && kScales <= 2 ? 2 : 1;
    constexpr int kParts = std::max(kScales, kSets), kPartSteps = P::kSteps / kParts;
    for_each<kParts / kSets>([&](int pass) {
      Sums sets[kSets] = {};
      for_each<kSets * kPartSteps>([&](int i) {
        const int step = (pass * kSets + i % kSets) * kPartSteps + i / kSets;
        if (kChunks == 1) gradients_.load(b[step], step, P::kGates);
        for_each<2>([&](int m) {
          mma<typename T::Operand>(sets[i % kSets][m],
                                   weights_[P::kFirstFragment + (chunk * P::kSteps + step) * 2 + m],
                                   b[step][0], b[step][1]);
        });
      });
      for_each<kSets * 2>([&](int i) {
        const int part = pass * kSets + i / 2, row = i % 2;
        const float s = T::kScaled
                            ? weights_.unscale() * gradients_.unscale(row, part * kScales / kParts)
                            : 1.f;
        for_each<4>([&](int unit) {
          float& sum = d[unit / 2][unit % 2 * 2 + row];
          const float value = s * sets[i / 2][unit / 2][unit % 2 * 2 + row];
          sum = part == 0 ? value : sum + value;
        });
      });
    });
  }

  JAXRNN_DEVICE void send(const Sums& d, int port, Turn turn) const {
    if constexpr (Mailbox::kPaired) {
      const auto word = [&](int unit) {
        return pack_pair<Bfloat16>(d[unit / 2][unit % 2 * 2], d[unit / 2][unit % 2 * 2 + 1]);
      };
      outbox_.send_if(spare_rows_ > 0, port, turn, {word(0), word(1), word(2), word(3)});
    } else {
      for_each<2>([&](int row) {
        outbox_.send_if(spare_rows_ > row, port, turn,
                        pack_floats(d[0][row], d[0][2 + row], d[1][row], d[1][2 + row]),
                        row * Mailbox::kSlotPackets);
      });
    }
  }

  const T& team_;
  GradientReader<T> gradients_;
  const Outbox<T, kPorts> outbox_;
  const int chunks_;      // of all H, that this warp computes
  const int spare_rows_;  // from this lane's first column of the MMA to the end of the tile
  const HeldWeights<T> weights_;
};

}  // namespace jaxrnn::gpu
