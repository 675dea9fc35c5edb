// The instruction of native/gpu/portable/matrix/cores.cuh, on the emulated GPU.
#pragma once

#include <cstdint>

#include "plan/matrix_layout.h"

namespace emulation {

// D += A · B for the whole wave. The arguments are this lane's registers.
void matrix_instruction(jaxrnn::MatrixCores cores, bool bfloat16, const uint32_t* a,
                        const uint32_t* b, float* d);

}  // namespace emulation

namespace jaxrnn::gpu::portable {

template <MatrixCores kCores, bool kBfloat16>
void matrix_instruction(const uint32_t* a, const uint32_t* b, float* d) {
  emulation::matrix_instruction(kCores, kBfloat16, a, b, d);
}

}  // namespace jaxrnn::gpu::portable
