// What a cell thread keeps of its batch rows, one in each of its crew's tiles.
#pragma once

#include "gpu/tensor/place.cuh"

namespace jaxrnn::gpu {

// The current tile's record is in registers. The others wait in shared memory, where no other
// thread reads them.
template <class T>
class Records {
  static constexpr int kStride = T::kCrewThreads * kPacketBytes;
  static constexpr int kVectors = T::Cell::sizes().vectors, kWords = T::kWidth * T::kStates;
  static constexpr int kStatePackets = T::layout().state_packets(),
                       kTotalPackets = T::layout().total_packets();
  static constexpr bool kHasScale = T::kBounded, kScaleWithStates = kWords % 4 != 0;

 public:
  // Inputs are called into L2 this many steps before they are needed, which must outlast a trip to
  // HBM, and into registers one turn before.
  static constexpr int kPrefetchSteps = T::kStreamed ? 1 : T::kBulk ? 2 : 6;

  Cursor cursor;
  float states[T::kWidth][T::kStates];
  Scale scale;  // that a bounded operand travels under; every block derives the same one for a row
  float vectors[T::kWidth][room_for(kVectors)];

  JAXRNN_DEVICE explicit Records(const T& team)
      : team_(team),
        first_(team.at(T::layout().records_at(team.tiles),
                       team.thread % T::kCrewThreads * kPacketBytes)),
        stride_(stride_of(team)) {
    for_each<T::kWidth>(
        [&](int i) { load_vectors(team, team.unit + i * T::kUnitStep, vectors[i]); });
  }

  // Calls `start(tile, place)` with each of the crew's tiles current, and its initial states. The
  // first is then current.
  template <class Start>
  JAXRNN_DEVICE void begin(Start start) {
#pragma unroll 1
    for (int tile = team_.crew; tile < team_.tiles; tile += T::kCrews) {
      const ThreadPlace<T> place(team_, tile);
      cursor = place.occupied ? place.cursor() : Cursor{0, 0};
      place.load_states(states);
      start(tile, place);
      save_cursor(tile);
      save(tile);
    }
    restore(team_.crew);
  }

  // The current tile's row runs no more than that many steps.
  JAXRNN_DEVICE void stop_after(int tile, uint32_t steps) {
    cursor.length = min(cursor.length, steps);
    if (!T::kOneTileEach) save_cursor(tile);
  }

  JAXRNN_DEVICE void switch_tile(int from, int to) {
    if (T::kOneTileEach || from == to) return;
    save(from);
    restore(to);
  }

  // Calls `visit(tile)` with each tile current in turn. The crew's first must be current now.
  template <class Visit>
  JAXRNN_DEVICE void finish(Visit visit) {
    if (T::kOneTileEach && T::kScaled && !T::kBackward) save_cursor(team_.crew);
    save(team_.crew);
#pragma unroll 1
    for (int tile = team_.crew; tile < team_.tiles; tile += T::kCrews) {
      restore(tile);
      visit(tile);
    }
  }

  JAXRNN_DEVICE Cursor next_cursor(Turn turn) const {
    return T::kOneTileEach ? cursor : cursor_of(team_.crews_next(turn).tile);
  }
  JAXRNN_DEVICE uint32_t position(const Cursor& of, uint32_t step) const {
    return of.start + step * stride_;
  }

  // The backward pass's totals, which stay in shared memory.
  using Totals = float[4 * room_for(kTotalPackets)];  // [unit][total]
  JAXRNN_DEVICE void load_totals(int tile, Totals& totals) const {
    load_packets<kTotalPackets>(address(tile, 1 + kStatePackets), totals);
  }
  JAXRNN_DEVICE void store_totals(int tile, const Totals& totals) const {
    store_packets<kTotalPackets>(address(tile, 1 + kStatePackets), totals);
  }

 private:
  JAXRNN_DEVICE uint32_t address(int tile, int packet = 0) const {
    return first_ + (tile * T::layout().record_packets() + packet) * kStride;
  }

  template <int kPackets>
  static JAXRNN_DEVICE void load_packets(uint32_t first, float* w) {
    for_each<kPackets>([&](int n) {
      const Packet packet = load_shared<Packet>(first + n * kStride);
      for_each<4>([&](int i) { w[4 * n + i] = __uint_as_float(word_of(packet, i)); });
    });
  }
  template <int kPackets>
  static JAXRNN_DEVICE void store_packets(uint32_t first, const float* w) {
    for_each<kPackets>([&](int n) {
      store_shared(first + n * kStride,
                   pack_floats(w[4 * n], w[4 * n + 1], w[4 * n + 2], w[4 * n + 3]));
    });
  }

  JAXRNN_DEVICE void save_cursor(int tile) const {
    store_shared(address(tile), uint2{cursor.start, cursor.length});
  }
  JAXRNN_DEVICE Cursor cursor_of(int tile) const {
    const uint2 words = load_shared<uint2>(address(tile));
    return {words.x, words.y};
  }

  // The cursor is in the first packet, the states in the next, and the scale wherever is room.
  JAXRNN_DEVICE void save(int tile) const {
    float words[4 * kStatePackets] = {};
    for_each<kWords>([&](int n) { words[n] = states[n / T::kStates][n % T::kStates]; });
    if constexpr (kHasScale && kScaleWithStates) {
      words[kWords] = bits_as<float>(scale);
    } else if constexpr (kHasScale) {
      store_shared(address(tile) + sizeof(Cursor), bits_as<uint32_t>(scale));
    }
    store_packets<kStatePackets>(address(tile, 1), words);
  }
  JAXRNN_DEVICE void restore(int tile) {
    if constexpr (kHasScale && !kScaleWithStates) {
      const Packet first = load_shared<Packet>(address(tile));
      cursor = {first.x, first.y}, scale = bits_as<Scale>(first.z);
    } else {
      cursor = cursor_of(tile);
    }
    float words[4 * kStatePackets];
    load_packets<kStatePackets>(address(tile, 1), words);
    for_each<kWords>([&](int n) { states[n / T::kStates][n % T::kStates] = words[n]; });
    if constexpr (kHasScale && kScaleWithStates) scale = bits_as<Scale>(words[kWords]);
  }

  const T& team_;
  const uint32_t first_;
  const uint32_t stride_;
};

}  // namespace jaxrnn::gpu
