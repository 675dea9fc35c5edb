// The matrix instructions, with their operands spread over the lanes as the PTX manual lays out.
#pragma once

#include <vector>

#include "emulated/intrinsics.h"

namespace emulation {

// What each of the 65,536 bit patterns of float16 or bfloat16 stands for.
using Values = std::vector<float>;
const Values& values_of(bool bfloat16);

void load_matrices(uint32_t (&b)[2], uint32_t address);
uint4 load_four_matrices(uint32_t address, bool transposed);

void mma(const Values& values, float (&d)[4], const uint4& a, const uint2& b);
void mma_tf32(float (&d)[4], const uint4& a, const uint2& b);

// A 64-bit operand is the descriptor of a matrix in shared memory.
void warpgroup_mma(const Values& values, float (&d)[16], const uint4& a, uint64_t b, bool add);
void warpgroup_mma(const Values& values, float (&d)[16], uint64_t a, uint64_t b, bool add);
void begin_mmas();
void end_mmas();
void await_mmas(size_t pending_groups);

}  // namespace emulation
