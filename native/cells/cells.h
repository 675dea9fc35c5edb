// The list of cells. The build reads it too, to generate each cell's compilation units.
#pragma once

#include <string_view>
#include <tuple>

#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"

namespace jaxrnn {

using Cells = std::tuple<Lstm, PeepholeLstm, Gru, RnnTanh, RnnRelu>;

// Calls `visit(Cell{})` for the cell of that name. False if there is none.
template <class Visitor>
bool with_cell(std::string_view name, Visitor visit) {
  return std::apply(
      [&](auto... cell) { return ((name == cell.kName && (visit(cell), true)) || ...); }, Cells{});
}

}  // namespace jaxrnn
