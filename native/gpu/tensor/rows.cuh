// A cell thread's batch rows: where they lie in global memory, and what it keeps of each.
#pragma once

#include "gpu/tensor/seat.cuh"

namespace jaxrnn::gpu {

// A step is shorter than a trip to HBM. So inputs are called into L2 this many steps early, and
// into registers one turn early.
constexpr int kPrefetchSteps = 6;

// One batch row as a thread walks it. A thread with no row or no unit has length 0.
struct Cursor {
  uint32_t start;  // the position of step 0
  uint32_t length;

  JAXRNN_DEVICE bool runs(uint32_t step) const { return step < length; }
};

// This thread's unit in a sequence of `Number`s that is kBlocks·H wide.
template <class Number, int kBlocks = 1>
class Column {
 public:
  template <class T>
  JAXRNN_DEVICE Column(const T& team, uint32_t unit, const void* sequence)
      : first_(static_cast<const char*>(sequence)),
        block_bytes_(team.hidden * sizeof(Number)),
        unit_bytes_(unit * sizeof(Number)) {}

  JAXRNN_DEVICE char* at(uint32_t position) const {
    return const_cast<char*>(first_) + (uint64_t{position} * position_bytes() + unit_bytes_);
  }
  JAXRNN_DEVICE uint32_t block_bytes() const { return block_bytes_; }
  JAXRNN_DEVICE uint32_t position_bytes() const { return kBlocks * block_bytes_; }

  JAXRNN_DEVICE void load_if(bool wanted, uint32_t position, uint32_t* bits) const {
    const char* number = at(position);
    for_each<kBlocks>([&](int k) {
      bits[k] = load_bits_if<Number>(wanted, number);
      number += block_bytes_;
    });
  }
  JAXRNN_DEVICE void store(uint32_t position, const float* values) const {
    char* number = at(position);
    for_each<kBlocks>([&](int k) {
      store_rounded<Number>(number, values[k]);
      number += block_bytes_;
    });
  }

 private:
  const char* const first_;
  const uint32_t block_bytes_, unit_bytes_;
};

// `Record` is what a thread carries from one step of a row to the next. That of the current tile is
// in registers, and the others wait in shared memory, where no other thread reads them.
template <class T, class Record>
class Rows {
  using Cell = typename T::Cell;
  static constexpr int kStride = T::kCrewThreads * kPacketBytes,
                       kPackets = T::layout().record_packets();
  static constexpr int kTotals = ceil_div(Cell::kVectors, 4);
  static_assert(sizeof(Record) <= kPacketBytes);

 public:
  Cursor cursor;
  Record record;
  float vectors[Cell::kVectors];

  JAXRNN_DEVICE explicit Rows(const T& team)
      : team_(team),
        shelf_(team.at(T::layout().records_at(team.tiles),
                       team.thread % T::kCrewThreads * kPacketBytes)) {
    const Row row(team.call.problem, nullptr, team.group, 0);
    stride_ = static_cast<uint32_t>(row.reversed ? -row.stride : row.stride);
    const float* source = static_cast<const float*>(team.call.arrays.vectors) +
                          int64_t{team.group} * Cell::kVectors * team.hidden;
    for_each<Cell::kVectors>([&](int k) {
      vectors[k] = team.unit < team.hidden ? source[k * team.hidden + team.unit] : 0;
    });
  }

  // Calls `start(tile, seat)` for each of the crew's tiles, to set `record`. The first is then
  // current.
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
  using Totals = float[4 * kTotals];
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
  template <class AnyColumn>
  JAXRNN_DEVICE void prefetch_from(bool chosen, const AnyColumn& column, int block = 0) {
    prefetched_ = pinned(chosen ? column.at(0) + block * column.block_bytes() : prefetched_);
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

  JAXRNN_DEVICE void shelve(int tile) const {
    Packet packet = {};
    memcpy(&packet, &record, sizeof(record));
    store_shared(place(tile) + kStride, packet);
  }
  JAXRNN_DEVICE void take(int tile) {
    cursor = cursor_of(tile);
    const Packet packet = load_shared<Packet>(place(tile) + kStride);
    memcpy(&record, &packet, sizeof(record));
  }

  const T& team_;
  const uint32_t shelf_;
  uint32_t
      stride_;  // from one step's position to the next; it wraps around when time runs backwards
  const char* prefetched_ = nullptr;
  uint32_t prefetched_bytes_ = 0;
};

}  // namespace jaxrnn::gpu
