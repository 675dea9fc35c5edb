// A float32 operand with no bound, in packets of float16 that carry their own scale.
//
// The sender brings a packet's eight values under 1, which frees the top bit of each one's
// exponent. Those eight bits hold the scale's exponent, so nothing else has to travel. The product
// brings all the packets that a warp has of one row to the scale of the largest.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// Each of this thread's units as a float16. The whole warp must call it.
template <class T>
JAXRNN_DEVICE void scale_own(const T& team, const float (&operand)[T::kWidth],
                             uint32_t (&halves)[T::kWidth]) {
  const int unit = team.lane % 8;
  for_each<T::kWidth>([&](int i) {
    const Scale scale(largest_of_lanes<std::min(T::kRowThreads, 32)>(magnitude(operand[i])));
    const uint32_t bit = (scale.exponent() >> (unit / 2 + unit % 2 * 4) & 1) << 14;
    halves[i] = pack_pair<Half>(operand[i] * scale.apply() * 0x1p-15f, 0) | bit;
  });
}

// A product warp's scales in one turn. A lane has packets of row lane / 4, and sums of two others.
template <int kChunks, bool kTagged>
class RowScales {
  static constexpr uint32_t kBits = 0x40004000;

 public:
  // Takes in the first `count` packets, and brings the sums so far to the new scale. The whole warp
  // must call it.
  template <int kGates>
  JAXRNN_DEVICE void meet(const Packet (&packets)[kChunks], int count, float (&d)[kGates][4]) {
    const uint32_t before = largest_;
    for_each<kChunks>([&](int i) {
      const Packet& p = packets[i];
      const uint32_t bits =
          (p.x & kBits) >> 3 | (p.y & kBits) >> 2 | (p.z & kBits) >> 1 | (p.w & kBits);
      exponents_[i] = i < count ? (bits >> 11 | bits >> 23) & 0xff : 0;
      largest_ = max(largest_, exponents_[i]);
    });
    for_each<2>(
        [&](int i) { largest_ = max(largest_, __shfl_xor_sync(kAllLanes, largest_, 1 << i)); });
    if (met_) {
      const float ratio = __uint_as_float((max(before + 127, largest_) - largest_) << 23);
      for_each<2>([&](int row) {
        const float r = of_sums(ratio, row);
        for_each<2 * kGates>([&](int n) { d[n / 2][n % 2 * 2 + row] *= r; });
      });
    }
    met_ = true;
  }

  // Packet i of those, as the MMA takes it.
  JAXRNN_DEVICE Packet operand(const Packet& p, int i) const {
    const uint32_t factor = (max(exponents_[i] + 30, largest_) - largest_) * 0x04000400;
    const auto word = [&](uint32_t w) { return multiply_halves(w & ~kBits, factor); };
    return {word(p.x & ~uint32_t{kTagged}), word(p.y), word(p.z), word(p.w)};
  }

  // For the lane's first or second row of sums: NaN if the operand was not finite.
  JAXRNN_DEVICE float unscale(int row) const {
    return of_sums(largest_ == 0xff ? __uint_as_float(~0u) : Scale(largest_ << 23).undo(), row);
  }

 private:
  static JAXRNN_DEVICE float of_sums(float of_packets, int row) {
    return __shfl_sync(kAllLanes, of_packets, (threadIdx.x % 4 * 2 + row) * 4);
  }

  uint32_t exponents_[kChunks], largest_ = 0;
  bool met_ = false;
};

// Stands in where the operand has one scale, or none.
struct NoRowScales {
  template <class Packets, class Sums>
  JAXRNN_DEVICE void meet(const Packets&, int, Sums&) {}
  JAXRNN_DEVICE const Packet& operand(const Packet& p, int) const { return p; }
  JAXRNN_DEVICE float unscale(int) const { return 1; }
};

}  // namespace jaxrnn::gpu
