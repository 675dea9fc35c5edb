// The gate gradients times Rᵀ on the tensor cores, and the exchange of its partial sums.
#pragma once

#include "gpu/tensor/gate_gradients.cuh"

namespace jaxrnn::gpu {

// A box holds partial sums as [sender][row slot][unit], a word each.
template <class T, class Operand>
class BackwardProduct {
  static constexpr bool kPaired = T::layout().paired;
  static constexpr int kSquad = T::layout().squad, kChunkWarps = kWarps / T::layout().splits();
  static constexpr int kSteps = T::layout().depth_steps(), kChunks = T::layout().chunks_per_warp();
  static constexpr int kChunkStep = kSquad * kChunkWarps;  // from one of a warp's chunks to the next
  static constexpr int kSlotPackets = T::kUnits / 4;
  static constexpr int kSenderBytes = T::layout().row_slots(T::kRows) * kSlotPackets * kPacketBytes;
  // From L2, a warp's two rows are kWidth packets of kValues sums from each sender.
  static constexpr int kValues = kPaired ? 8 : 4, kWidth = 32 / kValues;
  using TeamLink = Link<T::kExchange, kChunks>;
  using Gradients = GateGradients<T, Operand>;
  using Sums = float[T::kRowBlocks][2][4];  // of one chunk: [row block][MMA tile]

 public:
  JAXRNN_DEVICE explicit BackwardProduct(const T& team)
      : team_(team),
        senders_(pinned(T::layout().senders(team.blocks))),
        link_(team.boxes(senders_ * T::layout().row_slots(team.rows) * kSlotPackets), route(team)),
        inbox_(link_.inbox(first_read(team))),
        chunks_(ceil_div(team.blocks * T::kUnits / kChunk - first_chunk(team), kChunkStep)),
        spare_rows_(pinned(team.rows - team.lane % 4 * 2)),
        lane_senders_(pinned(senders_ - team.lane / kWidth)),
        selector_(pinned(team.tile_row(0) % 2 ? 0x3244 : 0x1044)) {}

  // `meanwhile()` is scheduled among the MMAs. It cannot cross a branch, so shapes that have one
  // multiply all their chunks, even those past H, before they send any.
  template <class Meanwhile>
  JAXRNN_DEVICE void multiply(const Gradients& gradients, Turn turn, Meanwhile meanwhile) const {
    // A send holds up later reads of shared memory, so several chunks share one read.
    uint32_t held[kSteps][2 * T::kRowBlocks] = {};
    if constexpr (kChunks > 1) for_each<kSteps>([&](int step) { gradients.load(held[step], turn, step); });
    const auto product = [&](Sums& d, int chunk) {
      const auto operand = [&](uint32_t(&b)[2 * T::kRowBlocks], int step) {
        if (kChunks == 1) return gradients.load(b, turn, step);
        for_each<2 * T::kRowBlocks>([&](int i) { b[i] = held[step][i]; });
      };
      multiply_chunk(d, gradients, turn, operand, [&](int f) {
        f += chunk % kChunks * 2 * kSteps;
        return chunk < kChunks ? team_.weights[f] : team_.second_slab(f);
      });
    };
    if constexpr (T::kChoresInProduct) {
      Sums d[kChunks];
      meanwhile();
      for_each<kChunks>([&](int chunk) { product(d[chunk], chunk); });
      for_each<kChunks>([&](int chunk) { send(chunk < chunks_, d[chunk], chunk, turn); });
    } else {
#pragma unroll
      for (int chunk = 0; chunk < kChunks * (T::kGrid ? 2 : 1); ++chunk) {
        if (chunk >= chunks_) break;
        Sums d;
        product(d, chunk);
        send(true, d, chunk, turn);
      }
    }
  }

  JAXRNN_DEVICE void flush() const { link_.flush(); }
  JAXRNN_DEVICE void wait(Turn turn) const { link_.wait(turn); }

