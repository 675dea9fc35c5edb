// What the forward and backward loops share: which rows and units a thread has, and its weights.
#pragma once

#include "gpu/tensor/kernels.h"
#include "gpu/tensor/link.cuh"
#include "gpu/tensor/numbers.cuh"

namespace jaxrnn::gpu {

// A step is shorter than a trip to HBM. So inputs are called into L2 this many steps early, and
// into registers one turn of a tile early.
constexpr int kPrefetchSteps = 6;

// One batch row as a thread walks it. A thread with no row or no unit has length 0.
struct Cursor {
  uint32_t start;  // the position of step 0
  uint32_t length;

  JAXRNN_DEVICE bool runs(uint32_t step) const { return step < length; }
};

// Outside the matrix product, a thread has one unit and kElements rows of each tile. Units run
// along the lanes, so that global memory is read and written in whole sectors.
template <class Cell, class Real, int kShape, class Arrays>
class Team {
 public:
  static constexpr bool kBackward = std::is_same_v<Arrays, BackwardArrays>;
  static constexpr Layout layout() { return {kShapes[kShape], Cell::kGates, kDtypeOf<Real>, kBackward}; }
  static constexpr Exchange kExchange = layout().exchange;
  static constexpr bool kGrid = layout().grid(), kScaled = layout().scaled;
  static constexpr int kGates = Cell::kGates, kUnits = layout().units, kRows = layout().rows;
  static constexpr int kTiles = layout().tiles, kRowBlocks = layout().row_blocks();
  static constexpr int kElements = ceil_div(kRows * kUnits, kThreads), kRowStep = kThreads / kUnits;
  // *Chores* are a turn's traffic with global memory, and whatever else its result need not wait
  // for. A lone tile does them while its data is in flight. Other shapes are never idle, and slip
  // them between their MMAs, or into the latency of a read from L2.
  static constexpr bool kChoresInProduct =
      kGrid ? !kBackward && kTiles > 1 : kExchange == Exchange::kBlock || kTiles > 1;
  static constexpr int kFragments = layout().fragments();

  const Launch<Arrays>& call;
  const uint32_t shared;
  const int thread = thread_index(), lane = thread % 32;
  const int warp = __shfl_sync(kAllLanes, thread / 32, 0) & (kWarps - 1);  // tells the compiler that it is uniform
  const int blocks = kExchange == Exchange::kBlock ? 1 : call.plan.blocks;
  const int rank = blockIdx.x % blocks, index = blockIdx.x / blocks;
  const int rows = call.plan.rows, hidden = static_cast<int>(call.problem.hidden);
  const int group = (call.first_item + index) / call.plan.shares;
  const int first_row = (call.first_item + index) % call.plan.shares * rows * kTiles;
  const int local_unit = thread % kUnits, unit = rank * kUnits + local_unit;
  const uint32_t unit_bytes = pinned(unit * sizeof(Real));
  const float clip = static_cast<float>(call.problem.clip);

  // Set by `begin`.
  uint32_t steps;   // of the team's longest row
  uint32_t stride;  // from one step's position to the next; it wraps around when time runs backwards
  Packet weights[kFragments];
  float weight_unscale;
  float vectors[Cell::kVectors];

  JAXRNN_DEVICE Team(const Launch<Arrays>& call, uint32_t shared) : call(call), shared(shared) {}

  JAXRNN_DEVICE void begin() {
    const Problem& p = call.problem;
    load_weights();
    choose_prefetch();
    const float* source = static_cast<const float*>(call.arrays.vectors);
#pragma unroll
    for (int k = 0; k < Cell::kVectors; ++k) {
      vectors[k] = unit < hidden ? source[(int64_t{group} * Cell::kVectors + k) * hidden + unit] : 0;
    }
    int longest = 0;
    for (int r = lane; r < rows * kTiles && first_row + r < p.batch; r += 32) {
      longest = max(longest, static_cast<int>(Row(p, call.arrays.lengths, group, first_row + r).length));
    }
    steps = __reduce_max_sync(kAllLanes, longest);
    const Row row(p, nullptr, group, 0);
    stride = static_cast<uint32_t>(row.reversed ? -row.stride : row.stride);
  }

  static JAXRNN_DEVICE Turn after(Turn turn) {
    return turn.tile + 1 < kTiles ? Turn{turn.tile + 1, turn.round} : Turn{0, turn.round + 1};
  }

  static JAXRNN_DEVICE Turn before(Turn turn) {
    return turn.tile > 0 ? Turn{turn.tile - 1, turn.round} : Turn{kTiles - 1, turn.round - 1};
  }

