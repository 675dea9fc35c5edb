// Rewrites the recurrent weights in the order in which the loops' warps hold them.
#include "gpu/tensor/kernels.h"
#include "gpu/tensor/numbers.cuh"

namespace jaxrnn::gpu {
namespace {

// recurrent[from, gate·H + to]: what unit `from` adds to one gate of unit `to`. Any of
// the three may lie past the end, where the weights are zeros.
struct Weight {
  int from, gate, to;
};

// A fragment's value i lies in the MMA's row `lane / 4 + 8 * (i / 2 % 2)`, and at the depth
// `lane % 4 * 2 + i % 2 + 8 * (i / 4)`.
struct Place {
  int blocks, block, warp, slab, fragment, lane;

  JAXRNN_DEVICE Weight forward(const PacketLayout& l, int i) const {
    const int nth = slab * 4 + fragment / (2 * l.gates), late = fragment / l.gates % 2;
    const int chunk = warp / l.unit_warps() + l.depth_warps() * nth;
    return {chunk * kChunk + lane % 4 * 8 + late * 4 + i / 4 * 2 + i % 2, fragment % l.gates,
            block * l.units + warp % l.unit_warps() * 16 + lane / 4 + i / 2 % 2 * 8};
  }

  JAXRNN_DEVICE Weight backward(const PacketLayout& l, int i) const {
    const int chunk_warps = kWarps / l.splits(), member = block % l.squad;
    const int nth = slab * l.chunks_per_warp() + fragment / (2 * l.depth_steps());
    const int chunk = member + l.squad * (warp % chunk_warps + chunk_warps * nth);
    const int step = warp / chunk_warps * l.depth_steps() + fragment / 2 % l.depth_steps();
    const int depth = step * 16 + lane % 4 * 2 + i % 2 + i / 4 * 8;
    return {chunk * kChunk + lane / 4 * 4 + fragment % 2 * 2 + i / 2 % 2, depth % l.gates,
            (block - member) * l.units + depth / l.gates};
  }

  JAXRNN_DEVICE Weight forward(const BulkLayout& l, int i) const {
    return {bulk_step(l) * 16 + bulk_depth(i), warp, block * l.units + bulk_unit(i)};
  }

  JAXRNN_DEVICE Weight backward(const BulkLayout& l, int i) const {
    const int member = block % l.squad, source = bulk_step(l) / l.gates;
    return {(block - member + warp) * l.units + bulk_unit(i),
            source < l.sources(blocks) ? bulk_step(l) % l.gates : l.gates,
            (member * l.sources(blocks) + source) * l.units + bulk_depth(i)};
  }

  JAXRNN_DEVICE int bulk_step(const BulkLayout& l) const { return slab * l.fragments() + fragment; }
  JAXRNN_DEVICE int bulk_depth(int i) const { return lane % 4 * 2 + i % 2 + i / 4 * 8; }
  JAXRNN_DEVICE int bulk_unit(int i) const { return lane / 4 * 2 + i / 2 % 2; }
};

// One block packs what one warp of the loop holds, a fragment to a warp.
template <class Real, bool kBackward, class Layout>
__global__ __launch_bounds__(1024) void pack(const Launch<SharedArrays> call, const Layout layout) {
#if __CUDA_ARCH__ >= 800
  const int hidden = static_cast<int>(call.problem.hidden), blocks = call.plan.blocks;
  constexpr int kHolders = Layout::kProductWarps, kSlabs = Layout::kMostSlabs;
  const int warps = blocks * kHolders, holder = blockIdx.x % warps, slabs = layout.slabs(blocks);
  const int64_t group = ceil_div(call.first_item, call.plan.shares) + blockIdx.x / warps;
  const Real* source =
      static_cast<const Real*>(call.arrays.recurrent) + group * hidden * layout.gates * hidden;

  // Every load is in bounds and unconditional, so that all are in flight at once.
  float values[kSlabs][8] = {};
  uint32_t largest = 0;
  const int thread = threadIdx.x;
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    if (slab == slabs) break;
    const Place place{blocks, holder / kHolders, holder % kHolders, slab, thread / 32, thread % 32};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Weight w = kBackward ? place.backward(layout, i) : place.forward(layout, i);
      const bool exists = w.from < hidden && w.gate < layout.gates && w.to < hidden;
      const float value =
          to_float(source[exists ? (w.from * layout.gates + w.gate) * hidden + w.to : 0]);
      values[slab][i] = exists ? value : 0;
      largest = max(largest, magnitude(values[slab][i]));
    }
  }

  Packet* packed = call.weights + group * weight_packets(layout, blocks);
  float scale = 1;
  if constexpr (std::is_same_v<Real, float>) {
    __shared__ uint32_t maxima[32];
    largest = largest_of_lanes<32>(largest);
    if (threadIdx.x % 32 == 0) maxima[threadIdx.x / 32] = largest;
    __syncthreads();
    const Scale s(largest_of_lanes<32>(maxima[threadIdx.x % layout.fragments()]));
    scale = s.apply();
    if (threadIdx.x == 0)
      reinterpret_cast<float*>(packed + warps * slabs * blockDim.x)[holder] = s.undo();
  }
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    if (slab == slabs) break;
    const auto word = [&](int i) {
      return pack_pair<OperandOf<Real>>(scale * values[slab][2 * i],
                                        scale * values[slab][2 * i + 1]);
    };
    packed[(holder * slabs + slab) * blockDim.x + threadIdx.x] = {word(0), word(1), word(2),
                                                                  word(3)};
  }

  const int64_t ring = call.items * layout.ring_packets(blocks, call.plan.tiles);
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < ring;
       i += int64_t{gridDim.x} * blockDim.x) {
    call.ring[i] = {};
  }
#endif
}

}  // namespace

Failure launch_pack(const Launch<SharedArrays>& call, Stream stream) {
  const int shares = call.plan.shares;
  // A group that the last wave began is packed already.
  const int groups =
      ceil_div(call.first_item + call.items, shares) - ceil_div(call.first_item, shares);
  return with_layout(call.problem, call.plan.shape, [&](auto layout) {
    if (groups == 0) {
      const size_t packets = call.items * layout.ring_packets(call.plan.blocks, call.plan.tiles);
      return check(cudaMemsetAsync(call.ring, 0, packets * kPacketBytes, stream),
                   "clearing the workspace");
    }
    using Layout = decltype(layout);
    const auto kernel = with_tensor_real(call.problem.dtype, [&](auto real) {
      return layout.backward ? pack<decltype(real), true, Layout>
                             : pack<decltype(real), false, Layout>;
    });
    kernel<<<groups * call.plan.blocks * Layout::kProductWarps, 32 * layout.fragments(), 0,
             stream>>>(call, layout);
    return check(cudaGetLastError(), "packing the recurrent weights");
  });
}

}  // namespace jaxrnn::gpu
