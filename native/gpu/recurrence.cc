#include "gpu/recurrence.h"

#include <algorithm>

namespace jaxrnn::gpu {
namespace {

// Packs the weights of the wave's new groups, and clears its ring.
template <class Layout>
Failure prepare_wave(const Module& module, const TensorLaunch& call, const Layout& layout,
                     Stream stream) {
  const int blocks = call.plan.blocks;
  if (call.new_groups() == 0) {
    const int64_t packets = call.items * layout.ring_packets(blocks, call.plan.tiles);
    return packets ? clear_memory(call.ring, packets * kPacketBytes, stream) : Failure();
  }
  const Packing packing(layout, blocks);
  const int64_t holders = int64_t{call.new_groups()} * blocks * Layout::kProductWarps;
  const Geometry geometry{holders * packing.parts, 32 * packing.warps()};
  return launch_kernel(module, "tensor_pack", geometry, stream, &call);
}

Failure prepare_wave(const Module& module, const TensorLaunch& call, const StreamedLayout& layout,
                     Stream stream) {
  const int blocks = call.plan.blocks;
  const int64_t packets = call.items * layout.ring_packets(blocks, call.plan.tiles);
  if (Failure failure = clear_memory(call.ring, packets * kPacketBytes, stream)) return failure;
  if (!layout.packs() || call.new_groups() == 0) return {};
  const Geometry geometry{int64_t{call.new_groups()} * blocks, StreamedLayout::kPackerThreads};
  return launch_kernel(module, "tensor_pack", geometry, stream, &call);
}

template <class Layout>
Failure launch_waves(const Module& module, TensorLaunch call, const Layout& layout,
                     const Device& device, Stream stream) {
  const TensorPlan& plan = call.plan;
  const int64_t weights = call.problem.groups * weight_packets(layout, plan.blocks);
  call.ring = static_cast<char*>(call.weights) + weights * kPacketBytes;
  const int total = static_cast<int>(call.problem.groups) * plan.shares;
  const char* name = call.problem.backward ? "tensor_backward" : "tensor_forward";
  const int threads = layout.block_threads(device.roles_apart);
  for (; call.first_item < total; call.first_item += plan.teams) {
    call.items = std::min(plan.teams, total - call.first_item);
    if (Failure failure = prepare_wave(module, call, layout, stream)) return failure;
    const Geometry geometry{int64_t{call.items} * plan.blocks, threads, plan.shared_bytes,
                            layout.cluster() ? plan.blocks : 1, layout.grid()};
    if (Failure failure = launch_kernel(module, name, geometry, stream, &call)) return failure;
  }
  return {};
}

Failure launch_tensor(const Module& module, const TensorLaunch& call, const Device& device,
                      Stream stream) {
  return with_layout(call.problem, call.plan.shape, [&](const auto& layout) {
    return launch_waves(module, call, layout, device, stream);
  });
}

// The two plans share the workspace, since only one runs.
Failure launch_ordered(const Module& module, TensorLaunch call, const std::optional<Spare>& spare,
                       const Device& device, Stream stream) {
  const int64_t rows = call.problem.groups / call.problem.directions * call.problem.batch;
  int32_t* const words = static_cast<int32_t*>(call.weights);
  call.order.rows = words + RowOrder::kLineBytes / sizeof(int32_t);
  call.weights = call.order.rows + round_up(rows, RowOrder::kLineBytes / sizeof(int32_t));
  if (spare) {
    call.order.choice = words;
    call.order.paces[0] = pace_of(call.plan), call.order.paces[1] = pace_of(spare->plan);
  }
  const Geometry geometry{ceil_div(rows, RowOrder::kThreads / 32), RowOrder::kThreads};
  if (Failure failure = launch_kernel(module, "tensor_order", geometry, stream, &call))
    return failure;
  if (Failure failure = launch_tensor(module, call, device, stream); failure || !spare)
    return failure;
  call.plan = spare->plan, call.order.plan = 1;
  return launch_tensor(*spare->module, call, device, stream);
}

Failure launch_portable(const Module& module, const PortableLaunch& call, Stream stream) {
  const PortablePlan& plan = call.plan;
  if (plan.packed_bytes + plan.mailbox_bytes > 0) {
    const int64_t blocks = ceil_div(plan.packed_bytes + plan.mailbox_bytes, 16 * kPortableThreads);
    const Geometry pack{std::min<int64_t>(blocks, call.arrays.unfinished ? 128 : 4096),
                        kPortableThreads};
    if (Failure failure = launch_kernel(module, "portable_pack", pack, stream, &call))
      return failure;
  }
  const int threads = plan.kind == PortableKind::kPointwise ? kPointwiseThreads : kPortableThreads;
  const Geometry loop{int64_t{plan.teams} * plan.team, threads, plan.shared_bytes, 1,
                      plan.team > 1};
  const char* name = call.problem.backward ? "portable_backward" : "portable_forward";
  return launch_kernel(module, name, loop, stream, &call);
}

// It starts from the states that the tensor-core kernel has left.
Failure launch_backup(const Backup& backup, const Problem& p, Arrays arrays, Stream stream) {
  std::copy(std::begin(arrays.final), std::end(arrays.final), arrays.initial);
  if (const auto* portable = std::get_if<PortablePlan>(&backup.plan))
    return launch_portable(*backup.module, {p, *portable, arrays}, stream);
  const BackupLaunch call{p, std::get<BackupPlan>(backup.plan), arrays};
  const Geometry geometry{call.plan.teams * call.plan.team, kBackupThreads,
                          call.plan.tile.shared_bytes(), 1, /*cooperative=*/true};
  const char* name = p.backward ? "backup_backward" : "backup_forward";
  return launch_kernel(*backup.module, name, geometry, stream, &call);
}

}  // namespace

Plans plans_of(const Problem& p, const Device& device) {
  const GpuPlan first = plan_gpu(p, device);
  return {first, plan_spare(p, device, first), plan_hand_over(p, device, first)};
}

void prefetch_kernels(int ordinal, const Problem& p, const Device& device, const Plans& plans) {
  const auto& [plan, spare, hand_over] = plans;
  prefetch_module(ordinal, kernel_source(p, plan, device));
  if (spare) prefetch_module(ordinal, kernel_source(p, *spare, device));
  if (hand_over) prefetch_module(ordinal, kernel_source(p, *hand_over, device));
}

Failure load_kernels(int ordinal, const Problem& p, const Device& device, const Plans& plans,
                     Misaligned misaligned, Kernels& kernels) {
  const auto& [plan, spare, hand_over] = plans;
  const auto load = [&](const GpuPlan& of, const Module*& module) {
    return load_module(ordinal, variant_source(p, of, device, misaligned), module);
  };
  kernels = {plan, nullptr, {}, {}};
  if (spare) {
    kernels.spare = {*spare, nullptr};
    if (Failure failure = load(*spare, kernels.spare->module)) return failure;
  }
  if (hand_over) {
    kernels.backup = {*hand_over, nullptr};
    const std::string source = kernel_source(p, *hand_over, device);
    if (Failure failure = load_module(ordinal, source, kernels.backup->module)) return failure;
  }
  return load(plan, kernels.module);
}

Failure launch_recurrence(const Kernels& kernels, const Problem& p, const Device& device,
                          Arrays arrays, Stream stream) {
  const auto& [plan, module, spare, backup] = kernels;
  const auto* tensor = std::get_if<TensorPlan>(&plan);
  // The packing kernel clears this flag, but runs only in the first window. And on another card
  // than it was compiled for, a window may get a kernel that hands nothing over.
  if (p.is_window && (arrays.unfinished_before || !may_hand_over(p, plan))) {
    if (Failure failure = clear_memory(arrays.unfinished, sizeof(int32_t), stream)) return failure;
  }
  if (!may_hand_over(p, plan)) arrays.unfinished = nullptr;
  if (tensor || std::get<PortablePlan>(plan).kind != PortableKind::kPointwise) {
    if (Failure failure = check_workspace(arrays.workspace)) return failure;
  }
  if (!tensor) return launch_portable(*module, {p, std::get<PortablePlan>(plan), arrays}, stream);
  if (backup) arrays.unfinished = static_cast<int32_t*>(arrays.workspace) + backup->unfinished_at;
  const TensorLaunch call{p, *tensor, arrays.workspace, nullptr, 0, 0, arrays};
  const Failure failure = arrays.lengths && orders_rows(p, *tensor, spare.has_value())
                              ? launch_ordered(*module, call, spare, device, stream)
                              : launch_tensor(*module, call, device, stream);
  return failure || !backup ? failure : launch_backup(*backup, p, arrays, stream);
}

}  // namespace jaxrnn::gpu