  JAXRNN_DEVICE int tile_row(int element) const { return thread / kUnits + element * kRowStep; }
  JAXRNN_DEVICE bool in_tile(int element) const { return element * kRowStep < spare_rows_; }
  // Whether any lane of this warp has a row in the tile. Warps without one skip the cell.
  JAXRNN_DEVICE bool warp_has_rows() const { return warp * 32 / kUnits < rows; }
  JAXRNN_DEVICE int batch_row(int tile, int element) const {
    return first_row + tile * rows + tile_row(element);
  }
  JAXRNN_DEVICE bool has_row(int tile, int element) const {
    return in_tile(element) && batch_row(tile, element) < call.problem.batch;
  }
  JAXRNN_DEVICE bool owns(int tile, int element) const { return unit < hidden && has_row(tile, element); }
  // The row's index in a [V, D, B, ...] array.
  JAXRNN_DEVICE int64_t state_row(int tile, int element) const {
    return group * call.problem.batch + batch_row(tile, element);
  }
  JAXRNN_DEVICE Row row(int tile, int element) const {
    return {call.problem, call.arrays.lengths, group, batch_row(tile, element)};
  }

  JAXRNN_DEVICE Cursor cursor(int tile, int element) const {
    if (!owns(tile, element)) return {0, 0};
    const Row r = row(tile, element);
    return {static_cast<uint32_t>(r.position(0)), static_cast<uint32_t>(r.length)};
  }
  JAXRNN_DEVICE uint32_t position(const Cursor& cursor, int step) const {
    return cursor.start + step * stride;
  }

  // This thread's unit at a position of a sequence: one that is real and H wide, one that is real
  // and G·H wide, or one that is float and H wide.
  JAXRNN_DEVICE char* in_real(const void* sequence, uint32_t position) const {
    return in(sequence, position, call.widths.real, unit_bytes);
  }
  JAXRNN_DEVICE char* in_gates(const void* sequence, uint32_t position) const {
    return in(sequence, position, call.widths.gates, unit_bytes);
  }
  JAXRNN_DEVICE char* in_acc(const void* sequence, uint32_t position) const {
    return in(sequence, position, call.widths.acc, unit_bytes * (sizeof(float) / sizeof(Real)));
  }

  // Zero, but only once all of `value` is computed. Global loads share one scoreboard, so a thread
  // that issues the next turn's before it has used up this turn's ends up waiting for both. The
  // assembler does just that, unless the new addresses depend on the old data.
  template <class Value>
  JAXRNN_DEVICE uint32_t zero_after(const Value& value) const {
    uint32_t words[sizeof(Value) / 4], any = 0;
    memcpy(words, &value, sizeof(words));
#pragma unroll
    for (uint32_t word : words) any |= word;
    return any & opaque_zero();
  }

  // A loaded number, in a register other than the one that the next load needs.
  JAXRNN_DEVICE float decode(uint32_t bits) const {
    return from_bits<Real>(sizeof(Real) == 4 ? bits ^ opaque_zero() : bits);
  }

  JAXRNN_DEVICE void prefetch(const Cursor& cursor, uint32_t step) const {
    prefetch_to_l2_if(cursor.runs(step), prefetched_ + uint64_t{position(cursor, step)} * prefetched_width_);
  }

  JAXRNN_DEVICE void load_gates_if(bool wanted, uint32_t (&bits)[kGates], const void* sequence, uint32_t position) const {
    const char* gate = in_gates(sequence, position);
#pragma unroll
    for (int k = 0; k < kGates; ++k, gate += call.widths.real) bits[k] = load_bits_if<Real>(wanted, gate);
  }
  JAXRNN_DEVICE void store_gates_if(bool wanted, void* sequence, uint32_t position, const float (&values)[kGates]) const {
    char* gate = in_gates(sequence, position);
#pragma unroll
    for (int k = 0; k < kGates; ++k, gate += call.widths.real) store_rounded_if<Real>(wanted, gate, values[k]);
  }
  JAXRNN_DEVICE uint32_t load_reset_if(bool wanted, uint32_t position) const {
    return load_bits_if<uint8_t>(wanted && call.arrays.resets, call.arrays.resets + position);
  }

  JAXRNN_DEVICE State<float> load_state(const void* h, const void* c, int tile, int element) const {
    const int64_t offset = state_row(tile, element) * hidden + unit;
    const bool own = owns(tile, element);
    return {own && h ? static_cast<const float*>(h)[offset] : 0,
            Cell::kHasC && own && c ? static_cast<const float*>(c)[offset] : 0};
  }

