// h·R on the tensor cores, and the exchange of h that feeds it.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// The weights are the MMA's A, and a tile's rows its N. A box holds h as [chunk][row][4 packets].
// A lane's packet is its B operand for two MMA steps as it stands, since the packed weights follow
// the same order of units. The results pass through shared memory as [depth warp][row][unit], one
// packet of gates each.
template <class T, class Operand>
class ForwardProduct {
  static constexpr int kUnitWarps = T::layout().unit_warps(), kDepthWarps = T::layout().depth_warps();
  static constexpr int kPitch = T::layout().sums_pitch() * kPacketBytes;
  static constexpr int kChunks = 4;  // for each warp and slab
  static constexpr int kChunkBytes = T::kRows * 4 * kPacketBytes;
  static constexpr bool kCluster = T::kExchange == Exchange::kCluster;
  static constexpr int kOwnChunks = ceil_div(T::kUnits, kChunk), kPeerStep = kWarps / kOwnChunks;
  static constexpr int kPorts = kCluster ? ceil_div(T::layout().slab_hidden() / T::kUnits, kPeerStep) : 1;
  using TeamLink = Link<T::kExchange, kPorts>;

 public:
  JAXRNN_DEVICE explicit ForwardProduct(const T& team)
      : team_(team),
        link_(team.boxes((team.blocks - 1) * T::kUnits / 8 * team.rows), route(team)),
        chunks_(ceil_div(ceil_div(team.hidden, kChunk) - team.warp / kUnitWarps, kDepthWarps)),
        spare_rows_(pinned(team.rows - team.lane % 4 * 2)),
        receivers_(pinned(T::kGrid ? team.lane % 8 == 0 && team.in_tile(0) : team.lane / 4 < team.rows ? team.blocks - 1 - team.warp / kOwnChunks : 0)),
        results_(team.scratch((team.warp / kUnitWarps * T::kRows + team.lane % 4 * 2) * kPitch +
                              (team.warp % kUnitWarps * 16 + team.lane / 4) * kPacketBytes)),
        sums_(team.scratch(team.tile_row(0) * kPitch + team.local_unit * kPacketBytes)) {
    // Columns of the MMA beyond the tile's rows repeat its last row, and their results are dropped.
#pragma unroll
    for (int n = 0; n < T::kRowBlocks; ++n) {
      const int row = min(n * 8 + team.lane / 4, team.rows - 1);
      inbox_[n] = link_.inbox(team.warp / kUnitWarps * kChunkBytes + (row * 4 + team.lane % 4) * kPacketBytes);
    }
    if constexpr (!T::kGrid) own_ = link_.inbox(own_packet(team) * kPacketBytes + team.lane % 8 * 2);
    if constexpr (kCluster) outgoing_ = link_.inbox(route(team).index * kPacketBytes);
  }

  // Hands over this thread's unit of one row of h. The whole warp must call it.
  JAXRNN_DEVICE void put(Turn turn, int element, float h) const {
    if constexpr (T::kGrid) {
      const uint32_t pair = pack_pair<Operand>(h, __shfl_down_sync(kAllLanes, h, 1));
      const Packet packet{pair, __shfl_down_sync(kAllLanes, pair, 2), __shfl_down_sync(kAllLanes, pair, 4), __shfl_down_sync(kAllLanes, pair, 6)};
      link_.send_if(receivers_, 0, turn, packet, 0);
    } else {
      store_shared(own_ + link_.offset(turn) + element * T::kRowStep * 4 * kPacketBytes, static_cast<uint16_t>(pack_pair<Operand>(h, 0)));
    }
  }

  // Ends the turn's puts. In a cluster, each warp then copies the block's part to a peer or two:
  // one long store to each is much cheaper than a short one for every row.
  JAXRNN_DEVICE void publish(Turn turn, bool wanted) const {
#if VARIANT == 2
    if constexpr (kCluster) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    if constexpr (!T::kGrid) __syncthreads();
    if constexpr (kCluster) {
#if VARIANT == 2
      for_each<kPorts>([&](int port) { if (wanted && team_.lane == 0 && port * kPeerStep < receivers_) link_.bulk(port, turn, outgoing_ + link_.offset(turn), team_.rows * 64); });
#else
      const Packet packet = load_shared<Packet>(outgoing_ + link_.offset(turn));
      for_each<kPorts>([&](int port) { link_.send_if(wanted && port * kPeerStep < receivers_, port, turn, packet, 0); });
#endif
    }
  }

  // Starts to load a tile's h from L2, to hide the trip behind other work.
  JAXRNN_DEVICE void prefetch(Turn turn) {
    if constexpr (T::kGrid) request<TeamLink>(state_, locate(turn, 0));
  }

