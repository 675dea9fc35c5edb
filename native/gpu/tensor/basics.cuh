// The types and small helpers in which the tensor-core kernels and their instructions are written.
#pragma once

#include <cstdint>

#include "gpu/cell.cuh"

#define JAXRNN_DEVICE __device__ __forceinline__

namespace jaxrnn::gpu {

using Packet = uint4;
constexpr uint32_t kAllLanes = 0xffffffff;

JAXRNN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// An unrolled loop, which lets the arrays that it indexes stay in registers.
template <int kCount, class Visit>
JAXRNN_DEVICE void for_each(Visit visit) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) visit(i);
}

// A value that the compiler must keep in a register. Left alone, it derives an address anew in
// every step, and with so few warps to a scheduler each of those instructions delays the step.
JAXRNN_DEVICE uint32_t pinned(uint32_t value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % 32);
}
JAXRNN_DEVICE char* pinned(const void* pointer) {
  return reinterpret_cast<char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), threadIdx.x % 32));
}

// A matrix in shared memory, 16 values deep: two halves of eight, each with a packet for every row.
struct SharedMatrix {
  uint32_t bits;

  JAXRNN_DEVICE SharedMatrix(uint32_t address, uint32_t rows)
      : bits(address / 16 % 0x4000 | rows << 16) {}

  JAXRNN_DEVICE SharedMatrix operator+(uint32_t packets) const {
    SharedMatrix moved = *this;
    moved.bits += packets;
    return moved;
  }
  JAXRNN_DEVICE uint64_t descriptor() const { return uint64_t{8} << 32 | bits; }
};

}  // namespace jaxrnn::gpu
