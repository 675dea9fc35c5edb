// The gate gradients' way from the cells to the backward product, whose B operand they are.
//
// An operand buffer holds a row as [squad member][unit][gate], and after each member's gradients
// their scales, a packet each. A lone block's cells write it themselves. In a squad they send their
// packets through L2, and each member's product gathers them. Only the gates of the round's
// product are there.
#pragma once

#include "gpu/tensor/link.cuh"

namespace jaxrnn::gpu {

template <class T>
struct OperandLayout {
  static constexpr int kSquad = T::layout().squad,
                       kPitch = T::layout().operand_pitch() * kPacketBytes;
  static constexpr int kMemberPackets = T::layout().member_packets(),
                       kScaleUnits = T::layout().scale_units();
  static constexpr int kBytes = T::layout().operand_packets() * kPacketBytes;

  // Within a row, for a unit of the squad.
  static JAXRNN_DEVICE int gradients_at(int unit) {
    return member_at(unit) + unit % T::kUnits * T::kGates * 2;
  }
  // How much earlier they lie, for a product with only some of the gates.
  static JAXRNN_DEVICE int earlier(int unit, int gates) { return unit * (T::kGates - gates) * 2; }
  static JAXRNN_DEVICE int scale_at(int unit) {
    return member_at(unit) +
           (T::layout().gradient_packets() + unit % T::kUnits / kScaleUnits) * kPacketBytes;
  }
  static JAXRNN_DEVICE int member_at(int unit) {
    return unit / T::kUnits * kMemberPackets * kPacketBytes;
  }

  // A squad's mailbox holds a tile as [row][member][packet].
  static JAXRNN_DEVICE GlobalMailboxes pool(const T& team) {
    const int packets = kSquad * T::layout().pool_packets();
    const int partial_sums =
        2 * team.tiles * team.blocks * T::layout().mailbox_packets(team.blocks, T::kRows);
    return {team.ring() + partial_sums, packets, team.tiles, true};
  }
};

template <class T>
class GradientWriter {
  using L = OperandLayout<T>;
  static constexpr bool kPooled = L::kSquad > 1;

 public:
  JAXRNN_DEVICE explicit GradientWriter(const T& team)
      : team_(team),
        pool_(L::pool(team),
              {team.rank / L::kSquad, 0,
               (team.tile_row * L::kSquad + team.rank % L::kSquad) * L::kMemberPackets +
                   team.lane % 16}),
        own_(in_row(L::gradients_at(team.local_unit))),
        own_scale_(in_row(L::scale_at(team.local_unit))),
        outgoing_(in_row(team.lane % 16 % L::kMemberPackets * kPacketBytes)) {}

  // Takes this thread's units. The whole warp must call it.
  template <int kGates>
  JAXRNN_DEVICE void put(Turn turn, const float (&gradients)[T::kWidth][kGates]) const {
    const uint32_t offset = kPooled ? 0 : turn.slot() * L::kBytes;
    if (kPooled) __syncwarp();  // the last turn's packets have been read
    // This many of the thread's units share a scale, and so do that many lanes.
    constexpr int kTogether = ceil_div(L::kScaleUnits, T::kUnitStep),
                  kLanes = L::kScaleUnits / kTogether;
    for_each<T::kWidth / kTogether>([&](int set) {
      const auto* own = gradients + set * kTogether;
      const int unit = set * kTogether * T::kUnitStep;
      float scale = 1;
      if constexpr (T::kScaled) {
        uint32_t largest = 0;
        for_each<kTogether * kGates>(
            [&](int n) { largest = max(largest, magnitude(own[n / kGates][n % kGates])); });
        const Scale s(largest_of_lanes<kLanes>(largest));
        scale = s.apply();
        if (team_.lane % kLanes == 0)
          store_shared(own_scale_ + offset + L::scale_at(unit) - L::scale_at(0),
                       __float_as_uint(s.undo()));
      }
      for_each<kTogether>([&](int i) {
        const int later = unit + i * T::kUnitStep;
        write(own_ + offset + L::gradients_at(later) - L::earlier(team_.local_unit + later, kGates),
              own[i], scale);
      });
    });
    if constexpr (kPooled) {
      __syncwarp();
      pool_.send_if(team_.lane % 16 < L::kMemberPackets && team_.tile_row < team_.rows, 0, turn,
                    load_shared<Packet>(outgoing_));
    } else {
      team_.meet_product(turn);
    }
  }

