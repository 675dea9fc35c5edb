// The layouts are written as the vendors give them, from an element to its lane and register, and
// share nothing with the kernel's. AMD's are the formulas that its Matrix Instruction Calculator
// prints for v_mfma_f32_16x16x16_f16 and v_wmma_f32_16x16x16_f16. NVIDIA's are in the PTX manual,
// under "Matrix Fragments for mma.m16n8k8".
#include "emulated/matrix_cores.h"

#include "emulated/tensor_cores.h"

namespace emulation {
namespace {

using jaxrnn::MatrixCores;

struct Location {
  int lane, word;
};

struct Instruction {
  unsigned lanes;
  int columns, depth;
  int a_words, b_words;         // in each lane
  Location (*a)(int i, int k);  // A[i][k], in the half k % 2 of that word
  Location (*b)(int j, int k);  // B[k][j], likewise
  Location (*d)(int i, int j);
};

Location mfma_input(int line, int k) { return {16 * (k / 4) + line, k / 2 % 2}; }
Location wmma11_input(int line, int k) { return {line, k / 2}; }  // and the same in lane + 16
Location wmma12_input(int line, int k) {
  return {16 * (k / 4 % 2) + line, 2 * (k / 8) + k / 2 % 2};
}

Location mma_a(int i, int k) { return {4 * (i % 8) + k / 2, i / 8}; }
Location mma_b(int j, int k) { return {4 * j + k / 2, 0}; }

Location mma_sum(int i, int j) { return {4 * (i % 8) + j / 2, 2 * (i / 8) + j % 2}; }
Location mfma_sum(int i, int j) { return {16 * (i / 4) + j, i % 4}; }
Location wmma11_sum(int i, int j) { return {16 * i % 32 + j, i / 2}; }
Location wmma12_sum(int i, int j) { return {16 * (i / 8) + j, i % 8}; }

Instruction instruction_of(MatrixCores cores) {
  switch (cores) {
    case MatrixCores::kMfma:
      return {64, 16, 16, 2, 2, mfma_input, mfma_input, mfma_sum};
    case MatrixCores::kWmma11:
      return {32, 16, 16, 8, 8, wmma11_input, wmma11_input, wmma11_sum};
    case MatrixCores::kWmma12:
      return {32, 16, 16, 4, 4, wmma12_input, wmma12_input, wmma12_sum};
    default:
      return {32, 8, 8, 2, 1, mma_a, mma_b, mma_sum};
  }
}

}  // namespace

void matrix_instruction(MatrixCores cores, bool bfloat16, const uint32_t* a, const uint32_t* b,
                        float* d) {
  const Instruction instruction = instruction_of(cores);
  if (instruction.lanes != lanes) fail("this instruction needs waves of another width");
  if (bfloat16 && cores == MatrixCores::kMmaFloat16) fail("sm_75 cannot multiply bfloat16");
  Offer mine{};
  std::copy_n(b, instruction.b_words, std::copy_n(a, instruction.a_words, mine.begin()));
  const Offer* offers = exchange("a matrix instruction", &mine, sizeof mine);
  const int lane = lane_index();
  if (cores == MatrixCores::kWmma11 && offers[lane] != offers[lane ^ 16])
    fail("the halves of a wave give WMMA different operands");

  const Values& values = values_of(bfloat16);
  const auto number = [&](Location at, int first_word, int k) {
    return values[offers[at.lane][first_word + at.word] >> k % 2 * 16 & 0xffff];
  };
  // On all four, a lane's columns are among these two.
  const int first_column = instruction.columns == 8 ? lane % 4 * 2 : lane % 16 / 2 * 2;
  for (int i = 0; i < 16; ++i) {
    for (int j = first_column; j < first_column + 2; ++j) {
      const Location sum = instruction.d(i, j);
      for (int k = 0; sum.lane == lane && k < instruction.depth; ++k) {
        d[sum.word] +=
            number(instruction.a(i, k), 0, k) * number(instruction.b(j, k), instruction.a_words, k);
      }
    }
  }
}

}  // namespace emulation
