// A cell thread's batch rows: where they lie in global memory, and what it keeps of each.
#pragma once

#include "gpu/tensor/column.cuh"
#include "gpu/tensor/seat.cuh"

namespace jaxrnn::gpu {

// One batch row as a thread walks it. A thread with no row or no unit has length 0.
struct Cursor {
  uint32_t start;  // the position of step 0
  uint32_t length;

  JAXRNN_DEVICE bool runs(uint32_t step) const { return step < length; }
};

// A thread carries its units' states and a `Note` of one word from one step of a row to the next.
// Those of the current tile are in registers, and the others wait in shared memory, where no other
// thread reads them.
template <class T, class Note>
class Rows {
  using Cell = typename T::Cell;
  static constexpr int kStride = T::kCrewThreads * kPacketBytes,
                       kPackets = T::layout().record_packets();
  static constexpr int kTotals = T::layout().total_packets();
  static_assert(sizeof(Note) == 4 && T::kWidth <= 2);

 public:
  // Inputs are called into L2 this many steps before they are needed, which must outlast a trip to
  // HBM, and into registers one turn before.
  static constexpr int kPrefetchSteps = T::kBulk ? 2 : 6;

  Cursor cursor;
  State<float> states[T::kWidth];
  Note note;
  float vectors[T::kWidth][Cell::kVectors];

  JAXRNN_DEVICE explicit Rows(const T& team)
      : team_(team),
        shelf_(team.at(T::layout().records_at(team.tiles),
                       team.thread % T::kCrewThreads * kPacketBytes)) {
    const Row row(team.call.problem, nullptr, team.group, 0);
    stride_ = static_cast<uint32_t>(row.reversed ? -row.stride : row.stride);
    const float* source = static_cast<const float*>(team.call.arrays.vectors) +
                          int64_t{team.group} * Cell::kVectors * team.hidden;
    for_each<T::kWidth * Cell::kVectors>([&](int n) {
      const int i = n / Cell::kVectors, k = n % Cell::kVectors, unit = team.unit + i * T::kUnitStep;
      vectors[i][k] = unit < team.hidden ? source[k * team.hidden + unit] : 0;
    });
  }

  // Calls `start(tile, seat)` for each of the crew's tiles, to set `states` and `note`. The first
  // is then current.
  template <class Start>
  JAXRNN_DEVICE void begin(Start start) {
#pragma unroll 1
    for (int tile = team_.crew; tile < team_.tiles; tile += T::kCrews) {
      cursor = {0, 0};
      const Seat seat(team_, tile);
      if (seat.occupied)
        cursor = {static_cast<uint32_t>(seat.row().position(0)),
                  static_cast<uint32_t>(seat.row().length)};
      store_shared(place(tile), uint2{cursor.start, cursor.length});
      start(tile, seat);
      shelve(tile);
    }
    take(team_.crew);
  }

  JAXRNN_DEVICE void switch_tile(int from, int to) {
    if (T::kOneTileEach || from == to) return;
    shelve(from);
    take(to);
  }

  // Calls `visit(tile)` with each tile current in turn. The crew's first must be current now.
  template <class Visit>
  JAXRNN_DEVICE void finish(Visit visit) {
    shelve(team_.crew);
#pragma unroll 1
    for (int tile = team_.crew; tile < team_.tiles; tile += T::kCrews) {
      take(tile);
      visit(tile);
    }
  }

  JAXRNN_DEVICE Cursor next_cursor(Turn turn) const {
    return T::kOneTileEach ? cursor : cursor_of(team_.crews_next(turn).tile);
  }
  JAXRNN_DEVICE Cursor cursor_of(int tile) const {
    const uint2 words = load_shared<uint2>(place(tile));
    return {words.x, words.y};
  }
  JAXRNN_DEVICE uint32_t position(const Cursor& of, uint32_t step) const {
    return of.start + step * stride_;
  }

  // The backward pass's running gradients of `vectors`, which stay in shared memory.
  using Totals = float[4 * std::max(kTotals, 1)];  // [unit][vector]
  JAXRNN_DEVICE void load_totals(int tile, Totals& totals) const {
    for_each<kTotals>([&](int i) {
      const Packet packet = load_shared<Packet>(totals_at(tile, i));
      memcpy(totals + 4 * i, &packet, sizeof(packet));
    });
  }
  JAXRNN_DEVICE void store_totals(int tile, const Totals& t) const {
    for_each<kTotals>([&](int i) {
      store_shared(totals_at(tile, i),
                   pack_floats(t[4 * i], t[4 * i + 1], t[4 * i + 2], t[4 * i + 3]));
    });
  }

