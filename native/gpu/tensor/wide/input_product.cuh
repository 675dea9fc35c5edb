// x·W inside the wide kernel's forward loop. W lies in shared memory, as B operands.
//
// float32 is multiplied as TF32: the features of x may differ too much to share a scale.
#pragma once

#include "gpu/tensor/wide/sequences.cuh"

namespace jaxrnn::gpu {

template <class T>
class InputProduct {
  using Real = typename T::Real;
  static constexpr int kFragments = T::layout().input_fragments(),
                       kWeightsAt = T::layout().input_weights_at();
  // One MMA takes two packets of a row of x, and a lane one word of each.
  static constexpr int kRowPackets = T::kFeatures * sizeof(Real) / kPacketBytes,
                       kInWord = 4 / sizeof(Real);

 public:
  using Gates = float[2][T::kWidth][T::kGates];  // [half][unit][gate]

  JAXRNN_DEVICE explicit InputProduct(const T& block) : block_(block) {
    const uint32_t directions = block.call.problem.directions;
    const int64_t columns = T::kGates * T::hidden, pitch = directions * columns;
    const Real* matrix = static_cast<const Real*>(block.call.arrays.input_weights) +
                         block.group / directions * T::kFeatures * pitch +
                         block.group % directions * columns;
#pragma unroll 4
    for (int f = 0; f < kFragments; ++f) {
      uint32_t words[4] = {};
      for_each<4 * kInWord>([&](int i) {
        const int word = i / kInWord, packet = f / T::kGates * 2 + word % 2;
        const int feature = (packet * 4 + block.lane % 4) * kInWord + i % kInWord;
        const int unit = block.warp * kWarpUnits + result_unit(block.lane, word / 2);
        const Real* weight = matrix + feature * pitch + f % T::kGates * T::hidden + unit;
        const uint32_t bits = load_bits_if<Real>(packet < kRowPackets && unit < T::hidden, weight);
        words[word] |= bits << i % kInWord * 16;
      });
      store_shared(fragment(f), rounded({words[0], words[1], words[2], words[3]}));
    }
  }

  JAXRNN_DEVICE void multiply(uint32_t round, Gates& gates) const {
    const uint32_t row = RoundAreas<T>::features(block_, round).at(block_.lane % T::kRows, 0, 0);
    float d[T::kGates][2][4] = {};
    for_each<kFragments / T::kGates>([&](int step) {
      uint32_t x[2][2] = {};
      for_each<2>([&](int i) {
        if (2 * step + i < kRowPackets) load_matrices(x[i], row + (2 * step + i) * kPacketBytes);
      });
      const Packet a = rounded({x[0][0], x[0][1], x[1][0], x[1][1]});
      for_each<T::kGates>([&](int k) {
        const Packet b = load_shared<Packet>(fragment(step * T::kGates + k));
        mma<Real>(d[k][0], a, b.x, b.y);
        mma<Real>(d[k][1], a, b.z, b.w);
      });
    });
    for_each<2 * T::kWidth>([&](int n) {
      const int half = n / T::kWidth, i = n % T::kWidth;
      for_each<T::kGates>([&](int k) { gates[half][i][k] = d[k][i / 2][2 * half + i % 2]; });
    });
  }

 private:
  static JAXRNN_DEVICE Packet rounded(const Packet& p) {
    if constexpr (sizeof(Real) == 2) return p;
    return {to_tf32(p.x), to_tf32(p.y), to_tf32(p.z), to_tf32(p.w)};
  }

  // Only this thread reads it.
  JAXRNN_DEVICE uint32_t fragment(int f) const {
    return block_.shared + kWeightsAt + (f * T::kBlockThreads + block_.thread) * kPacketBytes;
  }

  const T& block_;
};

}  // namespace jaxrnn::gpu