  JAXRNN_DEVICE void store_state(void* h, void* c, int tile, int element, const State<float>& state) const {
    const int64_t offset = state_row(tile, element) * hidden + unit;
    static_cast<float*>(h)[offset] = state.h;
    if (Cell::kHasC) static_cast<float*>(c)[offset] = state.c;
  }

  // Calls `clear(position)` for each position past the row's length.
  template <class Clear>
  JAXRNN_DEVICE void for_padding(int tile, int element, Clear clear) const {
    const Row r = row(tile, element);
#pragma unroll 1
    for (int64_t t = r.length; t < call.problem.steps; ++t) clear(static_cast<uint32_t>(r.origin + t * r.stride));
  }

  JAXRNN_DEVICE bool has_second_slab() const { return kGrid && layout().slabs(blocks) > 1; }
  JAXRNN_DEVICE Packet second_slab(int fragment) const { return load_shared<Packet>(slab_address(fragment)); }

  // An address in the scratch area of even rounds. `half(round)` leads to the round's own.
  JAXRNN_DEVICE uint32_t scratch(int byte) const { return pinned(shared + layout().scratch_at() * kPacketBytes + byte); }
  static JAXRNN_DEVICE uint32_t half(uint32_t round) { return round % 2 * layout().half_packets() * kPacketBytes; }
  JAXRNN_DEVICE Packet* ring() const { return call.ring + index * layout().ring_packets(blocks); }

  // The boxes through which the product's data passes. `packets` come to each in each round.
  JAXRNN_DEVICE auto boxes(int packets) const {
    if constexpr (kGrid) {
      return GlobalBoxes{ring(), kTiles, layout().box_packets(blocks), kBackward, rank, kBackward ? 0 : opaque_zero()};
    } else {
      return SharedBoxes{shared, layout(), packets, blocks};
    }
  }

 private:
  JAXRNN_DEVICE uint32_t opaque_zero() const { return call.first_item >> 31; }

  static JAXRNN_DEVICE char* in(const void* sequence, uint32_t position, uint32_t width, uint32_t byte) {
    return static_cast<char*>(const_cast<void*>(sequence)) + (uint64_t{position} * width + byte);
  }

  JAXRNN_DEVICE uint32_t slab_address(int fragment) const {
    return shared + (layout().slab_at() + fragment * kThreads + thread) * kPacketBytes;
  }

  // Eight lanes share a sector of each input, so each lane prefetches just one of them.
  JAXRNN_DEVICE void choose_prefetch() {
    const Arrays& a = call.arrays;
    const int input = lane % 8;
    const char* first;
    uint32_t width = call.widths.gates;
    if constexpr (kBackward) {
      first = in_gates(a.saved, 0) + input % kGates * call.widths.real;
      if (input == 4 && Cell::kHasExtra) first = in_acc(a.extra, 0), width = call.widths.acc;
      if (input == 5 && Cell::kNeedsH) first = in_real(a.h_seen, 0), width = call.widths.real;
      if (input == 6 && a.dy) first = in_real(a.dy, 0), width = call.widths.real;
    } else {
      first = in_gates(a.gates, 0) + input % kGates * call.widths.real;
    }
    prefetched_ = pinned(first);
    prefetched_width_ = kBackward ? pinned(width) : width;
  }

  JAXRNN_DEVICE void load_weights() {
    const int slabs = kGrid ? layout().slabs(blocks) : 1, warps = blocks * kWarps;
    const Packet* packed = call.weights + group * layout().weight_packets(blocks);
    const Packet* own = packed + (rank * kWarps + warp) * slabs * kFragments * 32 + lane;
#pragma unroll
    for (int f = 0; f < kFragments; ++f) weights[f] = own[f * 32];
    if (has_second_slab()) {
#pragma unroll 8
      for (int f = 0; f < kFragments; ++f) store_shared(slab_address(f), own[(kFragments + f) * 32]);
    }
    if constexpr (kScaled) {
      const auto* scales = reinterpret_cast<const float*>(packed + warps * slabs * kFragments * 32);
      weight_unscale = scales[rank * kWarps + warp];
    }
  }

  const int spare_rows_ = pinned(rows - thread / kUnits);
  const char* prefetched_;
  uint32_t prefetched_width_;
};

// An unrolled loop, which lets the arrays that it indexes stay in registers.
template <int kCount, class Visit>
JAXRNN_DEVICE void for_each(Visit visit) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) visit(i);
}

// Calls `visit(tile, element)` for every row of a thread.
template <class AnyTeam, class Visit>
JAXRNN_DEVICE void for_each_element(Visit visit) {
  for_each<AnyTeam::kTiles * AnyTeam::kElements>([&](int i) { visit(i / AnyTeam::kElements, i % AnyTeam::kElements); });
}

}  // namespace jaxrnn::gpu
