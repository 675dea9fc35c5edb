// All that differs between the vendors' matrix cores: the instruction, and which lane holds what.
//
// Every instruction computes D += A · B for a whole wave. A is 16 outputs' weights, and B has a
// batch row in each column. The layouts are those of NVIDIA's PTX manual, and of AMD's Matrix
// Instruction Calculator for CDNA 2 and 3 and RDNA 3 and 4. For lane l:
//
//   instruction    line of A       column of B   register r of D is (line, column)
//   mma.m16n8k8    l/4, l/4 + 8    l/4           (l/4 + 8·(r/2), 2·(l%4) + r%2)
//   MFMA           l%16            l%16          (4·(l/16) + r, l%16)
//   WMMA, gfx11    l%16            l%16          (2·r + l/16, l%16)
//   WMMA, gfx12    l%16            l%16          (8·(l/16) + r, l%16)
//
// The lanes that share a line divide its depth, in the same way for A and for B. On gfx11 both
// hold all of it. A sum does not depend on the order of its terms, so we give each lane
// neighbouring inputs, which it loads in one access. We also number lines and columns so that a
// lane's sums are pairs of neighbouring outputs of one row.
#pragma once

#include "gpu/vendor.h"
#include "plan/matrix_layout.h"

#if defined(JAXRNN_EMULATED)
#include "emulated/matrix_cores.h"
#endif

namespace jaxrnn::gpu::portable {

// One instruction. Each word of `a` and `b` is two numbers.
#if defined(JAXRNN_ROCM)

template <class Number, int kCount>
using Vector = Number __attribute__((ext_vector_type(kCount)));

template <MatrixCores kCores, bool kBfloat16, int kSums>
__device__ __forceinline__ void matrix_instruction(const uint32_t* a, const uint32_t* b,
                                                   float (&d)[kSums]) {
  constexpr int kNumbers = fragment_registers(kCores);
  Vector<std::conditional_t<kBfloat16, short, _Float16>, kNumbers> x, y;
  Vector<float, kSums> sums;
  std::memcpy(&x, a, sizeof x);
  std::memcpy(&y, b, sizeof y);
  std::memcpy(&sums, d, sizeof d);
  if constexpr (kCores == MatrixCores::kMfma && kBfloat16) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(x, y, sums, 0, 0, 0);
  } else if constexpr (kCores == MatrixCores::kMfma) {
    sums = __builtin_amdgcn_mfma_f32_16x16x16f16(x, y, sums, 0, 0, 0);
  } else if constexpr (kCores == MatrixCores::kWmma11 && kBfloat16) {
    sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(x, y, sums);
  } else if constexpr (kCores == MatrixCores::kWmma11) {
    sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, sums);
  } else if constexpr (kBfloat16) {
    sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(x, y, sums);
  } else {
    sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x, y, sums);
  }
  std::memcpy(d, &sums, sizeof d);
}

#elif !defined(JAXRNN_EMULATED)

template <MatrixCores, bool kBfloat16>
__device__ __forceinline__ void matrix_instruction(const uint32_t* a, const uint32_t* b,
                                                   float (&d)[4]) {
#define JAXRNN_MMA(type)                                             \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type \
               ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"   \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])      \
               : "r"(a[0]), "r"(a[1]), "r"(b[0]))
  if constexpr (kBfloat16) {
    JAXRNN_MMA("bf16");
  } else {
    JAXRNN_MMA("f16");
  }
#undef JAXRNN_MMA
}

#endif

// Where a lane's numbers lie in the product of one fragment, of 16 outputs by 32 inputs.
template <MatrixCores kCores>
struct Lane {
  static constexpr bool kMma = is_mma(kCores);
  static constexpr int kLines = kMma ? 2 : 1;  // of A, whose words alternate
  static constexpr int kWeightWords = fragment_registers(kCores);
  static constexpr int kOperandWords = kWeightWords / kLines;
  static constexpr int kInstructions = kMma ? 4 : 2;  // for one fragment
  static constexpr int kSums = kFragmentOutputs * rows_of(kCores) / lanes_of(kCores);

  int index;  // in its wave

  // Its operand is 2 · kOperandWords inputs of one row.
  constexpr int operand_row() const { return kMma ? index / 4 % 2 * 4 + index / 8 : index % 16; }
  constexpr int first_input() const {
    return (kMma ? index % 4 : index % holders_of(kCores) / 16) * 2 * kOperandWords;
  }

  // A word of its weights belongs to one output, and to this input and the next.
  constexpr int weight_input(int word) const { return first_input() + word / kLines * 2; }
  constexpr int weight_output(int word) const {
    if (kMma) return index / 4 * 2 + word % 2;
    return kCores == MatrixCores::kWmma11 ? index % 2 * 8 + index % 16 / 2 : index % 16;
  }

  // A pair of its sums belongs to one row, and to this output and the next.
  constexpr int sum_row(int pair) const { return kMma ? pair * 4 + index % 4 : index % 16; }
  constexpr int sum_output(int pair) const {
    return kMma ? index / 4 * 2 : index / 16 * kSums + 2 * pair;
  }
  static constexpr int sum_register(int pair, int which) {
    return kMma ? pair + 2 * which : 2 * pair + which;
  }

  // No instruction moves past this. A fragment takes so many of gfx11's registers that they do not
  // suffice for all the loads that its compiler would issue early.
  static __device__ __forceinline__ void limit_loads_ahead() {
#if defined(JAXRNN_ROCM)
    if constexpr (kCores == MatrixCores::kWmma11) __builtin_amdgcn_sched_barrier(0);
#endif
  }

  // Adds the part of a fragment's product that its nth instruction takes.
  template <class Real>
  static __device__ __forceinline__ void multiply(int nth, const uint32_t* weights,
                                                  const uint32_t* operand, float (&sums)[kSums]) {
    matrix_instruction<kCores, std::is_same_v<Real, Bfloat16>>(
        weights + nth * (kWeightWords / kInstructions),
        operand + nth * (kOperandWords / kInstructions), sums);
  }
};

}  // namespace jaxrnn::gpu::portable
