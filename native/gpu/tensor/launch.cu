#include "gpu/tensor/launch.h"

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {
namespace {

// Stands for all the loops in questions to the driver, which then need not load them.
__global__ __launch_bounds__(kBlockThreads) void stand_in() {}

Failure lift_limits(const void* kernel, int shared_bytes, bool cluster) {
  if (Failure failure = allow_shared(kernel, shared_bytes); failure || !cluster) return failure;
  return check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
               "allowing large clusters");
}

cudaLaunchAttribute cluster_of(int blocks) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {static_cast<unsigned>(blocks), 1, 1};
  return attribute;
}

TensorKernels find_kernels(const Problem& p, int shape) {
  TensorKernels kernels{};
  with_cell(p.cell.name, [&](auto cell) {
    kernels = with_tensor_real(p.dtype, [&](auto real) {
      return tensor_kernels<decltype(cell), decltype(real)>(p.backward, shape);
    });
  });
  return kernels;
}

// Packs the weights of the wave's new groups, and clears its ring.
template <class Arrays, class Layout>
Failure prepare_wave(const void* pack, Launch<Arrays> call, const Layout& layout, Stream stream) {
  const int blocks = call.plan.blocks;
  if (call.new_groups() == 0) {
    const size_t bytes = call.items * layout.ring_packets(blocks, call.plan.tiles) * kPacketBytes;
    return check(cudaMemsetAsync(call.ring, 0, bytes, stream), "clearing the workspace");
  }
  return launch_kernel(pack, call.new_groups() * blocks * Layout::kProductWarps,
                       32 * layout.fragments(), 0, false, stream, call);
}

template <class Arrays, class Layout>
Failure launch_waves(const Problem& p, const TensorPlan& plan, const Layout& layout,
                     const Arrays& arrays, Stream stream) {
  auto* weights = static_cast<uint4*>(arrays.workspace);
  uint4* ring = weights + p.groups * weight_packets(layout, plan.blocks);
  const TensorKernels kernels = find_kernels(p, plan.shape);
  // Whether the roles have warps of their own depends on what the kernel was compiled for.
  cudaFuncAttributes compiled;
  if (auto failure =
          check(cudaFuncGetAttributes(&compiled, kernels.loop), "loading the recurrence"))
    return failure;
  if (auto failure =
          lift_limits(kernels.loop, plan.shared_bytes, layout.exchange == Exchange::kCluster))
    return failure;

  cudaLaunchAttribute attribute = cluster_of(plan.blocks);
  if (layout.grid()) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  const int total = static_cast<int>(p.groups) * plan.shares;
  for (int first = 0; first < total; first += plan.teams) {
    Launch<Arrays> call{p, plan, arrays, weights, ring, first, std::min(plan.teams, total - first)};
    if (auto failure = prepare_wave(kernels.pack, call, layout, stream)) return failure;
    const cudaLaunchConfig_t config{dim3(call.items * plan.blocks),
                                    dim3(compiled.maxThreadsPerBlock),
                                    static_cast<size_t>(plan.shared_bytes),
                                    stream,
                                    &attribute,
                                    layout.exchange == Exchange::kBlock ? 0u : 1u};
    void* arguments[] = {&call};
    if (auto failure = check(cudaLaunchKernelExC(&config, kernels.loop, arguments),
                             "launching the recurrence"))
      return failure;
  }
  return {};
}

}  // namespace

Failure query_tensor_cores(Device& device) {
  const auto* kernel = reinterpret_cast<const void*>(stand_in);
  cudaFuncAttributes attributes;
  if (auto failure = check(cudaFuncGetAttributes(&attributes, kernel), "finding code for this GPU"))
    return failure;
  device.tensor_cores = attributes.ptxVersion >= 80;
  device.warpgroups = attributes.maxThreadsPerBlock > kThreads;
  if (attributes.ptxVersion < 90) return {};
  if (auto failure = lift_limits(kernel, device.shared_bytes, true)) return failure;
  for (int blocks = 2; blocks <= kLargestCluster; ++blocks) {
    cudaLaunchAttribute cluster = cluster_of(blocks);
    // Asking for all the shared memory counts one block to a multiprocessor.
    const cudaLaunchConfig_t config{
        dim3(blocks), dim3(kThreads), static_cast<size_t>(device.shared_bytes),
        nullptr,      &cluster,       1};
    if (cudaOccupancyMaxActiveClusters(&device.clusters[blocks], kernel, &config) != cudaSuccess) {
      device.clusters[blocks] = 0;  // the device refuses this size
      cudaGetLastError();
    }
  }
  return {};
}

template <class Arrays>
Failure launch_tensor(const Problem& p, const TensorPlan& plan, const Arrays& arrays,
                      Stream stream) {
  return with_layout(p, plan.shape, [&](const auto& layout) {
    return launch_waves(p, plan, layout, arrays, stream);
  });
}

template Failure launch_tensor(const Problem&, const TensorPlan&, const ForwardArrays&, Stream);
template Failure launch_tensor(const Problem&, const TensorPlan&, const BackwardArrays&, Stream);

}  // namespace jaxrnn::gpu
