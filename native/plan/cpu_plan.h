// Which CPU kernel takes a problem, and the workspace that it needs.
#pragma once

#include "plan/choice.h"
#include "plan/problem.h"

namespace jaxrnn {

constexpr int64_t kCacheLine = 64;

// Rows in the workspace are padded to this many bytes: the widest panel of any instruction set.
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

// The workspace holds each group's packed weights, then a record for each of their rows. All of it
// is in the accumulator's type, and every figure here is in bytes.
struct CpuLayout {
  explicit CpuLayout(const Problem& p);

  int64_t packed;  // one group's weights, if they are kPacked
  int64_t narrow;  // H values, padded
  int64_t record;
  // Offsets in a record. In the backward pass each field holds the gradient of what it names.
  int64_t h, c;
  int64_t product;  // h·R
  int64_t rounded;  // forward: h, rounded to a 16-bit type
  int64_t vectors;  // backward: one narrow row for each
};

// How many tasks share the rows of one group.
int64_t cpu_tasks_per_group(const Problem& p, int64_t threads);

// A rough time for the whole problem on one thread.
double cpu_nanoseconds(const Problem& p);

Workspace cpu_workspace(const Problem& p);

Choice cpu_choice(const Problem& p);

}  // namespace jaxrnn