  // Each lane prefetches one of the inputs, since eight lanes or more share a sector of each.
  template <class Number, int kBlocks>
  JAXRNN_DEVICE void prefetch_from(bool chosen, const Column<T, Number, kBlocks>& column,
                                   int block = 0) {
    // As if the thread's units were neighbours, so that the lanes cover all of them.
    const int spread = T::kUnitStep > 1 ? (T::kWidth - 1) * team_.local_unit : 0;
    const int shift = spread ? min(spread, team_.hidden - 1 - team_.unit) * int{sizeof(Number)} : 0;
    prefetched_ =
        pinned(chosen ? column.at(0) + block * column.block_bytes() + shift : prefetched_);
    prefetched_bytes_ = chosen ? column.position_bytes() : prefetched_bytes_;
    if (T::kBackward) prefetched_bytes_ = pinned(prefetched_bytes_);
  }
  JAXRNN_DEVICE void prefetch(uint32_t step) const {
    prefetch_to_l2_if(cursor.runs(step),
                      advanced(prefetched_, position(cursor, step), prefetched_bytes_));
  }

  JAXRNN_DEVICE uint32_t load_reset_if(bool wanted, uint32_t position) const {
    const uint8_t* resets = team_.call.arrays.resets;
    return load_bits_if<uint8_t>(wanted && resets, resets + position);
  }

  // A loaded number, in a register other than the one that the next load needs.
  JAXRNN_DEVICE float decode(uint32_t bits) const {
    return from_bits<typename T::Real>(T::kScaled ? bits ^ team_.opaque_zero() : bits);
  }

  // Zero after a reset, else all ones. A comparison would be moved up to the load, and wait for it.
  JAXRNN_DEVICE uint32_t decode_keep(uint32_t reset) const {
    return min(reset | team_.opaque_zero(), 1u) - 1;
  }

  // Zero, but only once all of `value` is computed. Global loads share one scoreboard, so a thread
  // that issues the next turn's before it has used up this turn's ends up waiting for both. The
  // assembler does just that, unless the new addresses depend on the old data.
  template <class Value>
  JAXRNN_DEVICE uint32_t zero_after(const Value& value) const {
    uint32_t words[sizeof(Value) / 4], any = 0;
    memcpy(words, &value, sizeof(words));
    for_each<sizeof(Value) / 4>([&](int i) { any |= words[i]; });
    return any & team_.opaque_zero();
  }

 private:
  JAXRNN_DEVICE uint32_t place(int tile) const { return shelf_ + tile * kPackets * kStride; }

  JAXRNN_DEVICE uint32_t totals_at(int tile, int packet) const {
    return place(tile) + (2 + packet) * kStride;
  }

  // The cursor is in the first packet, the states in the second, and the note wherever is room.
  JAXRNN_DEVICE void shelve(int tile) const {
    const auto word = bits_as<uint32_t>(note);
    const State<float>&first = states[0], &last = states[T::kWidth - 1];
    Packet packet = pack_floats(first.h, first.c, last.h, last.c);
    if (T::kWidth == 1) packet.z = word, packet.w = 0;
    if (T::kWidth > 1) store_shared(place(tile) + sizeof(Cursor), word);
    store_shared(place(tile) + kStride, packet);
  }
  JAXRNN_DEVICE void take(int tile) {
    if constexpr (T::kWidth == 1) {
      cursor = cursor_of(tile);
    } else {
      const Packet first = load_shared<Packet>(place(tile));
      cursor = {first.x, first.y}, note = bits_as<Note>(first.z);
    }
    const Packet packet = load_shared<Packet>(place(tile) + kStride);
    memcpy(states, &packet, sizeof(states));
    if (T::kWidth == 1) note = bits_as<Note>(packet.z);
  }

  const T& team_;
  const uint32_t shelf_;
  uint32_t
      stride_;  // from one step's position to the next; it wraps around when time runs backwards
  const char* prefetched_ = nullptr;
  uint32_t prefetched_bytes_ = 0;
};

}  // namespace jaxrnn::gpu
