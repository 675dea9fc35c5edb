// How the teams of a call with lengths take its rows. The kernels include this.
//
// A team stops at its longest row. Where teams wait for one another, they therefore take the rows
// longest first, so that short rows share a team. Nothing is copied: they read an array of indices.
//
// Teams that take many rows at once gain little by that, so a call may have a *spare* plan with
// more waves. Both are launched, and the one that these lengths make slower takes no rows.
#pragma once

#include "plan/problem.h"

namespace jaxrnn {

// An estimate for rows that are all full.
struct Pace {
  float microseconds;
  int waves;

  // In proportion to that, when the longest row and the mean row are so long.
  JAXRNN_INLINE float at(float longest, float mean) const {
    return microseconds * (longest > mean * waves ? longest / waves : mean);
  }
};

struct RowOrder {
  // Its place at the start of the workspace: the choice, in a cache line of its own, and the rows.
  static constexpr int kLineBytes = 128;
  static constexpr Workspace room() { return {2 * kLineBytes, 0, sizeof(int32_t)}; }
  static constexpr int kThreads = 256;  // of a block that orders; each warp places one row

  int32_t* rows;    // [V, B]; null: as they are given
  int32_t* choice;  // of the plan that runs; null: there is only one
  int plan;         // this launch's: 1 for the spare
  Pace paces[2];

  JAXRNN_INLINE bool passes_over() const { return choice && *choice != plan; }

  // The batch row that a group's teams take in that place.
  JAXRNN_INLINE int row(const Problem& p, int group, int place) const {
    return rows ? rows[group / p.directions * p.batch + place] : place;
  }
};

}  // namespace jaxrnn