  // The sum for this thread's unit of one row, in a fixed order. The whole warp must call it.
  // In a grid, it is 0 unless `sent`, and `meanwhile()` runs while the first loads are in flight.
  template <class Meanwhile>
  JAXRNN_DEVICE float total(Turn turn, int element, bool sent, Meanwhile meanwhile) const {
    if constexpr (T::kGrid) {
      return total_from_l2(turn, sent, meanwhile);
    } else {
      constexpr int kMost = T::layout().senders(T::layout().slab_hidden() / T::kUnits);
      const uint32_t own = inbox_ + link_.offset(turn) + T::layout().row_slots(element * T::kRowStep) * T::kUnits * 4;
      const auto term = [&](int sender) {
        const auto word = load_shared<uint32_t>(own + sender * kSenderBytes);
        return __uint_as_float(kPaired ? __byte_perm(word, 0, selector_) : word);
      };
      if (kMost > 4 && senders_ <= 4) return tree_sum<std::min(kMost, 4)>(term);
      if (kMost > 8 && senders_ <= 8) return tree_sum<std::min(kMost, 8)>(term);
      return tree_sum<kMost>(term);
    }
  }

  JAXRNN_DEVICE void close() const { link_.close(); }

 private:
  static JAXRNN_DEVICE int first_chunk(const T& team) { return team.rank % kSquad + kSquad * (team.warp % kChunkWarps); }

  // The packed weights give a lane four neighbouring units, which make one packet.
  static JAXRNN_DEVICE Route route(const T& team) {
    const int unit = first_chunk(team) * kChunk + team.lane / 4 * 4;
    const int sender = team.rank / kSquad + team.warp / kChunkWarps;
    return {unit / T::kUnits, kChunkStep * kChunk / T::kUnits,
            sender * kSenderBytes / kPacketBytes + T::layout().row_slots(team.lane % 4 * 2) * kSlotPackets + unit % T::kUnits / 4};
  }

  static JAXRNN_DEVICE int first_read(const T& team) {
    if constexpr (T::kGrid) {
      // A tile's odd last row has no neighbour, so those lanes repeat its last packet.
      const int packet = min(team.warp * kWidth + team.lane % kWidth, T::layout().row_slots(team.rows) * kSlotPackets - 1);
      return team.lane / kWidth * kSenderBytes + packet * kPacketBytes;
    } else {
      return (team.tile_row(0) / (1 + kPaired) * T::kUnits + team.local_unit) * 4;
    }
  }

  // Each scale needs accumulators of its own, and a lone chunk of one row block gets two
  // sets anyway, since one would leave the tensor cores waiting on their own results.
  template <class Load, class Weights>
  JAXRNN_DEVICE void multiply_chunk(Sums& d, const Gradients& gradients, Turn turn, Load load, Weights weights) const {
    constexpr int kScales = T::kScaled ? T::layout().depth_units() / T::layout().scale_units() : 1;
    constexpr int kSets = T::kRowBlocks == 1 && kChunks == 1 && kSteps % 2 == 0 ? 2 : 1;
    constexpr int kParts = std::max(kScales, kSets), kPartSteps = kSteps / kParts;
#pragma unroll
    for (int first = 0; first < kParts; first += kSets) {
      float sets[kSets][T::kRowBlocks][2][4] = {};
#pragma unroll
      for (int i = 0; i < kSets * kPartSteps; ++i) {
        const int step = (first + i % kSets) * kPartSteps + i / kSets;
        uint32_t b[2 * T::kRowBlocks];
        load(b, step);
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          const Packet a = weights(step * 2 + m);
          for_each<T::kRowBlocks>([&](int n) { mma<Operand>(sets[i % kSets][n][m], a, b[2 * n], b[2 * n + 1]); });
        }
      }
      for_each<kSets * T::kRowBlocks * 2>([&](int i) {
        const int set = i / (T::kRowBlocks * 2), n = i / 2 % T::kRowBlocks, r = i % 2;
        float s = 1;
        if constexpr (T::kScaled) s = team_.weight_unscale * gradients.unscale(turn, n * 8 + r, (first + set) * kScales / kParts);
        for_each<4>([&](int u) {
          float& sum = d[n][u / 2][u % 2 * 2 + r];
          const float value = s * sets[set][n][u / 2][u % 2 * 2 + r];
          sum = first + set == 0 ? value : sum + value;
        });
      });
    }
  }