 private:
  template <int kGates>
  static JAXRNN_DEVICE void write(uint32_t address, const float (&gradient)[kGates], float scale) {
    const auto pair = [&](int k) {
      return pack_pair<typename T::Operand>(scale * gradient[k],
                                            scale * gradient[(k + 1) % kGates]);
    };
    if constexpr (kGates == 4) {
      store_shared(address, uint2{pair(0), pair(2)});
    } else {
      for_each<kGates>(
          [&](int k) { store_shared(address + 2 * k, static_cast<uint16_t>(pair(k))); });
    }
  }

  JAXRNN_DEVICE uint32_t in_row(int byte) const {
    return kPooled
               ? team_.staging(team_.thread / T::kUnits * L::kMemberPackets * kPacketBytes + byte)
               : team_.buffers(team_.tile_row * L::kPitch + byte);
  }

  const T& team_;
  const GlobalOutbox pool_;
  const uint32_t own_, own_scale_, outgoing_;
};

template <class T>
class GradientReader {
  using L = OperandLayout<T>;
  static constexpr int kRowPackets = L::kSquad * L::kMemberPackets,
                       kLoads = ceil_div(kRowPackets, 32);
  static constexpr int kStride = 32 * kPacketBytes;

 public:
  JAXRNN_DEVICE explicit GradientReader(const T& team)
      : team_(team),
        matrices_(team.buffers(team.lane % 8 * L::kPitch + L::gradients_at(first_unit(team)) +
                               team.lane / 8 % 2 * kPacketBytes)),
        scales_(team.buffers(team.lane % 4 * 2 * L::kPitch + L::scale_at(first_unit(team)))),
        pool_(L::pool(team), team.rank / L::kSquad,
              (team.warp * kRowPackets + team.lane) * kPacketBytes),
        incoming_(team.buffers(team.warp * L::kPitch + team.lane * kPacketBytes)),
        loads_(pinned(team.warp < team.rows ? ceil_div(kRowPackets - team.lane, 32) : 0)) {
    if constexpr (L::kSquad > 1) fetch({0, 0});
  }

  // Waits for the turn's operand.
  JAXRNN_DEVICE void acquire(Turn turn) {
    if constexpr (L::kSquad > 1) {
      // Each warp fetched one row while it multiplied the last turn's operand in the other buffer.
      offset_ ^= L::kBytes;
      await_copies();
      PendingPackets<kLoads, kStride> batch = {};
      for_each<kLoads>([&](int i) {
        if (i < loads_) batch.packets[i] = load_shared<Packet>(incoming_ + offset_ + i * kStride);
      });
      batch.settle(pool_.address(turn), loads_, turn.round);
      for_each<kLoads>([&](int i) {
        if (i < loads_)
          store_shared(incoming_ + offset_ + i * kStride, batch.payload(i, team_.opaque_zero()));
      });
      team_.sync_product();
      fetch(team_.after(turn));
    } else {
      offset_ = turn.slot() * L::kBytes;
      team_.meet_cells(turn);
    }
  }

  // The B operand of one of this warp's MMA steps.
  JAXRNN_DEVICE void load(uint32_t (&b)[2], int step, int gates) const {
    constexpr int kMemberSteps = T::layout().gradient_packets() / 2;
    load_matrices(
        b, matrices_ + offset_ - L::earlier(first_unit(team_), gates) +
               (step / kMemberSteps * L::kMemberPackets + step % kMemberSteps * 2) * kPacketBytes);
  }

  // What undoes this warp's nth scale, `row` rows from the lane's first column of the MMA.
  JAXRNN_DEVICE float unscale(int row, int nth) const {
    const int byte = L::scale_at(nth * L::kScaleUnits) - L::scale_at(0);
    return __uint_as_float(load_shared<uint32_t>(scales_ + offset_ + row * L::kPitch + byte));
  }

 private:
  static JAXRNN_DEVICE int first_unit(const T& team) {
    return team.warp / (kWarps / T::layout().splits()) * T::layout().depth_units();
  }

  // What comes may be stale, and is then read again.
  JAXRNN_DEVICE void fetch(Turn turn) const {
    for_each<kLoads>([&](int i) {
      copy_async_if(i < loads_ && turn.round != team_.rounds,
                    incoming_ + (offset_ ^ L::kBytes) + i * kStride,
                    pool_.address(turn) + i * kStride);
    });
  }

  const T& team_;
  const uint32_t matrices_, scales_;
  const GlobalInbox pool_;
  const uint32_t incoming_;
  const int loads_;
  uint32_t offset_ = 0;
};

}  // namespace jaxrnn::gpu
