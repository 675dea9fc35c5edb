// The backward product's B operand: a squad's gate gradients in shared memory.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// A tile's buffer is [row][unit][gate], and after each row its scales, a packet each. Rounds
// alternate between two buffers: a fast warp may write the next round's while a slow one multiplies.
template <class T, class Operand>
class GateGradients {
  static constexpr int kSquad = T::layout().squad, kPitch = T::layout().operand_pitch() * kPacketBytes;
  static constexpr int kOwn = T::layout().gradient_packets(), kScaleUnits = T::layout().scale_units();
  static constexpr int kShared = kOwn + T::kScaled;  // packets of a row that the squad needs
  static constexpr int kLoads = ceil_div((kSquad - 1) * kShared, 16);  // of a lane, for a tile
  using Pool = Link<Exchange::kGrid, 1>;

 public:
  JAXRNN_DEVICE explicit GateGradients(const T& team) : team_(team), pool_(boxes(team), {team.rank, 0, team.tile_row(0) * kShared + team.lane % 16}) {
    const int member = team.rank % kSquad, unit = member * T::kUnits + team.local_unit;
    const int row = team.tile_row(0) * kPitch, lane = team.lane;
    const int split = team.warp / (kWarps / T::layout().splits());
    own_ = team.scratch(row + unit * T::kGates * sizeof(Operand));
    matrices_ = team.scratch((lane % 8 + lane / 16 % T::kRowBlocks * 8) * kPitch +
                             (split * T::layout().depth_steps() * 2 + lane / 8 % 2) * kPacketBytes);
    if constexpr (T::kScaled) {
      own_scale_ = team.scratch(row + scale_at(unit));
      scales_ = team.scratch(lane % 4 * 2 * kPitch + scale_at(split * T::layout().depth_units()));
    }
    if constexpr (kSquad > 1) {
      outgoing_ = team.scratch(row + packet_at(member, min(lane % 16, kShared - 1)));
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        // Spare lanes repeat the last packet.
        const int nth = min(i * 16 + lane % 16, (kSquad - 1) * kShared - 1);
        const int from = (member + 1 + nth / kShared) % kSquad;
        sources_[i] = pool_.inbox((from - member) * static_cast<int>(pool_.block_bytes()) +
                                  (team.tile_row(0) * kShared + nth % kShared) * kPacketBytes);
        incoming_[i] = team.scratch(row + packet_at(from, nth % kShared));
      }
    }
  }

  // Stores this thread's unit of one row. The whole warp must call it.
  JAXRNN_DEVICE void put(Turn turn, int element, const float (&gradient)[T::kGates]) const {
    const uint32_t row = offset(turn) + element * T::kRowStep * kPitch;
    float scale = 1;
    if constexpr (T::kScaled) {
      uint32_t largest = 0;
#pragma unroll
      for (float g : gradient) largest = max(largest, magnitude(g));
      const Scale s(largest_of_lanes<kScaleUnits>(largest));
      scale = s.apply();
      if (team_.lane % kScaleUnits == 0) store_shared(own_scale_ + row, __float_as_uint(s.undo()));
    }
    if constexpr (T::kGates == 4) {
      store_shared(own_ + row, uint2{pack_pair<Operand>(scale * gradient[0], scale * gradient[1]),
                                     pack_pair<Operand>(scale * gradient[2], scale * gradient[3])});
    } else {
      for_each<T::kGates>([&](int k) {
        store_shared(own_ + row + 2 * k, static_cast<uint16_t>(pack_pair<Operand>(scale * gradient[k], 0)));
      });
    }
    if constexpr (kSquad > 1) {
      __syncwarp();
      pool_.send_if(team_.lane % 16 < kShared, 0, turn, load_shared<Packet>(outgoing_ + row), 0);
    }
  }

  // Fetches the rest of the squad's gradients, for all tiles. Each warp takes the rows that it put.
  JAXRNN_DEVICE void pool(uint32_t round) const {
    const auto all = places([=](int i) { return sources_[i % kLoads] + pool_.offset({i / kLoads, round}); },
                            [](int) { return true; });
    Packet packets[T::kTiles * kLoads] = {};
    request<Pool>(packets, all);
    Pool::settle(packets, round, all);
    for_each<T::kTiles * kLoads>([&](int i) {
      if (i % kLoads * 16 + team_.lane % 16 < (kSquad - 1) * kShared) {
        store_shared(incoming_[i % kLoads] + offset({i / kLoads, round}), pool_.payload(packets[i]));
      }
    });
  }

  // After a barrier: the B operands of one of this warp's MMA steps, for each row block.
  JAXRNN_DEVICE void load(uint32_t (&b)[2 * T::kRowBlocks], Turn turn, int step) const {
    load_matrices(b, matrices_ + offset(turn) + step * 2 * kPacketBytes);
  }

  // What undoes this warp's nth scale, `row` rows from the lane's first column of the MMA.
  JAXRNN_DEVICE float unscale(Turn turn, int row, int nth) const {
    return __uint_as_float(load_shared<uint32_t>(scales_ + offset(turn) + row * kPitch + nth * kPacketBytes));
  }

 private:
  static JAXRNN_DEVICE GlobalBoxes boxes(const T& team) {
    return {team.ring() + 2 * T::kTiles * team.blocks * T::layout().box_packets(team.blocks), T::kTiles,
            T::layout().pool_packets(), true, team.rank, 0};
  }
  static JAXRNN_DEVICE uint32_t offset(Turn turn) {
    return T::half(turn.round) + turn.tile * T::layout().operand_packets() * kPacketBytes;
  }
  static JAXRNN_DEVICE int scale_at(int unit) { return (kSquad * kOwn + unit / kScaleUnits) * kPacketBytes; }
  static JAXRNN_DEVICE int packet_at(int member, int packet) {
    return packet < kOwn ? (member * kOwn + packet) * kPacketBytes : scale_at(member * T::kUnits);
  }

  const T& team_;
  const Pool pool_;
  uint32_t own_, matrices_, own_scale_, scales_, outgoing_, incoming_[std::max(kLoads, 1)];
  Pool::Address sources_[std::max(kLoads, 1)];
};

}  // namespace jaxrnn::gpu
