// The way of a streamed shape's products to the cells: forward through shared memory to the block's
// own, and backward through L2 to those of its squad.
#pragma once

#include "gpu/tensor/streamed/link.cuh"

namespace jaxrnn::gpu {

template <class T>
JAXRNN_DEVICE uint32_t sum_address(const T& team, uint32_t line, uint32_t column) {
  constexpr int kFirst = T::layout().operand_at(T::kSlots) * kPacketBytes,
                kPitch = T::layout().sums_pitch();
  return team.shared + kFirst + (line * kPitch + column) * 4;
}

template <class T>
class StreamedReader {
 public:
  JAXRNN_DEVICE explicit StreamedReader(const T& team) : team_(team) {}

  JAXRNN_DEVICE void await(Turn) const {}

  JAXRNN_DEVICE void read(Turn turn, float (&product)[T::kWidth][T::kGates]) const {
    const uint32_t first = sum_address(team_, line_of(team_, turn.tile), team_.local_unit);
    const float unscale = StreamedSender<T>(team_).unscale(turn.tile);
    for_each<T::kWidth>([&](int i) {
      for_each<T::kGates>([&](int k) {
        const uint32_t column = k * T::kUnits + i * T::kUnitStep;
        product[i][k] = unscale * __uint_as_float(load_shared<uint32_t>(first + 4 * column));
      });
    });
  }

 private:
  const T& team_;
};

// One mailbox a block is enough: the team meets between the reads of a round and the next product.
template <class T>
class SquadSums {
  static constexpr int kSquad = T::layout().squad, kColumns = T::layout().live_columns(),
                       kPackets = T::layout().partial_sums_packets();

 public:
  JAXRNN_DEVICE explicit SquadSums(const T& team) : team_(team) {}

  // The whole block calls this after its product.
  JAXRNN_DEVICE void send() const {
    for_each<T::kTiles>([&](int tile) {
      const uint32_t line = line_of(team_, tile), first = 4 * team_.local_unit;
      for_each<kColumns / 4 / T::kRowThreads>([&](int n) {
        const uint32_t column = first + n * 4 * T::kRowThreads;
        store_global_if(team_.plays_cells, of(team_.rank, line) + column,
                        load_shared<Packet>(sum_address(team_, line, column)));
      });
    });
  }

  JAXRNN_DEVICE void request(Turn) const {}

  JAXRNN_DEVICE void total(Turn turn, float (&totals)[T::kWidth]) const {
    const int member = team_.rank % kSquad;
    const float* first =
        of(team_.rank - member, line_of(team_, turn.tile)) + member * T::kUnits + team_.local_unit;
    const float unscale = StreamedSender<T>(team_).unscale(turn.tile);
    for_each<T::kWidth>([&](int i) {
      totals[i] = unscale * tree_sum<kSquad>([&](int sender) {
                    const float* sum = first + sender * 4 * kPackets + i * T::kUnitStep;
                    return __uint_as_float(load_bits_if<float>(true, sum));
                  });
    });
  }

 private:
  JAXRNN_DEVICE float* of(int rank, uint32_t line) const {
    const int first = T::layout().partial_sums_at(T::blocks) + rank * kPackets;
    return reinterpret_cast<float*>(team_.ring() + first) + line * kColumns;
  }

  const T& team_;
};

}  // namespace jaxrnn::gpu
