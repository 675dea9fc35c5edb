// What both roles know: the block's place in its team, the order of turns, and where they meet.
#pragma once

#include "gpu/tensor/mixing.cuh"
#include "plan/tensor_launch.h"

namespace jaxrnn::gpu {

// One product of one tile. Rounds count the products in the order in which the pass takes them.
struct Turn {
  int tile;
  uint32_t round;

  // Each tile has two of every mailbox, for alternate rounds.
  JAXRNN_DEVICE uint32_t slot() const { return 2 * tile + round % 2; }
};

// A block's rank in its team, and that team's rows.
struct BlockPlace {
  int rank, index, group, first_row;

  JAXRNN_DEVICE BlockPlace(const TensorLaunch& call, uint32_t blocks, bool ordered = false,
                           bool grid = false) {
    const uint32_t block = block_index(), shares = call.plan.shares,
                   item = call.first_item + block / blocks;
    rank = block % blocks, index = block / blocks;
    group = item / shares, first_row = item % shares * call.plan.rows * call.plan.tiles;
    if (ordered && !grid) {  // the groups take turns, so that the long rows of all start first
      const uint32_t groups = call.problem.groups;
      group = item % groups, first_row = item / groups * call.plan.rows * call.plan.tiles;
    }
    // With an early return in place of this, the assembler spills the weights.
    if (ordered && call.order.passes_over()) first_row = call.problem.batch;
  }
};

// Whether a window must return at once, because the one before has left rows. It passes that on.
JAXRNN_DEVICE bool halts(const TensorLaunch& call) {
  const int32_t* const before = call.arrays.unfinished_before;
  if (!chosen::kWindow || !before || !before[0]) return false;
  if (threadIdx.x == 0 && blockIdx.x == 0) call.arrays.unfinished[0] = 1;
  return true;
}

// The tensor cores hand over a row whose watched operand reaches this size (watch.cuh).
constexpr float kLargestOperand = 0x1p12f;

// The same limit for the initial state of a cell that has a bound.
template <class Cell>
JAXRNN_DEVICE float largest_initial_state() {
  return kLargestOperand * CommonMath::max<float>(Cell::bound(), 1);
}

// The scales of a group's packed weights, with what the packing kernel found.
template <class T>
JAXRNN_DEVICE Packet* survey_words(const TensorLaunch& call, int64_t group) {
  return static_cast<Packet*>(call.weights) + group * weight_packets(T::layout(), T::blocks) +
         weight_scales_at(T::layout(), T::blocks);
}

// How a group's weights mix the units, by the packing kernel's survey. The whole warp must call it.
template <class T>
JAXRNN_DEVICE Mixing find_mixing(const TensorLaunch& call, int group) {
  if constexpr (T::kScaled) {
    float reach = kLargestOperand;
    if constexpr (T::kBounded) reach = largest_initial_state<typename T::Cell>();
    return mixing_of<weight_scales(T::layout(), T::blocks)>(survey_words<T>(call, group), reach);
  }
  return Mixing::kDense;
}

// Whether a kernel runs any step with the weights that it has found. A bounded operand is watched
// unit by unit.
template <class T>
JAXRNN_DEVICE bool takes_weights(const T& team) {
  if (T::kBounded) return team.mixing <= Mixing::kSparse;
  return team.mixing <= (T::layout().keeps_runs_apart() ? Mixing::kBlocks : Mixing::kDense);
}

template <class CellType, class RealType, int kShape, int kHidden, bool kApart,
          bool kInOrder = false>
struct Team : BlockPlace {
  using Cell = CellType;
  using Real = RealType;
  using Operand = OperandOf<Real>;
  static constexpr bool kBackward = Cell::kBackward;
  // Where registers can move between warps, each role has warps of its own and the two overlap.
  // Elsewhere the weights leave no room for more threads, and the same warps play both in turn.
  // So they do in a direct kernel, whose first warps are movers.
  static constexpr bool kDirect = kShapes[kShape].direct, kRolesApart = kApart && !kDirect;
  static constexpr int kMovers = kDirect ? kMoverThreads : 0;
  static constexpr int kBlockThreads = kMovers + (kRolesApart ? 2 * kThreads : kThreads);
  static constexpr Exchange kExchange = kShapes[kShape].exchange;
  static constexpr bool kBlock = kExchange == Exchange::kBlock,
                        kCluster = kExchange == Exchange::kCluster,
                        kGrid = kExchange == Exchange::kGrid, kBulk = kExchange == Exchange::kBulk;
  static constexpr bool kStreamed = kExchange == Exchange::kStreamed;
  using Layout = std::conditional_t<
      kStreamed, StreamedLayout,
      std::conditional_t<kBulk, BulkLayout,
                         std::conditional_t<kDirect, DirectLayout, PacketLayout>>>;
  static constexpr Layout layout() {
    if constexpr (kStreamed || kDirect) {
      return {kShapes[kShape], Cell::sizes(), kDtypeOf<Real>, kBackward, kHidden};
    } else {
      return {kShapes[kShape], Cell::sizes(), kDtypeOf<Real>, kBackward};
    }
  }
  static constexpr bool kScaled = layout().scaled, kSelfScaled = layout().self_scaled;
  // Whether the operand travels under a scale that follows from its bound.
  static constexpr bool kBounded = kScaled && !kSelfScaled && !kBackward;
  static constexpr int kWidth = layout().width, kUnitStep = layout().unit_step(),
                       kRowThreads = layout().row_threads();
  static constexpr int kGates = layout().gates, kStates = layout().states;
  static constexpr int kPhases = Cell::sizes().phases();
  static constexpr int kUnits = layout().units, kRows = layout().rows();
  static constexpr int kTiles = layout().tiles;  // 0 if the plan decides
  static constexpr int kCrews = layout().crews(), kCrewThreads = layout().crew_threads();
  static constexpr bool kCrewsApart = layout().crews_apart();
  static constexpr bool kOneTileEach = kTiles && kTiles <= kCrews;