  // `meanwhile()` is scheduled among the MMAs, and `then()` once the tile's h is no longer needed.
  template <class Meanwhile, class Then>
  JAXRNN_DEVICE void multiply(Turn turn, Meanwhile meanwhile, Then then) {
    float d[T::kRowBlocks][4][4] = {};  // [row block][gate]
    link_.wait(turn);
    if constexpr (!T::kGrid) request<TeamLink>(state_, locate(turn, 0));
    TeamLink::settle(state_, turn.round, locate(turn, 0));
    const auto in_registers = [&](int f) { return team_.weights[f]; };
    if (!T::kGrid || chunks_ <= kChunks) {
      meanwhile();
      accumulate<false>(d, 0, in_registers, [](int) {});
    } else {
      const auto second = locate(turn, 1);
      meanwhile();
      accumulate<true>(d, 0, in_registers, [&](int i) { TeamLink::read_if(second.wanted(i), state_[i] = {}, second.at(i)); });
      TeamLink::settle(state_, turn.round, second);
      accumulate<false>(d, 1, [&](int f) { return team_.second_slab(f); }, [](int) {});
    }
    then();
    store(d, results_ + half(turn));
  }

  // After a barrier: this thread's unit of the product, added up in a fixed order.
  JAXRNN_DEVICE void total(Turn turn, int element, float (&product)[T::kGates]) const {
    Packet parts[kDepthWarps];
#pragma unroll
    for (int w = 0; w < kDepthWarps; ++w) {
      parts[w] = load_shared<Packet>(sums_ + half(turn) + (w * T::kRows + element * T::kRowStep) * kPitch);
    }
#pragma unroll
    for (int k = 0; k < T::kGates; ++k) {
      product[k] = tree_sum<kDepthWarps>([&](int w) { return __uint_as_float(word_of(parts[w], k)); });
    }
  }

  JAXRNN_DEVICE void close() const { link_.close(); }

 private:
  static JAXRNN_DEVICE int own_packet(const T& team) {
    return (team.unit / kChunk * T::kRows + team.tile_row(0)) * 4 + team.unit % kChunk / 8;
  }

  static JAXRNN_DEVICE Route route(const T& team) {
    if constexpr (!kCluster) return {0, 0, own_packet(team)};
    return {team.rank + 1 + team.warp / kOwnChunks, kPeerStep,
            (team.rank * kOwnChunks + team.warp % kOwnChunks) * T::kRows * 4 + team.lane};
  }

  // Turns alternate between the halves, since a fast warp may store the next turn's results while
  // a slow one still reads these.
  static JAXRNN_DEVICE uint32_t half(Turn turn) { return T::half(T::kTiles > 1 ? turn.tile : turn.round); }

  // Packet i is row block i % kRowBlocks of the warp's chunk i / kRowBlocks.
  JAXRNN_DEVICE auto locate(Turn turn, int slab) const {
    return places(
        [=](int i) {
          return inbox_[i % T::kRowBlocks] + link_.offset(turn) + (slab * kChunks + i / T::kRowBlocks) * kDepthWarps * kChunkBytes;
        },
        [=](int i) { return slab * kChunks + i / T::kRowBlocks < chunks_; });
  }

  // `used(i)` runs after the last use of packet i.
  template <bool kFull, class Weights, class Used>
  JAXRNN_DEVICE void accumulate(float (&d)[T::kRowBlocks][4][4], int slab, Weights weights, Used used) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      // Chunks past H have zero weights. Skipping one costs a branch, which chores cannot cross.
      const bool skippable = slab > 0 || (T::kChoresInProduct ? T::kGrid && chunk == 2 : chunk > 0);
      if (!kFull && skippable && slab * kChunks + chunk >= chunks_) break;
#pragma unroll
      for (int f = 0; f < 2 * T::kGates; ++f) {
        const Packet a = weights(chunk * 2 * T::kGates + f);
        const bool late = f >= T::kGates;
#pragma unroll
        for (int n = 0; n < T::kRowBlocks; ++n) {
          const Packet b = link_.payload(state_[chunk * T::kRowBlocks + n]);
          mma<Operand>(d[n][f % T::kGates], a, late ? b.z : b.x, late ? b.w : b.y);
        }
      }
#pragma unroll
      for (int n = 0; n < T::kRowBlocks; ++n) used(chunk * T::kRowBlocks + n);
    }
  }

  JAXRNN_DEVICE void store(const float (&d)[T::kRowBlocks][4][4], uint32_t address) const {
    const float s = T::kScaled ? team_.weight_unscale : 1.f;
#pragma unroll
    for (int n = 0; n < T::kRowBlocks; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = n * 8 + i % 2;
        if (row < spare_rows_) {
          store_shared(address + row * kPitch + i / 2 * 8 * kPacketBytes,
                       pack_floats(s * d[n][0][i], s * d[n][1][i], s * d[n][2][i], s * d[n][3][i]));
        }
      }
    }
  }

  const T& team_;
  const TeamLink link_;
  const int chunks_;      // that this warp multiplies
  const int spare_rows_;  // from this lane's first column of the MMA to the end of the tile
  const int receivers_;   // from this lane's first peer to the end of the team
  const uint32_t results_, sums_;
  uint32_t own_, outgoing_;
  typename TeamLink::Address inbox_[T::kRowBlocks];
  Packet state_[kChunks * T::kRowBlocks] = {};
};

}  // namespace jaxrnn::gpu
