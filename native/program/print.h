// Prints a program as the C++ struct `Cell`, which the GPU's time loops are compiled around.
// gpu/cell.cuh describes it.
#pragma once

#include <string>

#include "program/program.h"

namespace jaxrnn {

std::string print_cell(const Program& program, Dtype dtype);

}  // namespace jaxrnn
