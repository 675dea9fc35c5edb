// The shapes of the tensor-core kernels, and how each divides the cells' work.
//
// A *team* of blocks holds one group's recurrent weights and runs some of its batch rows through
// all T steps. Each block owns `units` hidden units. The rows come in *tiles* that take turns, so
// that one tile is multiplied while another is in the cell or in flight.
#pragma once

#include <algorithm>
#include <iterator>

#include "plan/problem.h"

namespace jaxrnn {

// How a team's blocks pass data. With `Shape::direct`, it names the shape's family of kernels.
enum class Exchange {
  kBlock,     // not at all
  kCluster,   // through distributed shared memory
  kGrid,      // through L2, a packet to a thread
  kBulk,      // through L2, in bulk copies: a longer trip, but far more rows at a time
  kWide,      // not at all, and the block takes more rows, without roles
  kStreamed,  // through L2, and so do the weights that the block cannot hold
};

struct Shape {
  Exchange exchange;
  int units;
  // A count that is known when compiling makes a turn much shorter. 0 leaves it to the plan.
  int tiles;
  int width = 1;  // the units that one cell thread takes, which share the cost of its turn
  // This many blocks share the backward product's gate gradients. That costs a second exchange,
  // and divides the traffic of partial sums by as much.
  int squad = 1;
  bool direct = false;  // of a block or a cluster: see direct_layout.h
};

constexpr int kLargestBlock = 128;  // the most units that one block holds whole
constexpr int kLargestHeld = 2048;  // and that a team does
// The workspace is sized before the device is known, so no grid has more blocks than this.
constexpr int kLargestGrid = 192;
constexpr int kWideRows = 16;

// clang-format off
inline constexpr Shape kShapes[] = {
    //                   units  tiles  width  squad  direct
    {Exchange::kBlock,      64,     1},
    {Exchange::kBlock,      64,     1,     2},
    {Exchange::kBlock,     128,     1},
    {Exchange::kBlock,     128,     1,     2},
    {Exchange::kCluster,    32,     1},
    {Exchange::kCluster,    32,     2,     2},
    {Exchange::kCluster,    64,     1,     2},
    {Exchange::kCluster,   128,     1,     2},
    {Exchange::kGrid,       16,     1},
    {Exchange::kGrid,       16,     2},
    {Exchange::kGrid,       16,     0},
    {Exchange::kGrid,       16,     0,     1,     4},
    {Exchange::kBulk,       16,     0,     2,     4},
    {Exchange::kWide,      128,     1,     4},
    {Exchange::kStreamed,   16,     2,     2,     4},
    {Exchange::kStreamed,   24,     2,     4,     4},
    {Exchange::kStreamed,   32,     1,     4,     4},
    {Exchange::kStreamed,   32,     2,     4,     4},
    {Exchange::kStreamed,   64,     2,     4,     4},
    {Exchange::kBlock,     128,     1,     1,     1,   true},
    {Exchange::kCluster,    32,     1,     1,     1,   true},
    {Exchange::kCluster,    32,     1,     2,     1,   true},
    {Exchange::kCluster,    64,     1,     1,     1,   true},
    {Exchange::kCluster,    64,     1,     2,     1,   true},
    {Exchange::kCluster,    64,     2,     2,     1,   true},
};
// clang-format on
constexpr int kShapeCount = std::size(kShapes);

// A block has two *roles*, multiplying and applying the cell. At most this many warps play each.
constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kPacketBytes = 16;  // the unit of every exchange: what one thread moves at once

constexpr int kGatesAtOnce = 8;  // the most whose sums a warp holds

// A *deep* cell has several products, with more gates in all than that: layers on one cycle.
constexpr bool is_deep(const CellSizes& cell) {
  return cell.products > 1 && cell.gates > kGatesAtOnce;
}

// The gates that buffers and panels are sized for. A deep cell's products take turns in them.
constexpr int gates_at_once(const CellSizes& cell) {
  if (!is_deep(cell)) return cell.gates;
  int most = 4;
  for (int k = 0; k < cell.products; ++k) most = std::max(most, cell.shapes[k].gates);
  return most;
}

// A shape in one pass of one cell and type: the base of every family's *layout*.
//
// All that differs between the families of kernels is in those structs: PacketLayout (block,
// cluster and grid), DirectLayout (block and cluster), BulkLayout, WideLayout and StreamedLayout.
// `with_layout` in tensor_plan.h picks one, and the planner, the printer and the launcher then ask
// it, never which family it is. This struct gives the usual answers, and a family hides those that
// it answers otherwise.
struct Tiling : Shape {
  int gates, states, totals, burden, phases, reductions;
  bool backward, deep;
  // float32 is multiplied as float16, which has TF32's precision, under power-of-two scales.
  bool scaled;
  // An operand with no bound that all blocks know travels with its scales, as gradients do.
  bool self_scaled;

