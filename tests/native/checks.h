// Each check runs on every instruction set that the host has, prints the results that are wrong,
// and returns how many are.
#pragma once

#include "cells.h"

namespace jaxrnn {

int check_recurrence(const std::vector<TestCell>& cells);
int check_random_programs();
int check_malformed_programs(const std::vector<TestCell>& cells);
int check_helper(const std::vector<TestCell>& cells);
int check_matmul();
int check_expand();

}  // namespace jaxrnn
