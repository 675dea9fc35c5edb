// The way of a bulk shape's products to the cells: forward through shared memory to the block's
// own, and backward through L2 to those of the four members of its squad.
#pragma once

#include "gpu/tensor/bulk_link.cuh"

namespace jaxrnn::gpu {

// A packet is two units of one row, and then of the next row.
template <class T>
struct BulkSums {
  static constexpr int kWarpPackets = T::layout().warp_sums_packets();

  // Within one warp's results. The order within a line spreads both ends over the banks.
  static JAXRNN_DEVICE int packet(int row, int unit) {
    return row / 2 * 8 + (unit / 2 ^ row / 2 % 4 * 2);
  }

  // Forward, turns alternate between two buffers, as in `ForwardSums`.
  static JAXRNN_DEVICE uint32_t offset(const T& team, Turn turn) {
    return (turn.round * team.tiles + turn.tile) % 2 * T::layout().sums_packets() * kPacketBytes;
  }
  static JAXRNN_DEVICE GlobalBoxes boxes(const T& team) {
    return {team.ring() + T::layout().sum_boxes_at(team.blocks, team.tiles),
            T::layout().sums_packets(), team.tiles, true};
  }
};

// Sends the product of a turn. The whole warpgroup must call it.
template <class T>
JAXRNN_DEVICE void send_sums(const T& team, Turn turn, const float (&d)[16], float unscale) {
  using Sums = BulkSums<T>;
  const int member = team.rank % T::layout().squad,
            own = Sums::packet(team.lane % 4 * 2, team.lane / 4 * 2);
  const auto packet = [&](int set) {
    const float* v = d + 4 * set;
    return pack_floats(unscale * v[0], unscale * v[2], unscale * v[1], unscale * v[3]);
  };
  if constexpr (T::kBackward) {
    const GlobalBoxes boxes = Sums::boxes(team);
    Packet* first =
        boxes.packets(team.rank - member + team.warp, turn) + member * Sums::kWarpPackets + own;
    for_each<4>([&](int set) {
      store_relaxed_if(8 * set < team.rows, first + 32 * set,
                       GlobalBoxes::tagged(packet(set), turn.round));
    });
    BulkBarriers<T>::arrive(team, BulkBarriers<T>::summed(team, turn.slot()));
  } else {
    const uint32_t first =
        team.shared + Sums::offset(team, turn) +
        (T::layout().buffers_at(team.tiles) + team.warp * Sums::kWarpPackets + own) * kPacketBytes;
    for_each<4>([&](int set) { store_shared(first + 32 * set * kPacketBytes, packet(set)); });
    team.meet_cells(turn);
  }
}

template <class T>
class BulkProductReader {
  using Sums = BulkSums<T>;

 public:
  JAXRNN_DEVICE explicit BulkProductReader(const T& team)
      : first_(team.buffers(Sums::packet(team.tile_row, team.local_unit) * kPacketBytes +
                            team.tile_row % 2 * 8)) {}

  JAXRNN_DEVICE uint32_t address(const T& team, Turn turn) const {
    return first_ + Sums::offset(team, turn);
  }

  static JAXRNN_DEVICE void read(uint32_t address, float (&product)[2][T::kGates]) {
    for_each<T::kGates>([&](int k) {
      const uint2 pair = load_shared<uint2>(address + k * Sums::kWarpPackets * kPacketBytes);
      product[0][k] = __uint_as_float(pair.x), product[1][k] = __uint_as_float(pair.y);
    });
  }

 private:
  const uint32_t first_;
};

// The threads of two rows each add two senders' packets, and then trade halves.
template <class T>
class BulkSumReceiver {
  using Sums = BulkSums<T>;

 public:
  JAXRNN_DEVICE explicit BulkSumReceiver(const T& team)
      : team_(team),
        inbox_(Sums::boxes(team), team.rank,
               (team.tile_row % 2 * 2 * Sums::kWarpPackets +
                Sums::packet(team.tile_row, team.local_unit)) *
                   kPacketBytes) {}

  static constexpr bool kTurnAhead = true;

  JAXRNN_DEVICE void request(Turn turn) { early_.request(inbox_.address(turn), 2); }

  // The whole warp must call these two.
  JAXRNN_DEVICE float2 collect(Turn turn) {
    complete_ = early_.complete(2, turn.round);
    return sums_ = add(early_);
  }

  JAXRNN_DEVICE void total(Turn turn, float (&totals)[2]) {
    if (!complete_) {
      // Polls would slow the operands down, so they start once our own product has sent.
      await_barrier(BulkBarriers<T>::summed(team_, turn.slot()), turn.round / 2 % 2);
      Senders late = {};
      late.request(inbox_.address(turn), 2);
      late.settle(inbox_.address(turn), 2, turn.round);
      sums_ = add(late);
    }
    totals[0] = sums_.x, totals[1] = sums_.y;
  }

 private:
  using Senders = Batch<2, Sums::kWarpPackets * kPacketBytes>;

  JAXRNN_DEVICE float2 add(const Senders& batch) const {
    const bool odd = team_.tile_row % 2;
    const auto sum = [&](int word) {
      return tree_sum<2>([&](int n) { return __uint_as_float(word_of(batch.payload(n), word)); });
    };
    const auto unit = [&](int i) {
      return (odd ? sum(2 + i) : sum(i)) +
             __shfl_xor_sync(kAllLanes, odd ? sum(i) : sum(2 + i), T::kRowThreads);
    };
    return {unit(0), unit(1)};
  }

  const T& team_;
  const GlobalInbox inbox_;
  Senders early_ = {};
  float2 sums_;
  bool complete_;
};

}  // namespace jaxrnn::gpu
