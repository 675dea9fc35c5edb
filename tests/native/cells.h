// The cells that write_programs.py wrote, each in one type.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "program/program.h"

namespace jaxrnn {

inline void require(const Failure& failure) {
  if (failure) throw std::runtime_error(*failure);
}

struct TestCell {
  std::string name;
  Dtype dtype;
  bool resets;      // whether it is a cell with a reset added
  int held;         // its last states, which are inputs that never change
  bool scale_free;  // with zero vectors, scaling its gates and states scales its results
  const Program *forward, *inference;
  const Program *backward, *backward_from_states;  // with and without the outputs' cotangents
  std::vector<std::vector<int64_t>> words;         // of those four

  // The first outputs of `forward`, which are the first inputs of the backward pass.
  size_t residuals() const { return forward->outputs.size() - inference->outputs.size(); }
  std::string title() const;
};

std::vector<TestCell> read_cells(const std::string& path);

// The one with that name and type, and with resets as asked if it comes both ways.
const TestCell& find_cell(const std::vector<TestCell>& cells, std::string_view name, Dtype dtype,
                          bool resets);

}  // namespace jaxrnn