  constexpr Tiling(const Shape& shape, const CellSizes& cell, Dtype dtype, bool backward)
      : Shape(shape),
        gates(gates_at_once(cell)),
        states(cell.states),
        totals(cell.totals),
        burden(cell.burden),
        phases(cell.phases()),
        reductions(cell.reductions),
        backward(backward),
        deep(is_deep(cell)),
        scaled(dtype == Dtype::kFloat32),
        self_scaled(scaled && !backward && !cell.bounded),
        row_threads_(units / width),
        unit_step_(row_threads_),
        rows_(std::min(8, kThreads / row_threads_)),
        most_tiles_(tiles ? tiles : 8) {}

  // What the family needs of a device and of a problem.
  static constexpr bool kNeedsWarpgroups = false, kNeedsRolesApart = false;
  static constexpr int kMostOperations = INT32_MAX;  // of the program
  static constexpr bool kFormsGates = false;         // whether it can form x·W from `features`
  static constexpr bool kNeedsFullTiles = true;      // whether the batch must reach every tile
  // What fits one block never gains from a trip through L2, nor a block from twice the units that
  // it needs.
  constexpr bool suits(int64_t hidden) const {
    if (grid()) return hidden > kLargestBlock;
    return exchange != Exchange::kBlock || units < kLargestBlock || 2 * hidden > kLargestBlock;
  }
  // Whether it must make do with the workspace that the other shapes ask for. For a deep cell
  // that is the portable kernel's, which is all that a stored export of one may have.
  constexpr bool borrows_room(int64_t /*hidden*/) const { return deep; }
  // Whether a team of that many blocks has a place for every weight.
  constexpr bool holds_weights(int /*blocks*/) const { return true; }

  // Whether each packet of the operand carries a scale (gpu/tensor/packet/self_scaled.cuh).
  constexpr bool packet_scales() const { return false; }
  // Whether an operand with no bound keeps the digits of each run of 32 units, however large the
  // others are, or else stops its row.
  constexpr bool keeps_runs_apart() const { return true; }

  // How it runs.
  static constexpr bool kOrdersRows = true;  // whether it has the code to follow a RowOrder
  // Whether it moves the caller's sequences, and its weights, in vectors that must be aligned.
  static constexpr bool kVectorSequences = false, kVectorWeights = false;
  // Whether a team takes so many rows at once that ordering them by length gains little.
  constexpr bool takes_many_rows() const { return grid(); }
  constexpr int block_threads(bool roles_apart) const { return (1 + roles_apart) * kThreads; }
  // How many blocks share a multiprocessor that has `available` bytes of shared memory.
  constexpr int blocks_together(int /*available*/) const { return 1; }
  constexpr int start_microseconds() const { return grid() ? 3 : 0; }  // beyond any launch's

  // Its source is gpu/<kFolder>/kernels.cuh, after the constants given to `define(name, value)`.
  static constexpr const char* kFolder = "tensor";
  template <class Define>
  constexpr void constants(Define define, int /*shared_bytes*/, bool roles_apart) const {
    define("kRolesApart", roles_apart);
  }

  // What `jaxrnn.explain` says of it.
  static constexpr const char* kReason =
      "the recurrent weights stay on the tensor cores for all steps";
  static constexpr const char* kNote = "";

  // Whether a step has several segments. Its numbers then stay in registers, so a crew has one
  // tile.
  constexpr bool segmented() const { return phases > 1 || reductions > 0; }
  constexpr bool bulk() const { return exchange == Exchange::kBulk; }
  constexpr bool wide() const { return exchange == Exchange::kWide; }
  // Whether a team's blocks meet through L2, which takes a cooperative launch, or as a cluster.
  constexpr bool grid() const {
    return exchange == Exchange::kGrid || exchange == Exchange::kBulk ||
           exchange == Exchange::kStreamed;
  }
  constexpr bool cluster() const { return exchange == Exchange::kCluster; }

  // A tile has a cell thread for every unit, and no more rows than the MMA has columns. Where that
  // leaves threads over, they form a second *crew*, which takes every other tile.
  constexpr int row_threads() const { return row_threads_; }
  // From one of a thread's units to the next. Neighbouring lanes must fill whole sectors.
  constexpr int unit_step() const { return unit_step_; }
  constexpr int rows() const { return rows_; }
  constexpr int crew_threads() const { return rows() * row_threads(); }
  constexpr int crews() const { return kThreads / crew_threads(); }
  // Whether each crew meets the product on its own, or all attend every meeting.
  constexpr bool crews_apart() const { return backward || cluster(); }
  constexpr int most_tiles() const { return most_tiles_; }

  // A cell thread's *record* of a tile, which it keeps between turns: its cursor, states and
  // totals.
  constexpr int state_packets() const { return ceil_div(width * states, 4); }
  constexpr int total_packets() const { return ceil_div(width * totals, 4); }
  constexpr int record_packets() const { return 1 + state_packets() + total_packets(); }
  constexpr int records_packets(int live_tiles) const {
    return live_tiles * record_packets() * crew_threads();
  }

 protected:
  int row_threads_, unit_step_, rows_, most_tiles_;  // a family's constructor may change them
};

}  // namespace jaxrnn
