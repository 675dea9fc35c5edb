// The product of a warp that gathers the whole operand, and keeps its sums for its own cells.
//
// The weights are the MMA's A. A mailbox holds [MMA step][eight of its depth][half][row], a packet
// each, where a part of 16 units is one step for each number that a cell gives.
#pragma once

#include "gpu/tensor/direct/place.cuh"
#include "gpu/tensor/link.cuh"
#include "gpu/tensor/weights.cuh"

namespace jaxrnn::gpu {

template <class T>
class Gather {
  using Own = OwnCells<T>;
  using Mailboxes = SharedMailboxes<T>;
  using Operand = typename T::Operand;
  static constexpr int kWidth = T::kWidth, kRows = T::kRows, kGiven = T::layout().given(),
                       kTaken = T::layout().taken();
  static constexpr int kParts = T::layout().parts(), kHalves = T::layout().halves(),
                       kTiles = T::layout().mma_tiles();
  static constexpr bool kPartScales = T::layout().part_scales();
  static constexpr int kScaleBytes = T::layout().scale_packets() * kPacketBytes;
  // Enough sets of sums that no MMA waits for the one before.
  static constexpr int kSets = kPartScales ? kParts : std::max(4 / kTiles, int{kHalves});
  // In a cluster, each lane sends one row of its warp's units to every kPeerStep-th block.
  static constexpr int kPeerStep = 32 / kRows,
                       kPorts = T::kCluster ? ceil_div(T::blocks, kPeerStep) : 1;
  static constexpr int kStores = kGiven == 4 ? 1 : kGiven;  // of a cell

 public:
  JAXRNN_DEVICE explicit Gather(const T& team)
      : team_(team),
        inbox_(team, (team.lane / 8 * kHalves + team.lane % kHalves) * kRows * kPacketBytes +
                         Own::row_of_column(team.lane % 8) * kPacketBytes),
        outbox_(team, {team.rank + team.lane / kRows, kPeerStep,
                       packet(team.rank * T::kUnits + Own::first_unit(team), team.lane % kRows)}),
        receivers_(pinned(team.lane % kRows < team.rows ? T::blocks - team.lane / kRows : 0)),
        outgoing_(team.staging((team.warp * kRows + team.lane % kRows) * kPacketBytes)),
        scales_(team.buffers(Own::row(team, 0) * kWarps * sizeof(float))),
        weights_(team) {
    for_each<kWidth * kStores>([&](int n) {
      const int row = Own::row(team, n / kStores),
                depth = Own::local_unit(team, n / kStores) * kGiven + n % kStores;
      own_[n] = T::kCluster
                    ? team.staging((team.warp * kRows + row) * kPacketBytes + depth % 8 * 2)
                    : team.at(T::layout().mailboxes_at() + packet(depth, row), depth % 8 * 2);
    });
  }

  JAXRNN_DEVICE void give(Turn turn, const float (&given)[kWidth][kGiven]) const {
    const float s = kPartScales ? scale(turn, given[0]) : 1;
    const uint32_t offset =
        T::kCluster ? turn.tile * kStagedBytes : turn.slot() * Mailboxes::kMailboxBytes;
    if (T::kCluster) __syncwarp();  // the last packets have been read
    for_each<kWidth * kStores>([&](int n) {
      const int i = n / kStores;
      const auto pair = [&](int k) {
        return pack_pair<Operand>(s * given[i][k],
                                  kGiven == 4 ? s * given[i][(k + 1) % kGiven] : 0);
      };
      if constexpr (kGiven == 4) {
        store_shared(own_[n] + offset, uint2{pair(0), pair(2)});
      } else {
        store_shared(own_[n] + offset, static_cast<uint16_t>(pair(n % kStores)));
      }
    });
    if constexpr (T::kCluster) {
      __syncwarp();
      const Packet packet = load_shared<Packet>(outgoing_ + offset);
      for_each<kPorts>(
          [&](int port) { outbox_.send_if(port * kPeerStep < receivers_, port, turn, packet); });
    }
  }

