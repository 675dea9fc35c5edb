// Two small matrices whose product checks a card's matrix cores (gpu/matrix_check.h). They hold
// small integers, so every type is exact, and no two of their lines are alike.
#pragma once

#include "plan/matrix_layout.h"

namespace jaxrnn::gpu {

constexpr int known_weight(int input, int output) {
  return (input * 7 + output * output * 3 + input * output) % 37 - 18;
}
constexpr int known_operand(int row, int input) {
  return (row * 5 + input * input + row * input) % 41 - 20;
}

// [float16 or bfloat16, row, output]. What a card does not multiply stays zero.
struct KnownSums {
  float at[2][16][kFragmentOutputs];
};

}  // namespace jaxrnn::gpu
