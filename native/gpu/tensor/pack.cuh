// Rewrites the recurrent weights in the order in which a loop's warps hold them.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// What unit `from` adds to one gate of unit `to`. Any of the three may lie past its end.
struct Weight {
  int from, gate, to;
};

// One lane's packet of a fragment. Its value i lies in the MMA's row `lane / 4 + 8 * lower(i)`.
struct FragmentPlace {
  int blocks, block, warp, panel, fragment, lane;

  static JAXRNN_DEVICE int lower(int i) { return i / 2 % 2; }
  JAXRNN_DEVICE int depth(int i) const { return lane % 4 * 2 + i % 2 + i / 4 * 8; }

  template <class T>
  JAXRNN_DEVICE Weight weight(int i) const {
    if constexpr (std::is_same_v<typename T::Layout, DirectLayout>) {
      constexpr DirectLayout kLayout = T::layout();
      return kLayout.scatters() ? backward(kLayout, kLayout.gates, fragment, i)
                                : gathered(kLayout, i);
    } else if constexpr (!std::is_same_v<typename T::Layout, PacketLayout>) {
      return T::kBackward ? backward(T::layout(), i) : forward(T::layout(), i);
    } else {
      Weight w{};
      for_indices<T::kPhases>([&](auto product) {
        constexpr ProductShape kShape = T::Cell::product(decltype(product)::value);
        constexpr int kFirst = T::layout().fragments_before(decltype(product)::value, T::blocks);
        const int f = panel * T::layout().fragments() + fragment - kFirst;
        if (product.value > 0 && f < 0) return;
        w = T::kBackward ? backward(T::layout(), kShape.gates, f, i)
                         : forward(T::layout(), kShape.gates, f, i);
        w.gate += kShape.first_gate;
      });
      return w;
    }
  }

  // In fragment f of a product with that many gates.
  JAXRNN_DEVICE Weight forward(const PacketLayout& l, int gates, int f, int i) const {
    const int nth = f / (2 * gates), late = f / gates % 2;
    const int chunk = warp / l.unit_warps() + l.depth_warps() * nth;
    return {chunk * kChunk + lane % 4 * 8 + late * 4 + i / 4 * 2 + i % 2, f % gates,
            block * l.units + warp % l.unit_warps() * 16 + lane / 4 + lower(i) * 8};
  }

  JAXRNN_DEVICE Weight backward(const PacketLayout& l, int gates, int f, int i) const {
    const int chunk_warps = kWarps / l.splits(), member = block % l.squad;
    const int steps = l.depth_steps(gates), nth = f / (2 * steps);
    const int chunk = member + l.squad * (warp % chunk_warps + chunk_warps * nth);
    const int step = warp / chunk_warps * steps + f / 2 % steps;
    const int gradient = step * 16 + depth(i);
    return {chunk * kChunk + lane / 4 * 4 + f % 2 * 2 + lower(i), gradient % gates,
            (block - member) * l.units + gradient / gates};
  }

  // The fragments are [MMA step][MMA tile]. A tile has one gate of 16 units, or two of eight.
  JAXRNN_DEVICE Weight gathered(const DirectLayout& l, int i) const {
    const int tile = fragment % l.mma_tiles(), deep = fragment / l.mma_tiles() * 16 + depth(i);
    const int own =
        block * l.units + warp * l.warp_units() + (l.lone() ? lane / 4 * 2 + lower(i) : lane / 4);
    if (l.backward) return {own, deep % l.gates, deep / l.gates};
    return {deep, l.lone() ? tile : 2 * tile + lower(i), own};
  }

  JAXRNN_DEVICE Weight forward(const BulkLayout& l, int i) const {
    const int step = panel * l.fragments() + fragment;
    return {step * 16 + depth(i), warp, block * l.units + lane / 4 * 2 + lower(i)};
  }

  JAXRNN_DEVICE Weight backward(const BulkLayout& l, int i) const {
    const int step = panel * l.fragments() + fragment, source = step / l.gates;
    const int member = block % l.squad;
    return {(block - member + warp) * l.units + lane / 4 * 2 + lower(i),
            source < l.sources(blocks) ? step % l.gates : l.gates,
            (member * l.sources(blocks) + source) * l.units + depth(i)};
  }

  // Here a fragment is two B operands. Of 16 units, lane c of four has those from 4c on, in the
  // operand and in the results alike.
  JAXRNN_DEVICE Weight forward(const WideLayout& l, int i) const {
    return {fragment / l.gates * kWarpUnits + lane % 4 * 4 + i % 4, fragment % l.gates,
            warp * kWarpUnits + result_unit(lane, i / 4)};
  }

  JAXRNN_DEVICE Weight backward(const WideLayout& l, int i) const {
    const Weight w = forward(l, i);
    return {w.to, w.gate, w.from};
  }
};

// One block packs what one warp of T's loop holds. They also clear the ring.
template <class T>
JAXRNN_DEVICE void pack_weights(const TensorLaunch& call) {
  using Real = typename T::Real;
  constexpr auto kLayout = T::layout();
  constexpr int kHolders = T::Layout::kProductWarps,
                kEach = fragments_a_packer(kLayout.fragments());
  constexpr int kPackers = kLayout.fragments() / kEach, kPieces = kLayout.panels(T::blocks) * kEach;
  constexpr int kAllHolders = T::blocks * kHolders;
  const int holder = blockIdx.x % kAllHolders, thread = threadIdx.x;
  const int64_t group = call.first_new_group() + blockIdx.x / kAllHolders;

  float values[kPieces][8];
  uint32_t largest = 0;
  for_each<kPieces>([&](int piece) {
    const FragmentPlace place{T::blocks,
                              holder / kHolders,
                              holder % kHolders,
                              piece / kEach,
                              piece % kEach * kPackers + thread / 32,
                              thread % 32};
    for_each<8>([&](int i) {
      const Weight w = place.weight<T>(i);
      const Real* weight =
          find_weight<typename T::Cell, Real>(call.arrays, T::hidden, group, w.from, w.gate, w.to);
      values[piece][i] = from_bits<Real>(load_bits_if<Real>(weight != nullptr, weight));
      largest = max(largest, magnitude(values[piece][i]));
    });
  });

  Packet* packed = static_cast<Packet*>(call.weights) + group * weight_packets(kLayout, T::blocks);
  float scale = 1;
  if constexpr (T::kScaled) {
    __shared__ uint32_t maxima[32];
    largest = largest_of_lanes<32>(largest);
    if (thread % 32 == 0) maxima[thread / 32] = largest;
    __syncthreads();
    const Scale s(largest_of_lanes<32>(maxima[thread % kPackers]));
    scale = s.apply();
    if (thread == 0)
      reinterpret_cast<float*>(packed + kAllHolders * kPieces * 32 * kPackers)[holder] = s.undo();
  }
  for_each<kPieces>([&](int piece) {
    const auto word = [&](int i) {
      return pack_pair<typename T::Operand>(scale * values[piece][2 * i],
                                            scale * values[piece][2 * i + 1]);
    };
    packed[(holder * kPieces + piece) * 32 * kPackers + thread] = {word(0), word(1), word(2),
                                                                   word(3)};
  });

  const int64_t ring = call.items * kLayout.ring_packets(T::blocks, call.plan.tiles);
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + thread; i < ring;
       i += int64_t{gridDim.x} * blockDim.x) {
    static_cast<Packet*>(call.ring)[i] = {};
  }
}

}  // namespace jaxrnn::gpu