  static constexpr bool kOrdered = kInOrder;  // whether it follows the call's RowOrder

  static constexpr int hidden = kHidden, blocks = layout().team_blocks(kHidden);
  // No cell thread has a unit from kReach on. Those past their block's units count as past all.
  static constexpr bool kSpareThreads = kRowThreads * kWidth > kUnits;
  static constexpr int kReach = blocks * kUnits + kSpareThreads * kWidth;
  static JAXRNN_DEVICE int unit_of(int rank, int local_unit) {
    return kSpareThreads && local_unit >= kUnits ? blocks * kUnits : rank * kUnits + local_unit;
  }

  const TensorLaunch& call;
  const uint32_t shared;
  const Mixing mixing;
  const int thread = (threadIdx.x - kMovers) % kThreads, lane = thread % 32;  // within its role
  const int warp = __shfl_sync(kAllLanes, thread / 32, 0) & (kWarps - 1);     // known to be uniform
  const int rows = call.plan.rows, tiles = kTiles ? kTiles : call.plan.tiles;
  const uint32_t steps =
                     takes_weights(*this) ? round_up(longest_row(), kDirect ? kUnrolled : 1) : 0,
                 rounds = steps * kPhases;

  // A cell thread has kWidth units of one row in each of its crew's tiles. Units run along the
  // lanes, so that global memory is read and written in whole sectors.
  const int crew = kTiles == 1 || kCrews == 1 ? 0 : warp * 32 / kCrewThreads,
            tile_row = thread / kRowThreads % kRows;
  const int local_unit = thread % kRowThreads * (kUnitStep == 1 ? kWidth : 1),
            unit = unit_of(rank, local_unit);
  const bool warp_has_rows = warp * 32 / kRowThreads % kRows < rows;
  // Warps with no rows sit out, unless they help to send h around a cluster.
  static constexpr bool kAllCellWarps = kCluster && !kBackward;
  const bool plays_cells = warp * 32 / kCrewThreads < tiles && (kAllCellWarps || warp_has_rows);

  // A kernel whose warps split into roles makes a Team twice: once to open its barriers, and again
  // by `anew` for each role. Only a Team that `runs` steps waits to read the survey of the weights.
  // The first is given the mixing that no kernel takes, and so has no steps.
  JAXRNN_DEVICE Team(const TensorLaunch& call, uint32_t shared,
                     bool runs = kBulk || !(kRolesApart || kDirect))
      : BlockPlace(call, blocks, kOrdered, layout().grid()),
        call(call),
        shared(shared),
        mixing(runs ? find_mixing<Team>(call, group) : Mixing::kUneven) {}

  // The same, for a role. The assembler may spill what lives across a change of registers.
  JAXRNN_DEVICE Team anew() const { return {call, shared, true}; }

  // The batch row in one of a group's places.
  JAXRNN_DEVICE int row_at(int of_group, int place) const {
    return kOrdered ? call.order.row(call.problem, of_group, place) : place;
  }
  JAXRNN_DEVICE int row_warps() const { return ceil_div(rows * kRowThreads, 32); }  // in a crew
  JAXRNN_DEVICE bool crew_has(Turn turn) const { return turn.tile % kCrews == crew; }

  // The next turn of all tiles, and that of the same crew's.
  JAXRNN_DEVICE Turn after(Turn turn) const { return next(turn, 1, 0); }
  JAXRNN_DEVICE Turn crews_next(Turn turn) const {
    return kOneTileEach ? Turn{turn.tile, turn.round + 1} : next(turn, kCrews, crew);
  }

