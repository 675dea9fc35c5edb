// The way of a streamed shape's products to the cells: forward through shared memory to the block's
// own, and backward through L2 to those of its squad.
#pragma once

#include "gpu/tensor/link.cuh"
#include "gpu/tensor/streamed/link.cuh"

namespace jaxrnn::gpu {

template <class T>
JAXRNN_DEVICE uint32_t sum_address(const T& team, uint32_t line, uint32_t column) {
  constexpr int kFirst = T::layout().operand_at(T::kSlots) * kPacketBytes,
                kPitch = T::layout().sums_pitch();
  return team.shared + kFirst + (line * kPitch + column) * 4;
}

template <int kCount>
JAXRNN_DEVICE void load_floats(uint32_t address, float (&values)[kCount]) {
  if constexpr (kCount == 2) {
    const uint2 pair = load_shared<uint2>(address);
    values[0] = __uint_as_float(pair.x), values[1] = __uint_as_float(pair.y);
  } else {
    const Packet packet = load_shared<Packet>(address);
    for_each<kCount>([&](int i) { values[i] = __uint_as_float(word_of(packet, i)); });
  }
}

// A thread with no unit reads its neighbour's sums.
template <class T>
JAXRNN_DEVICE int read_unit(const T& team) {
  return T::kSpareThreads ? min(team.local_unit, T::kUnits - T::kWidth) : team.local_unit;
}

template <class T>
class StreamedReader {
 public:
  JAXRNN_DEVICE explicit StreamedReader(const T& team) : team_(team) {}

  JAXRNN_DEVICE void await(Turn) const {}

  JAXRNN_DEVICE void read(Turn turn, float (&product)[T::kWidth][T::kGates]) const {
    const uint32_t first = sum_address(team_, line_of(team_, turn.tile), read_unit(team_));
    const float unscale = StreamedSender<T>(team_).unscale(turn.tile);
    for_each<T::kGates>([&](int k) {
      float sums[T::kWidth];
      load_floats(first + 4 * k * T::kUnits, sums);
      for_each<T::kWidth>([&](int i) { product[i][k] = unscale * sums[i]; });
    });
  }

 private:
  const T& team_;
};

// The sums travel as tagged packets. One mailbox a block is enough, since the team meets between
// the reads of a round and the next product.
template <class T>
class SquadSums {
  static constexpr int kSquad = T::layout().squad, kColumns = T::layout().live_columns(),
                       kBytes = T::layout().partial_sums_packets() * kPacketBytes;

 public:
  JAXRNN_DEVICE explicit SquadSums(const T& team) : team_(team) {}

  // The whole block calls this after its product.
  JAXRNN_DEVICE void send(uint32_t round) const {
    for_each<T::kTiles>([&](int tile) {
      const uint32_t line = line_of(team_, tile), first = team_.thread % T::kRowThreads * 4;
      for_each<kColumns / 4 / T::kRowThreads>([&](int n) {
        const uint32_t column = first + n * 4 * T::kRowThreads;
        const Packet sums = load_shared<Packet>(sum_address(team_, line, column));
        store_relaxed_if(team_.plays_cells, at(team_.rank, line, column),
                         GlobalMailboxes::tagged(sums, 2 * round));
      });
    });
    if (T::layout().row_scales()) __syncthreads();  // the cells keep their values where these were
  }

  // A later tile's sums are asked for as soon as the registers are free.
  JAXRNN_DEVICE void request(Turn turn) {
    if (turn.tile == 0) fetch(turn);
  }

  // The whole warp must call it.
  JAXRNN_DEVICE void total(Turn turn, float (&totals)[T::kWidth]) {
    batch_.settle(own(turn), kSquad, 2 * turn.round);
    const float unscale = StreamedSender<T>(team_).unscale(turn.tile);
    for_each<T::kWidth>([&](int i) {
      const int word = T::kWidth == 4 ? i : team_.local_unit % 4 + i;
      totals[i] = unscale * tree_sum<kSquad>([&](int sender) {
                    return __uint_as_float(word_of(batch_.payload(sender), word));
                  });
    });
    if (turn.tile + 1 < T::kTiles) fetch({turn.tile + 1, turn.round});
  }

 private:
  JAXRNN_DEVICE void fetch(Turn turn) {
    batch_ = {};
    batch_.request(own(turn), kSquad);
  }

  // The first sender's packet with this thread's units.
  JAXRNN_DEVICE const char* own(Turn turn) const {
    const int member = team_.rank % kSquad;
    return at(team_.rank - member, line_of(team_, turn.tile) + turn.round * team_.opaque_zero(),
              member * T::kUnits + read_unit(team_) / 4 * 4);
  }
  JAXRNN_DEVICE char* at(int rank, uint32_t line, uint32_t column) const {
    return reinterpret_cast<char*>(team_.ring() + T::layout().partial_sums_at(T::blocks)) +
           (rank * kBytes + (line * kColumns + column) * 4);
  }

  const T& team_;
  PendingPackets<kSquad, kBytes> batch_;
};

}  // namespace jaxrnn::gpu