  JAXRNN_DEVICE void send(bool wanted, const Sums& d, int port, Turn turn) const {
#pragma unroll
    for (int row = 0; row < 8 * T::kRowBlocks; row += 8) {
      const auto& [low, high] = d[row / 8];
#pragma unroll
      for (int r = 0; r < (kPaired ? 1 : 2); ++r) {
        const Packet packet = kPaired ? Packet{pack_pair<Bfloat16>(low[0], low[1]), pack_pair<Bfloat16>(low[2], low[3]),
                                               pack_pair<Bfloat16>(high[0], high[1]), pack_pair<Bfloat16>(high[2], high[3])}
                                      : pack_floats(low[r], low[2 + r], high[r], high[2 + r]);
        link_.send_if(wanted && row + r < spare_rows_, port, turn, packet, T::layout().row_slots(row + r) * kSlotPackets);
      }
    }
  }

  // The lanes split the senders, and then trade halves of their sums until each holds one total.
  template <class Meanwhile>
  JAXRNN_DEVICE float total_from_l2(Turn turn, bool sent, Meanwhile meanwhile) const {
    constexpr int kLoads = kSquad > 1 ? 4 : T::kTiles > 1 ? 8 : 64 / kValues;
    float sums[kValues] = {};
    const auto add_senders = [&](int first, auto in_flight) {
      const auto own = inbox_ + (link_.offset(turn) + first * kSenderBytes);
      const int count = sent ? lane_senders_ - first : 0;
      const auto batch = places([=](int i) { return own + i * kValues * kSenderBytes; },
                                [=](int i) { return i * kValues < count; });
      Packet packets[kLoads] = {};
      request<TeamLink>(packets, batch);
      in_flight();
      TeamLink::settle(packets, turn.round, batch);
      for_each<kLoads * kValues>([&](int n) {
        const int i = n % kValues;
        const uint32_t word = word_of(link_.payload(packets[n / kValues]), i * 4 / kValues);
        sums[i] += __uint_as_float(!kPaired ? word : i % 2 ? word & 0xffff0000 : word << 16);
      });
    };
    add_senders(0, meanwhile);
#pragma unroll 1
    for (int first = kLoads * kValues; first < senders_; first += kLoads * kValues) add_senders(first, [] {});

    const int lane = team_.lane;
    for_each<kPaired ? 3 : 2>([&](int level) {
      const int half = kValues / 2 >> level;
      const bool upper = lane & (half * kWidth);
      for_each<kValues / 2>([&](int i) {
        if (i >= half) return;
        const float kept = upper ? sums[i + half] : sums[i], given = upper ? sums[i] : sums[i + half];
        sums[i] = kept + __shfl_xor_sync(kAllLanes, given, half * kWidth);
      });
    });
    const int row = lane / 16, quad = lane % 16 / 4, unit = lane % 4;
    return __shfl_sync(kAllLanes, sums[0], unit * 8 + row * 4 + quad);
  }

  const T& team_;
  const int senders_;
  const TeamLink link_;
  const typename TeamLink::Address inbox_;
  const int chunks_;        // that this warp computes
  const int spare_rows_;    // from this lane's first column of the MMA to the end of the tile
  const int lane_senders_;  // from this lane's first sender to the last
  const uint32_t selector_;  // widens this thread's row of a bfloat16 pair
};

}  // namespace jaxrnn::gpu
