// Which CPU kernel takes a problem, and the workspace that it needs.
#pragma once

#include <vector>

#include "plan/choice.h"
#include "plan/problem.h"

namespace jaxrnn {

constexpr int64_t kCacheLine = 64;

// The results of a product are padded to this many bytes: the widest panel of any instruction set.
constexpr int64_t kWidestPanel = 256;

// The most batch rows that one task takes through time.
constexpr int kTaskRows = 48;

enum class CpuWeights {
  kPacked,    // once, into the workspace
  kStreamed,  // a block at a time, into the cache, just before the block is used
  kInPlace,   // never
};

// When the recurrent weights are packed.
CpuWeights cpu_weights(const Problem& p);

// The workspace holds each group's packed weights. A running task has a record of its own for each
// of its rows. All of it is in the accumulator's type, and every figure here is in bytes.
struct CpuLayout {
  explicit CpuLayout(const Problem& p);

  // Some gates of a product, whose columns are multiplied at once: all of them, or if they are
  // narrower than H, one.
  struct Block {
    int product, first_gate, gates;
    int64_t packed;  // where its weights lie in a group's
    int64_t field;   // forward, its results; backward, the gradient that goes through its Rᵀ
  };
  std::vector<Block> blocks;
  static constexpr int kInput = -1;  // the `product` of x·W, which is then the last block

  int64_t packed = 0;       // one group's weights, if they are kPacked
  int64_t narrow, paneled;  // H values, padded to a cache line, and to a product's panel
  // Offsets in a record. State 0 comes last of the states, with room for a product's padding.
  int64_t state(int index) const { return operand - index * narrow; }
  int64_t received(int product) const {
    return operand + product * paneled;
  }  // backward; 0 is state 0
  int64_t operand;
  int64_t x;        // with features: the row's x at this step
  int64_t rounded;  // forward: an operand, rounded to a 16-bit type
  int64_t totals;   // backward: one narrow row for each
  int64_t kept;     // the rest is what the interpreter keeps between segments
};

// How many tasks share the rows of one group.
int64_t cpu_tasks_per_group(const Problem& p, int64_t threads);

// Whether each row is a task, and gets a second thread for a part of its products.
bool cpu_has_helpers(const Problem& p, int64_t threads);

// A rough time for the whole problem on one thread.
double cpu_nanoseconds(const Problem& p);

Workspace cpu_workspace(const Problem& p);

Choice cpu_choice(const Problem& p);

}  // namespace jaxrnn