  // `meanwhile` runs where it delays least: while the operand travels, or in a lone block while
  // another warp has the tensor cores.
  template <class Meanwhile>
  JAXRNN_DEVICE void take(Turn turn, float (&taken)[kWidth][kTaken], Meanwhile meanwhile) const {
    constexpr int kSteps = ceil_div(kParts, kHalves) * kGiven,
                  kPause = T::kCluster ? -1 : kSteps / 4;
    if (kPause < 0) meanwhile();
    T::kCluster ? inbox_.wait(turn) : team_.meet_cells(turn);
    const uint32_t address = inbox_.address(turn);
    float d[kSets][kTiles][4] = {};
    Packet b[ceil_div(kSteps, 2)];
    const auto load = [&](int n) {
      if (2 * n < kSteps)
        b[n] = load_four_matrices<false>(address + n * 4 * kHalves * kRows * kPacketBytes);
    };
    load(0);
    for_each<kSteps>([&](int step) {
      if (step % 2 == 0) load(step / 2 + 1);
      if (step == kPause) meanwhile();
      for_each<kHalves * kTiles>([&](int n) {
        const int part = step / kGiven * kHalves + n / kTiles, tile = n % kTiles;
        if (part >= kParts) return;
        const Packet& own = b[step / 2];
        const int set = kPartScales ? part : (step * kHalves + n / kTiles) % kSets;
        mma<Operand>(d[set][tile], weights_[(part * kGiven + step % kGiven) * kTiles + tile],
                     step % 2 ? own.z : own.x, step % 2 ? own.w : own.y);
      });
    });
    for_each<kWidth>([&](int i) { add_up(turn, d, i, taken[i]); });
  }

  JAXRNN_DEVICE void rearm(Turn turn) const { inbox_.rearm(turn); }

  // What the sums are still to be multiplied by.
  JAXRNN_DEVICE float unscale() const { return weights_.unscale(); }

 private:
  static constexpr int kStagedBytes = T::layout().part_packets() * kPacketBytes;

  // Which packet of a mailbox holds one row at that depth.
  static JAXRNN_DEVICE int packet(int depth, int row) {
    const int part = depth / (kPartUnits * kGiven), eighth = depth % (kPartUnits * kGiven) / 8;
    return ((part / kHalves * 2 * kGiven + eighth) * kHalves + part % kHalves) * kRows + row;
  }

  // That of this warp's part of the thread's row. It leaves its inverse for the products.
  JAXRNN_DEVICE float scale(Turn turn, const float (&given)[kGiven]) const {
    uint32_t largest = 0;
    for_each<kGiven>([&](int k) { largest = max(largest, magnitude(given[k])); });
    const Scale s(largest_of_half(largest, team_.lane % 2));
    if (team_.lane < kRows) store_shared(scale_at(turn, team_.warp), __float_as_uint(s.undo()));
    return s.apply();
  }
  JAXRNN_DEVICE uint32_t scale_at(Turn turn, int part) const {
    return scales_ + turn.slot() * kScaleBytes + part * sizeof(float);
  }

  JAXRNN_DEVICE void add_up(Turn turn, const float (&d)[kSets][kTiles][4], int i,
                            float (&taken)[kTaken]) const {
    for_each<kTaken>([&](int k) {
      const auto sum = [&](int set) {
        const int column = i % Own::kOwnRows + set % kHalves;
        if (T::kCluster) return d[set][k / 2][k % 2 * 2 + column];
        return Own::lower(team_) ? d[set][k % kTiles][2 + column] : d[set][k % kTiles][column];
      };
      if constexpr (kPartScales) {
        Packet scales;
        for_each<kSets>([&](int set) {
          if (set % 4 == 0) scales = load_shared<Packet>(scale_at(turn, set));
          const float s = __uint_as_float(word_of(scales, set % 4)) * weights_.unscale();
          taken[k] = ::fmaf(s, sum(set), set ? taken[k] : 0);
        });
      } else {
        taken[k] = tree_sum<kSets>(sum);
      }
    });
  }

  const T& team_;
  const typename Mailboxes::Inbox inbox_;
  const typename Mailboxes::template Outbox<kPorts> outbox_;
  const int receivers_;  // how many blocks, from this lane's first peer on, take its packet
  const uint32_t outgoing_, scales_;
  uint32_t own_[kWidth * kStores];
  const HeldWeights<T> weights_;
};

}  // namespace jaxrnn::gpu
