// A routine before its values have places: what to compute, with chains of operations fused.
#pragma once

#include <vector>

#include "cpu/routine.h"
#include "program/schedule.h"

namespace jaxrnn::cpu {

// A value is known by its index, and its operands come before it.
struct Node {
  Op op;
  std::vector<int> operands = {};
  int place = -1;  // if the value is there from the start; `op` then means nothing
};

struct Result {
  int node, place;
  Op store;  // kCopy, or kNarrow
};

// The node after a kComplement or kTanhSlope is that instruction's second value.
struct Graph {
  std::vector<Place> places;
  std::vector<Node> nodes;
  std::vector<Result> results;
};

struct Graphs {
  Graph before;  // as in a Translation
  std::vector<Graph> segments;
  int kept;
};

Graphs graphs_of(const Program& program, const Schedule& schedule, Dtype dtype);

}  // namespace jaxrnn::cpu
