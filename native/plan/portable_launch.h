// How the portable kernels, which run on every card, divide a problem.
//
// A *tile* is a few batch rows of one group. A *team* of blocks runs a tile through all its steps,
// and each block of the team owns some hidden units and the columns of R that feed them. Forward,
// a block multiplies all of h by those columns. Backward, it multiplies its own gate gradients by
// their transpose, which gives its share of every unit's gradient.
#pragma once

#include <cstdint>

#include "plan/matrix_layout.h"
#include "plan/problem.h"

namespace jaxrnn {

// A thread's weights are a column of 4 × 4 *patches*: 4 outputs, each from 4 inputs.
constexpr int kPatchSide = 4;

// The most patches that a thread keeps in registers, and the rows that it multiplies in one pass
// over them.
JAXRNN_INLINE constexpr int register_patches(int acc_bytes) { return acc_bytes == 4 ? 8 : 2; }
JAXRNN_INLINE constexpr int rows_per_pass(int acc_bytes) { return acc_bytes == 4 ? 4 : 2; }

// 64-bit words that a thread has in flight while it waits for its team.
constexpr int kWordsInFlight = 8;

constexpr int kPointwiseThreads = 64;  // few, so that few units still reach many multiprocessors

// The general kernel's workspace, in H numbers a row: an operand, the gates, and what is carried.
JAXRNN_INLINE constexpr int general_lines(const CellSizes& cell) {
  return 1 + cell.gates + cell.carried;
}

enum class PortableKind {
  kGeneral,    // any size: a block to a row, and everything in global memory
  kResident,   // tiles and teams, with the weights on chip as far as they fit
  kPointwise,  // no product and no reduction: a thread to a unit
  kMatrix,     // resident, with 16-bit products on matrix cores
};

struct PortablePlan {
  PortableKind kind;  // a general or a pointwise plan uses only the teams' fields and the bytes
  int rows;           // in a tile
  int units;          // owned by a block
  int team;           // blocks in a team
  int teams;          // in the launch; each takes every `teams`-th tile

  MatrixLayout matrix;  // kMatrix only
  int steps_ahead;      // kPointwise only: the most that a thread fetches at once

  // kResident only. A block's product has 4·quads outputs and 4·slices·patches inputs, both padded
  // with zeros. One thread takes one quad of outputs and one slice of the inputs.
  int quads, slices;
  int patches;  // of a thread: first in registers, then in shared memory, then streamed
  int held_patches, shared_patches;  // the first two of those
  int shared_bytes;

  // The workspace holds the packed weights, and then the teams' mailboxes.
  int64_t packed_bytes, mailbox_bytes;
  double step_clocks;  // estimated, for one step of all rows, in clocks of the rated card

  JAXRNN_INLINE int workers() const { return quads * slices; }
  JAXRNN_INLINE int inputs() const { return kPatchSide * slices * patches; }
  JAXRNN_INLINE int outputs() const { return kPatchSide * quads; }

  // The values that a team exchanges in one step, for each row.
  JAXRNN_INLINE int exchanged(const Problem& p) const {
    return team == 1 ? 0 : p.backward ? team * outputs() : static_cast<int>(p.hidden);
  }
};

// The kernels' argument.
struct PortableLaunch {
  Problem problem;
  PortablePlan plan;
  Arrays arrays;
};

}  // namespace jaxrnn
