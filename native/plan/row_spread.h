// How the portable kernels spread a batch over teams of blocks.
#pragma once

#include <algorithm>

#include "plan/problem.h"

namespace jaxrnn {

constexpr int64_t kMostTeams = 1 << 20;

struct RowSpread {
  int rows;       // in a tile
  int teams;      // in the launch
  int64_t waves;  // the tiles that run one after another
};

// Spreads the rows over all `at_once` teams that can run together, and then evens out the waves.
// Example: 100 rows, 8 teams and at most 8 rows to a tile need 2 waves, so a tile gets 7 rows.
inline RowSpread spread_rows(const Problem& p, int at_once, int64_t most_rows, int team_blocks) {
  const int64_t waves = ceil_div(p.groups * ceil_div(p.batch, most_rows), at_once);
  const int rows = static_cast<int>(ceil_div(p.batch, waves * at_once / p.groups));
  const int64_t tiles = p.groups * ceil_div(p.batch, rows);
  // Blocks that wait for each other must all run at once.
  return {rows, static_cast<int>(std::min<int64_t>(tiles, team_blocks > 1 ? at_once : kMostTeams)),
          waves};
}

}  // namespace jaxrnn
