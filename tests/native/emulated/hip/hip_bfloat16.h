// HIP's bfloat16, for the emulation.
#pragma once

#include <cstdint>
#include <cstring>

struct hip_bfloat16 {
  hip_bfloat16() = default;

  explicit hip_bfloat16(float value) {
    uint32_t wide;
    std::memcpy(&wide, &value, sizeof wide);
    bits = value == value ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : 0x7fc0;
  }

  operator float() const {
    const uint32_t wide = uint32_t{bits} << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return value;
  }

  uint16_t bits;
};
