// Rewrites the recurrent weights in the order in which a loop's warps hold them.
#pragma once

#include "gpu/tensor/survey.cuh"

namespace jaxrnn::gpu {

// One lane's packet of a fragment. Its value i lies in the MMA's row `lane / 4 + 8 * lower(i)`.
struct FragmentPlace {
  int blocks, block, warp, fragment, lane;  // fragments are counted through the panels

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
        const int f = fragment - kFirst;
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
    return {fragment * 16 + depth(i), warp, block * l.units + lane / 4 * 2 + lower(i)};
  }

  JAXRNN_DEVICE Weight backward(const BulkLayout& l, int i) const {
    const int source = fragment / l.gates, member = block % l.squad;
    return {(block - member + warp) * l.units + lane / 4 * 2 + lower(i),
            source < l.sources(blocks) ? fragment % l.gates : l.gates,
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

// Which packet a lane makes in one of the *passes* of a packing block's warps.
//
// A load costs more for each cache line that it meets. Backward, a fragment has a few weights
// from each of many lines, so a warp takes the same quarter of four fragments that share those.
template <class T>
struct PackedPlace {
  // From a fragment to the one with the next units of the same lines, for four gates.
  static constexpr int kApart = T::layout().bulk() || T::layout().wide() ? 4
                                : T::layout().direct && T::blocks == 1   ? 1
                                                                         : 2;
  static constexpr bool kInQuarters = T::kBackward && T::layout().fragments() % (4 * kApart) == 0;

  uint32_t fragment, lane;

  JAXRNN_DEVICE PackedPlace(uint32_t pass, uint32_t own) : fragment(pass), lane(own) {
    if constexpr (kInQuarters) {
      fragment = (pass / (4 * kApart) * 4 + own / 8) * kApart + pass / 4 % kApart;
      lane = pass % 4 * 8 + own % 8;
    }
  }
};

template <class T>
constexpr int kPackingThreads = 32 * Packing(T::layout(), T::blocks).warps();

// One block packs what one warp of T's loop holds, or a part of it. They also clear the ring.
template <class T>
JAXRNN_DEVICE void pack_weights(const TensorLaunch& call) {
  using Real = typename T::Real;
  constexpr auto kLayout = T::layout();
  constexpr Packing kPacking(kLayout, T::blocks);
  constexpr uint32_t kParts = kPacking.parts, kFragments = kPacking.fragments,
                     kPackers = kPacking.warps(), kHolders = T::Layout::kProductWarps,
                     kAllHolders = T::blocks * kHolders;
  constexpr int kEach = kPacking.each;
  // Remainders of unsigned numbers tell the compiler their range, which it needs to fold the rest.
  const uint32_t first = blockIdx.x % kParts * kFragments,
                 holder = blockIdx.x / kParts % kAllHolders, warp = threadIdx.x / 32 % kPackers,
                 lane = threadIdx.x % 32;
  const int64_t group = call.first_new_group() + blockIdx.x / (kParts * kAllHolders);

  const auto weight_at = [&](int n, int i) {
    const PackedPlace<T> own(n * kPackers + warp, lane);
    const FragmentPlace place{T::blocks, int(holder / kHolders), int(holder % kHolders),
                              int(first + own.fragment), int(own.lane)};
    return place.weight<T>(i);
  };

  float values[kEach][8];
  uint64_t existing = 0;  // four bits for each packet
  static_assert(kEach <= 16);
  for_each<kEach>([&](int n) {
    for_each<8>([&](int i) {
      const Weight w = weight_at(n, i);
      const auto weight =
          find_weight<typename T::Cell, Real>(call.arrays, T::hidden, group, w.from, w.gate, w.to);
      const bool exists = weight.exists && n * kPackers + warp < kFragments;
      values[n][i] = from_bits<Real>(load_bits_if<Real>(exists, weight.address));
      existing += uint64_t{exists} << 4 * n;
    });
  });
  WeightSurvey<T, kPackers> survey(call, group, holder);

  Packet* packed = static_cast<Packet*>(call.weights) + group * weight_packets(kLayout, T::blocks);
  float scale = 1;
  if constexpr (T::kScaled) {
    __shared__ uint32_t maxima[kPackers];
    uint32_t largest = 0;
    for_each<kEach * 8>([&](int n) { largest = max(largest, magnitude(values[n / 8][n % 8])); });
    largest = largest_of_lanes<32>(largest);
    if (lane == 0) maxima[warp] = largest;
    __syncthreads();
    largest = largest_of_lanes<32>(maxima[lane % kPackers]);
    scale = Scale(largest).apply();
    survey.begin(largest);
  }
  uint32_t empty = 0;  // a bit for each packet
  packed += (holder * kParts * kFragments + first) * 32;
  for_each<kEach>([&](int n) {
    const uint32_t pass = n * kPackers + warp;
    const PackedPlace<T> own(pass, lane);
    const auto word = [&](int i) {
      return pack_pair<typename T::Operand>(scale * values[n][2 * i], scale * values[n][2 * i + 1]);
    };
    if (pass < kFragments)
      packed[own.fragment * 32 + own.lane] = {word(0), word(1), word(2), word(3)};
    if constexpr (T::kScaled)
      empty |= survey.template add<kLayout.wide() ? 4 : 2>(values[n], existing >> 4 * n & 15) << n;
  });
  if constexpr (T::kScaled) {
#pragma unroll 1
    for (int n = 0; empty >> n; ++n) {
      if (empty >> n & 1) survey.add_empty(weight_at(n, 0));
    }
    survey.store();
  }

  const int64_t ring = call.items * kLayout.ring_packets(T::blocks, call.plan.tiles);
  constexpr int64_t kBlockThreads = kPackingThreads<T>;
#pragma unroll 1
  for (int64_t i = blockIdx.x * kBlockThreads + threadIdx.x; i < ring;
       i += gridDim.x * kBlockThreads) {
    static_cast<Packet*>(call.ring)[i] = {};
  }
}

}  // namespace jaxrnn::gpu
