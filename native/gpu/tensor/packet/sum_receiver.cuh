// The way of the partial sums of dh from the blocks' backward products to the cells, in packets.
#pragma once

#include "gpu/tensor/packet/backward_product.cuh"

namespace jaxrnn::gpu {

// Adds every sender's share in a fixed order, so there are no atomics and the bits repeat.
template <class T>
class SumReceiver {
  using Mailbox = PartialSums<T>;
  static constexpr bool kPaired = Mailbox::kPaired;
  static constexpr int kSenderBytes = Mailbox::kSenderPackets * kPacketBytes;
  // From L2, a warp's two rows are kLanes packets of kValues sums from each sender.
  static constexpr int kValues = kPaired ? 8 : 4, kLanes = 32 / kValues;
  // Squads serve many tiles, whose sums have long been sent when their turn comes.
  static constexpr bool kEarly = T::layout().squad > 1;
  static constexpr int kSenders = T::layout().senders(T::blocks);
  static constexpr int kLoads =
                           ceil_div(std::min(T::layout().senders_at_once(), kSenders), kValues),
                       kStride = kValues * kSenderBytes;

 public:
  JAXRNN_DEVICE explicit SumReceiver(const T& team)
      : team_(team),
        inbox_(make_inbox(team, first_read(team))),
        lane_senders_(kSenders % kValues
                          ? pinned(T::template share<kSenders, kValues>(team.lane / kLanes))
                          : kSenders / kValues),
        selector_(pinned(team.tile_row % 2 ? 0x3244 : 0x1044)) {}

  // Starts the loads for `total`, where that is worth doing ahead.
  JAXRNN_DEVICE void request(Turn turn) {
    if constexpr (kEarly) fetch(inbox_.address(turn), 0, lane_senders_);
  }

  // Waits for this thread's units of the turn's product. The whole warp must call it.
  template <int kProduct = 0>
  JAXRNN_DEVICE void total(Turn turn, float (&totals)[T::kWidth]) {
    if constexpr (T::kGrid) {
      static_assert(T::kWidth == 1);
      totals[0] =
          total_from_l2<T::layout().senders(ProductShare<T, kProduct>::gate_blocks())>(turn);
    } else {
      total_from_shared(turn, totals);
    }
  }

  JAXRNN_DEVICE void rearm(Turn turn) const { inbox_.rearm(turn); }

 private:
  JAXRNN_DEVICE void total_from_shared(Turn turn, float (&totals)[T::kWidth]) const {
    const uint32_t own = inbox_.address(turn);
    if (T::kBlock) team_.meet_product(turn);
    inbox_.wait(turn);
    for_each<T::kWidth>([&](int i) {
      totals[i] = tree_sum<kSenders>([&](int sender) {
        const auto word = load_shared<uint32_t>(own + sender * kSenderBytes + i * T::kUnitStep * 4);
        return __uint_as_float(kPaired ? __byte_perm(word, 0, selector_) : word);
      });
    });
  }

  static JAXRNN_DEVICE int first_read(const T& team) {
    if (!T::kGrid) return (team.tile_row / (1 + kPaired) * T::kUnits + team.local_unit) * 4;
    // A tile's odd last row has no neighbour, so those lanes repeat its last packet.
    const int packets = T::layout().row_slots(team.rows) * Mailbox::kSlotPackets;
    return team.lane / kLanes * kSenderBytes +
           min(team.tile_row / 2 * kLanes + team.lane % kLanes, packets - 1) * kPacketBytes;
  }

  JAXRNN_DEVICE void fetch(const char* own, int first, int senders) {
    batch_ = {};
    batch_.request(own + first * kStride, senders - first);
  }

  // The lanes split the senders, and then trade halves of their sums until each holds one total.
  template <int kActive>
  JAXRNN_DEVICE float total_from_l2(Turn turn) {
    const int senders =
        kActive == kSenders ? lane_senders_ : T::template share<kActive, kValues>(lane_ / kLanes);
    float sums[kValues] = {};
    const char* own = inbox_.address(turn);
    const auto add = [&](int first) {
      batch_.settle(own + first * kStride, senders - first, turn.round);
      for_each<kValues>([&](int i) {
        const float sum = tree_sum<kLoads>([&](int n) {
          const uint32_t word = word_of(batch_.payload(n), i * 4 / kValues);
          return __uint_as_float(!kPaired ? word : i % 2 ? word & 0xffff0000 : word << 16);
        });
        sums[i] += sum;
      });
    };
    if (kEarly) add(0);
    // A poll that comes too early costs a whole further trip to L2. These cycles are an H100's
    // best.
    if (!kEarly && T::kRolesApart) pause(kPaired && T::kTiles == 1 ? 56 * team_.rows : 100);
#pragma unroll 1
    for (int first = kEarly ? kLoads : 0; first * kValues < kActive; first += kLoads) {
      fetch(own, first, senders);
      add(first);
    }
    const int lane = lane_;
    for_each<kPaired ? 3 : 2>([&](int level) {
      const int half = kValues / 2 >> level;
      const bool upper = lane & (half * kLanes);
      for_each<kValues / 2>([&](int i) {
        if (i >= half) return;
        const float kept = upper ? sums[i + half] : sums[i],
                    given = upper ? sums[i] : sums[i + half];
        sums[i] = kept + __shfl_xor_sync(kAllLanes, given, half * kLanes);
      });
    });
    const int row = lane / 16, quad = lane % 16 / 4, unit = lane % 4;
    return __shfl_sync(kAllLanes, sums[0], unit * 8 + row * 4 + quad);
  }

  const T& team_;
  const Inbox<T> inbox_;
  const int lane_ = pinned(team_.lane);
  const int lane_senders_;   // whose packets this lane reads from L2
  const uint32_t selector_;  // widens this thread's row of a bfloat16 pair
  PendingPackets<kLoads, kStride> batch_;
};

}  // namespace jaxrnn::gpu
