// The way of h from the forward cells to every block's product, in packets.
#pragma once

#include "gpu/tensor/link.cuh"
#include "gpu/tensor/packet/self_scaled.cuh"

namespace jaxrnn::gpu {

// Takes this block's part of a tile's h to every block's mailbox.
template <class T>
class StateSender {
  // In a cluster each warp of the crew sends 32 packets of the part, to every kPeerStep-th peer.
  static constexpr int kPartPackets = T::layout().part_packets(),
                       kPieces = ceil_div(kPartPackets, 32);
  static constexpr int kPeerStep = T::kCrewThreads / 32 / kPieces;
  static constexpr int kPorts = T::kCluster ? ceil_div(T::blocks, kPeerStep) : 1;

 public:
  JAXRNN_DEVICE explicit StateSender(const T& team)
      : team_(team),
        outbox_(make_outbox<kPorts>(team, {team.rank + first_peer(team), kPeerStep,
                                           T::kCluster ? team.rank * kPartPackets + sent(team)
                                                       : packet(team.tile_row, team.unit)})),
        receivers_(pinned(receivers(team))),
        own_(team.at(T::kBlock ? T::layout().mailboxes_at() : T::layout().staging_at(),
                     byte(team.tile_row, team.local_unit))),
        outgoing_(team.staging(sent(team) * kPacketBytes)) {}

  // Takes this thread's units. The whole warp must call it.
  JAXRNN_DEVICE void put(Turn turn, const float (&h)[T::kWidth]) const {
    using Operand = typename T::Operand;
    uint32_t halves[T::kWidth];
    if constexpr (T::kSelfScaled) {
      scale_own(team_, h, halves);
    } else {
      for_each<T::kWidth>([&](int i) { halves[i] = pack_pair<Operand>(h[i], 0); });
    }
    if constexpr (T::kGrid) {
      static_assert(T::kWidth == 1);
      const uint32_t pair = T::kSelfScaled
                                ? halves[0] | __shfl_down_sync(kAllLanes, halves[0], 1) << 16
                                : pack_pair<Operand>(h[0], __shfl_down_sync(kAllLanes, h[0], 1));
      const auto from = [&](int lanes) { return __shfl_down_sync(kAllLanes, pair, lanes); };
      outbox_.send_if(receivers_, 0, turn, {pair, from(2), from(4), from(6)});
    } else {
      const uint32_t offset =
          T::kBlock ? turn.slot() * SharedMailboxes<T>::kMailboxBytes : staged(turn);
      for_each<T::kWidth>([&](int i) {
        store_shared(own_ + offset + byte(0, i * T::kUnitStep), static_cast<uint16_t>(halves[i]));
      });
    }
  }

  // Ends the turn's puts. One long store to each peer costs far less than a short one a row.
  JAXRNN_DEVICE void publish(Turn turn) const {
    const bool wanted = turn.round != team_.rounds;
    if constexpr (T::kCluster) {
      team_.sync_crew();
      const Packet packet = load_shared<Packet>(outgoing_ + staged(turn));
      for_each<kPorts>([&](int port) {
        outbox_.send_if(wanted && port * kPeerStep < receivers_, port, turn, packet);
      });
    } else if constexpr (T::kTiles == 1) {
      if (wanted) team_.meet_product(turn);
    }
  }

 private:
  static JAXRNN_DEVICE int packet(int row, int unit) {
    return (unit / kChunk * T::kRows + row) * 4 + unit % kChunk / 8;
  }
  static JAXRNN_DEVICE int byte(int row, int unit) {
    return packet(row, unit) * kPacketBytes + unit % 8 * 2;
  }
  static JAXRNN_DEVICE uint32_t staged(Turn turn) {
    return turn.tile * kPartPackets * kPacketBytes;
  }

  // The packet of the part that this lane sends, and to whom first, counted from its own block.
  static JAXRNN_DEVICE int sent(const T& team) { return team.warp % kPieces * 32 + team.lane; }
  static JAXRNN_DEVICE int first_peer(const T& team) { return team.warp / kPieces % kPeerStep; }

  // How many blocks, from its first peer on, take this lane's packet.
  static JAXRNN_DEVICE int receivers(const T& team) {
    if (T::kGrid) return team.lane % 8 == 0 && team.tile_row < team.rows;
    return team.lane / 4 % T::kRows < team.rows ? team.blocks - first_peer(team) : 0;
  }

  const T& team_;
  const Outbox<T, kPorts> outbox_;
  const int receivers_;
  const uint32_t own_, outgoing_;
};

}  // namespace jaxrnn::gpu
