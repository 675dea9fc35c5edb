// An operand's way from the cells of a streamed shape to the products of their team, through L2.
//
// Two mailboxes are enough: a block writes round n + 2 only after the team has met for round n + 1,
// to which each block comes after its product of round n.
#pragma once

#include "gpu/tensor/sequences.cuh"
#include "gpu/tensor/streamed/slab.cuh"
#include "gpu/wait.cuh"

namespace jaxrnn::gpu {

// A barrier of the team, past which each block sees what all wrote before they arrived. The whole
// block calls both halves.
template <int kBlocks>
class Meeting {
 public:
  JAXRNN_DEVICE explicit Meeting(Packet* counter) : counter_(counter) {}

  JAXRNN_DEVICE void arrive() {
    __syncthreads();
    if (threadIdx.x == 0) increment_count(counter_);
    expected_ += kBlocks;
  }

  // The count may wrap around, but it is never more than one meeting ahead or behind.
  JAXRNN_DEVICE void wait() const {
    if (threadIdx.x == kThreads - 32) {  // the thread that counts is still waiting for its stores
      for (uint32_t polls = 0; static_cast<int>(expected_ - load_count(counter_)) > 0;)
        count_poll(polls);
    }
    __syncthreads();
  }

 private:
  Packet* const counter_;
  uint32_t expected_ = 0;
};

template <class T>
JAXRNN_DEVICE Packet* mailbox_of(const T& team, uint32_t round) {
  return team.ring() + T::layout().mailboxes_at() + round % 2 * T::layout().mailbox_packets();
}

// The line of the operand, and of the sums, that a cell thread has in a tile.
template <class T>
JAXRNN_DEVICE uint32_t line_of(const T& team, int tile) {
  return tile * T::kRows + team.tile_row;
}

template <class T>
class StreamedSender {
  static constexpr int kValues = T::layout().cell_values(), kEach = kValues / T::kWidth;
  using Values = float[kValues];  // [unit][gate]

 public:
  JAXRNN_DEVICE explicit StreamedSender(const T& team) : team_(team) {}

  // The whole warp must call these. The first is the forward pass's.
  JAXRNN_DEVICE void put(Turn turn, const Values& values) const {
    if constexpr (T::layout().row_scales()) {
      hold(turn.tile, values);
    } else {
      write(turn, values, 1);
    }
  }
  JAXRNN_DEVICE void put(Turn turn, const float (&gradients)[T::kWidth][T::kGates]) const {
    Values values;
    for_each<kValues>([&](int n) { values[n] = gradients[n / kEach][n % kEach]; });
    put(turn, values);
  }
  JAXRNN_DEVICE void publish(Turn) const {}

  // The whole block calls this once its cells have put all tiles. The operand is there when the
  // meeting is over.
  JAXRNN_DEVICE void announce(uint32_t round, Meeting<T::blocks>& all) const {
    if constexpr (T::layout().row_scales()) {
      all.arrive();
      all.wait();
      if (team_.plays_cells) for_each<T::kTiles>([&](int tile) { write_held({tile, round}); });
    }
    all.arrive();
  }

  // What undoes the scale of the thread's row, after the product.
  JAXRNN_DEVICE float unscale(int tile) const {
    if (!T::layout().row_scales()) return 1;
    return __uint_as_float(load_shared<uint32_t>(scale_address(tile)));
  }

 private:
  JAXRNN_DEVICE void write(Turn turn, const Values& values, float scale) const {
    char* line = reinterpret_cast<char*>(mailbox_of(team_, turn.round) +
                                         line_of(team_, turn.tile) * StreamedLayout::kLinePackets);
    constexpr int kRun = kRunOf<T>;
    // Derived anew each time, since the product has no registers to spare for so many addresses.
    const uint32_t own = multiply_add(turn.round, team_.opaque_zero(), team_.unit);
    for_each<T::kWidth / kRun>([&](int n) {
      const uint32_t unit = own + n * kRun;
      if (T::kReach > T::hidden && unit >= T::hidden) return;
      for_each<kEach>([&](int gate) {
        constexpr int kStageValues = kStageDepth * T::kLines;
        const uint32_t depth = gate * T::hidden % kStageDepth + unit,
                       at = depth / kStageDepth * kStageValues + depth % kStageDepth;
        store_run<typename T::Operand, kRun>(
            advanced(line, at, 2) + gate * T::hidden / kStageDepth * kStageValues * 2,
            [&](int i) { return scale * values[(n * kRun + i) * kEach + gate]; });
      });
    });
  }

  // Keeps the values, and tells the team the largest of the block's in each row.
  JAXRNN_DEVICE void hold(int tile, const Values& values) const {
    uint32_t largest = 0;
    for_each<kValues>([&](int n) {
      largest = max(largest, magnitude(values[n]));
      store_shared(held_address(tile, n), __float_as_uint(values[n]));
    });
    largest = largest_of_lanes<T::kRowThreads>(largest);
    if (team_.local_unit == 0) store_global(maxima(tile) + team_.rank, largest);
  }

  JAXRNN_DEVICE void write_held(Turn turn) const {
    const int own = team_.thread % T::kRowThreads;
    const uint32_t* first = maxima(turn.tile) + own;
    uint32_t largest = 0;
    for_each<ceil_div(T::blocks, T::kRowThreads)>([&](int n) {
      const bool wanted = n * T::kRowThreads + own < T::blocks;
      largest = max(largest, load_bits_if<uint32_t>(wanted, first + n * T::kRowThreads));
    });
    const Scale scale(largest_of_lanes<T::kRowThreads>(largest));
    if (team_.local_unit == 0)
      store_shared(scale_address(turn.tile), __float_as_uint(scale.undo()));
    Values values;
    for_each<kValues>([&](int n) {
      values[n] = __uint_as_float(load_shared<uint32_t>(held_address(turn.tile, n)));
    });
    write(turn, values, scale.apply());
  }

  JAXRNN_DEVICE uint32_t* maxima(int tile) const {
    return reinterpret_cast<uint32_t*>(team_.ring() + T::layout().maxima_at()) +
           line_of(team_, tile) * T::blocks;
  }
  JAXRNN_DEVICE uint32_t held_address(int tile, int n) const {
    constexpr int kFirst = T::layout().unscaled_at(T::kSlots) * kPacketBytes;
    return team_.shared + kFirst + ((tile * kValues + n) * kThreads + team_.thread) * 4;
  }
  JAXRNN_DEVICE uint32_t scale_address(int tile) const {
    return team_.shared + T::layout().row_scales_at() * kPacketBytes + line_of(team_, tile) * 4;
  }

  const T& team_;
};

}  // namespace jaxrnn::gpu
