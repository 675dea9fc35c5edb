// The way of a bulk shape's products to the cells: forward through shared memory to the block's
// own, and backward through L2 to those of the four members of its squad.
#pragma once

#include "gpu/tensor/bulk/link.cuh"

namespace jaxrnn::gpu {

// A packet is two units of one row, and then of the next row.
template <class T>
struct BulkSums {
  static constexpr int kWarpPackets = T::layout().warp_sums_packets();

  // Within one warp's results. The order within a line spreads both ends over the banks.
  static JAXRNN_DEVICE int packet(int row, int unit) {
    return row / 2 * 8 + (unit / 2 ^ row / 2 % 4 * 2);
  }

  // Forward, the turns of all tiles pass through one buffer, as if they were one tile's.
  static JAXRNN_DEVICE Turn merged(const T& team, Turn turn) {
    return {0, turn.round * team.tiles + turn.tile};
  }

  static JAXRNN_DEVICE GlobalMailboxes mailboxes(const T& team) {
    return {team.ring() + T::layout().sum_mailboxes_at(team.blocks, team.tiles),
            T::layout().sums_packets(), team.tiles, true};
  }
};

// Sends the product of a turn. The whole warpgroup must call it.
template <class T>
JAXRNN_DEVICE void send_sums(const T& team, Turn turn, const float (&d)[16], float unscale) {
  using Sums = BulkSums<T>;
  using Barriers = BulkBarriers<T>;
  const int member = team.rank % T::layout().squad,
            own = Sums::packet(team.lane % 4 * 2, team.lane / 4 * 2);
  const auto packet = [&](int set) {
    const float* v = d + 4 * set;
    return pack_floats(unscale * v[0], unscale * v[2], unscale * v[1], unscale * v[3]);
  };
  if constexpr (T::kBackward) {
    const GlobalMailboxes mailboxes = Sums::mailboxes(team);
    Packet* first =
        mailboxes.packets(team.rank - member + team.warp, turn) + member * Sums::kWarpPackets + own;
    for_each<4>([&](int set) {
      store_relaxed_if(8 * set < team.rows, first + 32 * set,
                       GlobalMailboxes::tagged(packet(set), turn.round));
    });
    Barriers::signal(team, Barriers::kSummed, turn);
  } else {
    const Turn merged = Sums::merged(team, turn);
    const uint32_t first =
        team.shared +
        (T::layout().buffers_at(team.tiles) + team.warp * Sums::kWarpPackets + own) * kPacketBytes;
    // A new barrier counts as having passed the rounds before the first.
    Barriers::await(team, Barriers::kRead, {0, merged.round - 1});
    for_each<4>([&](int set) { store_shared(first + 32 * set * kPacketBytes, packet(set)); });
    Barriers::signal(team, Barriers::kSummed, merged);
  }
}

template <class T>
class BulkProductReader {
  using Sums = BulkSums<T>;
  using Barriers = BulkBarriers<T>;

 public:
  JAXRNN_DEVICE explicit BulkProductReader(const T& team)
      : team_(team),
        first_(team.buffers(Sums::packet(team.tile_row, team.local_unit) * kPacketBytes +
                            team.tile_row % 2 * 8)) {}

  JAXRNN_DEVICE void await(Turn turn) const {
    Barriers::await(team_, Barriers::kSummed, Sums::merged(team_, turn));
  }

  JAXRNN_DEVICE void read(Turn turn, float (&product)[2][T::kGates]) const {
    const Turn merged = Sums::merged(team_, turn);
    for_each<T::kGates>([&](int k) {
      const uint2 pair = load_shared<uint2>(first_ + k * Sums::kWarpPackets * kPacketBytes);
      product[0][k] = __uint_as_float(pair.x), product[1][k] = __uint_as_float(pair.y);
    });
    Barriers::signal(team_, Barriers::kRead, merged);
  }

 private:
  const T& team_;
  const uint32_t first_;
};

// The threads of two rows each add two senders' packets, and then trade halves.
template <class T>
class BulkSumReceiver {
  using Sums = BulkSums<T>;

 public:
  JAXRNN_DEVICE explicit BulkSumReceiver(const T& team)
      : team_(team),
        inbox_(Sums::mailboxes(team), team.rank,
               (team.tile_row % 2 * 2 * Sums::kWarpPackets +
                Sums::packet(team.tile_row, team.local_unit)) *
                   kPacketBytes) {}

  // Asking early gains nothing: such polls only slow the operands down.
  JAXRNN_DEVICE void request(Turn) const {}

  // The whole warp must call it. The other senders finish at about the time that our own does.
  JAXRNN_DEVICE void total(Turn turn, float (&totals)[2]) const {
    BulkBarriers<T>::await(team_, BulkBarriers<T>::kSummed, turn);
    PendingPackets<2, Sums::kWarpPackets * kPacketBytes> batch = {};
    batch.request(inbox_.address(turn), 2);
    batch.settle(inbox_.address(turn), 2, turn.round);
    const auto sum = [&](int word) {
      return tree_sum<2>([&](int n) { return __uint_as_float(word_of(batch.payload(n), word)); });
    };
    const bool odd = team_.tile_row % 2;
    for_each<2>([&](int i) {
      const float kept = odd ? sum(2 + i) : sum(i), given = odd ? sum(i) : sum(2 + i);
      totals[i] = kept + __shfl_xor_sync(kAllLanes, given, T::kRowThreads);
    });
  }

 private:
  const T& team_;
  const GlobalInbox inbox_;
};

}  // namespace jaxrnn::gpu
