// How the TF32 backup divides a problem. hand_over.h says when it runs.
//
// A *team* of blocks takes a *batch* of one group's rows through their remaining steps, and keeps
// nothing on chip. Its blocks share each product by tiles, and then the cell by runs of units.
// With few tiles, the depth is cut into *parts* too, whose sums the cell adds in a fixed order.
#pragma once

#include <algorithm>

#include "plan/problem.h"

namespace jaxrnn {

constexpr int kBackupThreads = 256;
constexpr int kBackupDepth = 32;  // of one stage in shared memory
constexpr int kMostBackupParts = 16;
constexpr int kBackupCounterWords = 32;  // a cache line

// What a block multiplies at once. The kernel is compiled for it.
struct BackupTile {
  int outputs, rows;
  int stages;
  bool compensated;  // three TF32 products stand for one in float32

  constexpr int stage_words() const { return (outputs + rows) * kBackupDepth; }
  constexpr int shared_bytes() const { return stages * stage_words() * 4; }
};

// How a team shares one product.
struct BackupProduct {
  int row_tiles, tiles;
  int stages;  // of the whole depth
  int parts;

  // `room` is the count of words that the sums may take.
  JAXRNN_INLINE BackupProduct(const BackupTile& tile, int team, int rows, int depth, int outputs,
                              int room)
      : row_tiles(ceil_div(rows, tile.rows)),
        tiles(row_tiles * ceil_div(outputs, tile.outputs)),
        stages(ceil_div(depth, kBackupDepth)),
        parts(1) {
    // It tries the counts of parts that give each block one item, and two. For example, 16 tiles on
    // 132 blocks are cut into 8 or 16 parts. More would only add partial sums.
    const int most = std::min(std::min(kMostBackupParts, stages), room / pitch(outputs) / rows);
    for (int waves = 1; waves <= 2; ++waves) {
      const int count = std::max(std::min(most, waves * team / tiles), 1);
      if (words(tile, team, count) < words(tile, team, parts)) parts = count;
    }
  }

  // The words that the busiest block loads and stores, if there are `count` parts. It loads its
  // stages, and each partial sum is stored once and loaded once.
  JAXRNN_INLINE int64_t words(const BackupTile& tile, int team, int count) const {
    return int64_t{ceil_div(tiles * count, team)} *
           (ceil_div(stages, count) * tile.stage_words() + 2 * tile.outputs * tile.rows);
  }

  // The words from one row of `numbers` to the next, so that each begins at a multiple of 16 bytes.
  static constexpr int pitch(int numbers) { return round_up(numbers, 4); }
};

struct BackupPlan {
  BackupTile tile;
  int teams, team;  // the count of teams, and of a team's blocks
  int batch;        // the most rows that a team takes at once

  // A team's share of the workspace begins with its barrier's counter and its list of rows. These
  // are the 32-bit words at which the other arrays begin, and at which the share ends.
  int operands_at, carried_at, features_at, gates_at, sums_at, words;
  double step_clocks;  // as in PortablePlan
};

// How many units a thread steps at once, so that their loads overlap. It is fewer where a unit
// holds many numbers in registers.
constexpr int backup_units(const CellSizes& cell) {
  const int numbers = cell.slots + cell.states + cell.vectors + cell.totals + cell.carried +
                      cell.gates / cell.phases();
  return numbers <= 24 ? 4 : numbers <= 40 ? 2 : 1;
}

// The threads that share a run of units: at most a warp, but for reductions the whole block.
constexpr int backup_lanes(const CellSizes& cell, int64_t hidden) {
  int lanes = 32;
  while (lanes > 8 && lanes / 2 * backup_units(cell) >= hidden) lanes /= 2;
  return cell.reductions ? kBackupThreads : lanes;
}

// The kernel's argument.
struct BackupLaunch {
  Problem problem;
  BackupPlan plan;
  Arrays arrays;
};

}  // namespace jaxrnn
