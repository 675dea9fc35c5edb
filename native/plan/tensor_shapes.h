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

// How a team's blocks pass data.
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

// A shape in one pass of one cell and type.
struct Tiling : Shape {
  int gates, states, totals, burden, phases, reductions;
  bool backward;
  // float32 is multiplied as float16, which has TF32's precision, under power-of-two scales.
  bool scaled;
  // An operand with no bound that all blocks know travels with its scales, as gradients do.
  bool self_scaled;

  constexpr Tiling(const Shape& shape, const CellSizes& cell, Dtype dtype, bool backward)
      : Shape(shape),
        gates(cell.gates),
        states(cell.states),
        totals(cell.totals),
        burden(cell.burden),
        phases(cell.phases()),
        reductions(cell.reductions),
        backward(backward),
        scaled(dtype == Dtype::kFloat32),
        self_scaled(scaled && !backward && !cell.bounded) {}

  // Whether a step has several segments. Its numbers then stay in registers, so a crew has one
  // tile.
  constexpr bool segmented() const { return phases > 1 || reductions > 0; }
  constexpr bool bulk() const { return exchange == Exchange::kBulk; }
  constexpr bool wide() const { return exchange == Exchange::kWide; }
  constexpr bool streamed() const { return exchange == Exchange::kStreamed; }
  constexpr bool grid() const { return exchange == Exchange::kGrid || bulk() || streamed(); }

  // A tile has a cell thread for every unit, and no more rows than the MMA has columns. Where that
  // leaves threads over, they form a second *crew*, which takes every other tile.
  // Rows do not straddle warps, so a streamed shape's may end in threads with no unit.
  constexpr int row_threads() const {
    return streamed() ? round_up(units / width, 8) : units / width;
  }
  // From one of a thread's units to the next. Neighbouring lanes must fill whole sectors.
  constexpr int unit_step() const { return bulk() || streamed() ? 1 : row_threads(); }
  constexpr int rows() const {
    if (direct && exchange == Exchange::kCluster && !backward) return 4 * width;
    return wide() ? kWideRows : std::min(bulk() || streamed() ? 32 : 8, kThreads / row_threads());
  }
  constexpr int crew_threads() const { return rows() * row_threads(); }
  constexpr int crews() const { return kThreads / crew_threads(); }
  // Whether each crew meets the product on its own, or all attend every meeting.
  constexpr bool crews_apart() const { return backward || exchange == Exchange::kCluster; }
  constexpr int most_tiles() const { return tiles ? tiles : bulk() ? 4 : 8; }

  // A cell thread's *record* of a tile, which it keeps between turns: its cursor, states and
  // totals.
  constexpr int state_packets() const { return ceil_div(width * states, 4); }
  constexpr int total_packets() const { return ceil_div(width * totals, 4); }
  constexpr int record_packets() const { return 1 + state_packets() + total_packets(); }
  constexpr int records_packets(int live_tiles) const {
    return live_tiles * record_packets() * crew_threads();
  }
};

}  // namespace jaxrnn
