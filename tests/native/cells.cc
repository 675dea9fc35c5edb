#include "cells.h"

#include <fstream>

namespace jaxrnn {

std::string TestCell::title() const {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64"};
  return name + " " + kNames[static_cast<int>(dtype)];
}

std::vector<TestCell> read_cells(const std::string& path) {
  std::ifstream file(path);
  std::vector<TestCell> cells;
  int dtype;
  for (TestCell c; file >> c.name >> dtype >> c.resets >> c.held >> c.scale_free; c = {}) {
    c.dtype = static_cast<Dtype>(dtype);
    for (const Program** program :
         {&c.forward, &c.inference, &c.backward, &c.backward_from_states}) {
      size_t count = 0;
      file >> count;
      std::vector<int64_t>& words = c.words.emplace_back(count);
      for (int64_t& word : words) file >> word;
      require(intern_program(words.data(), count, *program));
    }
    cells.push_back(c);
  }
  if (cells.empty() || !file.eof()) require(path + " is not a file from write_programs.py");
  return cells;
}

const TestCell& find_cell(const std::vector<TestCell>& cells, std::string_view name, Dtype dtype,
                          bool resets) {
  const TestCell* found = nullptr;
  for (const TestCell& cell : cells) {
    if (cell.name == name && cell.dtype == dtype && (!found || cell.resets == resets))
      found = &cell;
  }
  if (!found) require("write_programs.py has no cell " + std::string(name));
  return *found;
}

}  // namespace jaxrnn
