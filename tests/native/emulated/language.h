// What CUDA and HIP add to C++ in the same way.
#pragma once

#include <cmath>

#include "machine.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

using __half = _Float16;

inline float __half2float(__half x) { return x; }
inline __half __float2half_rn(float x) { return static_cast<__half>(x); }
inline float __fdividef(float a, float b) { return a / b; }

inline void __syncthreads() { emulation::wait_at_barrier(0, blockDim.x); }

namespace emulation {

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

struct Bfloat16 {
  Bfloat16() = default;

  explicit Bfloat16(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    bits = value == value ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : 0x7fc0;
  }

  operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// A kernel comes without its type, so this must be called where the arguments still have theirs.
template <class... Arguments>
void launch(const Grid& grid, const void* kernel, const Arguments&... arguments) {
  run(grid, [&] { ((void (*)(Arguments...))kernel)(arguments...); });
}

}  // namespace emulation