  // Calls `visit(turn, phase)` for every turn of the tiles `first`, `first + kStride`, and so on.
  template <int kStride, class Visit>
  JAXRNN_DEVICE void for_turns(int first, Visit visit) const {
    for (uint32_t begun = 0; begun != rounds; begun += kPhases) {
      for_indices<kPhases>([&](auto phase) {
        const uint32_t round = begun + phase.value;
        if constexpr (kTiles > 0) {
          for_each<ceil_div(kTiles, kStride)>(
              [&](int i) { visit(Turn{first + i * kStride, round}, phase); });
        } else {
#pragma unroll 1
          for (int tile = first; tile < tiles; tile += kStride) visit(Turn{tile, round}, phase);
        }
      });
    }
  }

  // The roles hand work over by meeting at a barrier. Both wait: passing without a wait would gain
  // a few percent on some shapes, but racecheck cannot follow it. With the roles in the same warps,
  // the product's side alone is enough.
  JAXRNN_DEVICE void meet_cells(Turn turn) const {
    if constexpr (kDirect) {
      wait_at_barrier(1, 32 * layout().warps());
    } else {
      kRolesApart ? wait_at_barrier(meeting(turn), meeting_threads_) : __syncthreads();
    }
  }
  JAXRNN_DEVICE void meet_product(Turn turn) const {
    if (kRolesApart) wait_at_barrier(meeting(turn), meeting_threads_);
  }
  static JAXRNN_DEVICE void sync_product() { wait_at_barrier(1, 32 * Layout::kProductWarps); }
  // A barrier for the cells' sake, which the warps that would wait for them anyway pass too (see
  // `stand_by`). Racecheck loses a meeting of all warps if some pass another barrier during it.
  JAXRNN_DEVICE void sync_all() const {
    wait_at_barrier(2, kRolesApart ? meeting_threads_ : kThreads);
  }
  JAXRNN_DEVICE void sync_crew() const {
    kRolesApart ? wait_at_barrier(4 + crew, kCrewThreads) : sync_all();
  }

  JAXRNN_DEVICE uint32_t staging(int byte) const { return at(layout().staging_at(), byte); }
  JAXRNN_DEVICE uint32_t buffers(int byte) const { return at(layout().buffers_at(tiles), byte); }
  JAXRNN_DEVICE uint32_t at(int packet, int byte) const {
    return pinned(shared + packet * kPacketBytes + byte);
  }
  JAXRNN_DEVICE const Packet* weights() const {
    return static_cast<const Packet*>(call.weights) + group * weight_packets(layout(), blocks);
  }
  JAXRNN_DEVICE Packet* ring() const {
    return static_cast<Packet*>(call.ring) + index * layout().ring_packets(blocks, tiles);
  }

  // A zero that the assembler cannot see through, to give it dependences that it would not keep.
  JAXRNN_DEVICE uint32_t opaque_zero() const { return call.first_item >> 31; }

  // Zero, but only once all of `values` are computed. Global loads share one scoreboard, so a
  // thread that issues the next turn's before it has used up this turn's ends up waiting for both.
  // The assembler does just that, unless the new addresses depend on the old data.
  template <int kCells, int kCount>
  JAXRNN_DEVICE uint32_t zero_after(const float (&values)[kCells][kCount]) const {
    uint32_t any = 0;
    for_each<kCells * kCount>(
        [&](int n) { any |= __float_as_uint(values[n / kCount][n % kCount]); });
    return any & opaque_zero();
  }

  // How many of kCount things are this one's, if kSharers take them in turn from `first` on.
  template <int kCount, int kSharers>
  static JAXRNN_DEVICE int share(int first) {
    return kCount / kSharers + (kCount % kSharers && first < kCount % kSharers);
  }

 private:
  JAXRNN_DEVICE Turn next(Turn turn, int stride, int first) const {
    const bool wraps = turn.tile + stride >= tiles;
    return {wraps ? first : turn.tile + stride, turn.round + wraps};
  }

  JAXRNN_DEVICE uint32_t longest_row() const {
    const Problem& p = call.problem;
    if (!call.arrays.lengths) return static_cast<uint32_t>(p.steps);
    uint32_t longest = 0;
    for (int r = lane; r < rows * tiles && first_row + r < p.batch; r += 32) {
      const Row row(p, call.arrays.lengths, group, row_at(group, first_row + r));
      longest = max(longest, static_cast<uint32_t>(row.length));
    }
    return largest_of_lanes<32>(longest);
  }

  static JAXRNN_DEVICE int meeting(Turn turn) { return 2 + (kCrewsApart ? turn.tile % kCrews : 0); }

  const int meeting_threads_ =
      kAllCellWarps ? kThreads + kCrewThreads
                    : pinned(32 * (kWarps + (kCrewsApart ? 1 : min(tiles, kCrews)) * row_warps()));
};

}  // namespace jaxrnn::gpu
