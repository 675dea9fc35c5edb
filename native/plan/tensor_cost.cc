#include "plan/tensor_cost.h"

#include "plan/streamed_cost.h"
#include "program/program.h"

namespace jaxrnn {
namespace {

constexpr int kRoomyCells = 48;  // the crowding past which the cells spill

// A step lasts as long as one tile takes to go round, or as all tiles keep a role busy.
struct Step {
  double latency, turn;
};

// How full the block's panels are, in units of an LSTM's.
struct Load {
  double registers, shared;
};

Step on_chip_step(const PacketLayout& l, const TensorPlan& plan, Load load, const StepCosts& c) {
  const double cells = static_cast<double>(plan.rows) * l.units / kThreads, fill = load.registers;
  if (l.exchange == Exchange::kBlock) {
    const double gradient = l.backward ? (l.scaled ? c.block_scaled : c.block_gradient) : 0;
    return {c.block_base + c.block_fill * fill + c.block_cells * cells +
                c.block_threads * cells / l.width + c.block_width * l.width + gradient,
            0};
  }
  const double gradient =
      l.backward ? c.cluster_gradient + (l.scaled ? c.cluster_scaled * fill : 0) : 0;
  return {c.cluster_base + c.cluster_fill * fill + c.cluster_shared * load.shared +
              c.cluster_cells * cells + gradient,
          c.cluster_turn + c.cluster_turn_fill * fill + c.cluster_turn_cells * cells + gradient};
}

Step grid_step(const PacketLayout& l, const TensorPlan& plan, Load load, const StepCosts& c) {
  const double crowding = plan.tiles > 1 ? c.grid_crowding : 0;
  const double fill = load.registers, rows = plan.rows / 8.0;
  if (!l.backward) {
    const double latency = c.grid_base + c.grid_fill * fill + c.grid_rows * rows +
                           c.grid_shared * load.shared + crowding;
    const double shared = l.tiles ? c.grid_turn_shared : c.grid_turn_shared_any;
    return {latency + (l.tiles ? 0 : c.grid_any_tiles),
            c.grid_turn + c.grid_turn_fill * fill + shared * load.shared};
  }
  const double width = l.paired ? 1 : 2;  // of a partial sum
  if (l.squad > 1) {
    return {c.squad_base + c.squad_width * width +
                (c.squad_fill + c.squad_traffic * rows * width) * fill +
                c.squad_shared * load.shared + crowding,
            c.squad_turn + c.squad_turn_fill * width * fill +
                (c.squad_turn_shared + c.squad_turn_width * width) * load.shared};
  }
  const double traffic = (fill + c.sums_shared * load.shared) * 4 / l.gates * width * rows;
  const int batches = ceil_div(plan.blocks, l.senders_at_once());
  return {c.sums_base + c.sums_batches * batches + c.sums_fill * fill + c.sums_traffic * traffic +
              crowding,
          c.sums_turn + c.sums_turn_traffic * traffic};
}

Step products_of(const PacketLayout& l, const TensorPlan& plan, const StepCosts& c) {
  const auto round = l.grid() ? grid_step : on_chip_step;
  if (l.phases > 1) {
    Step all{};
    for (int k = 0; k < l.phases; ++k) {
      const int first = l.fragments_before(k, plan.blocks),
                count = l.fragments_before(k + 1, plan.blocks) - first;
      const int held = std::clamp(l.fragments() - first, 0, count);
      PacketLayout own = l;
      TensorPlan part = plan;
      own.gates = l.shapes[k].gates, part.blocks = l.operand_blocks(k + 1, plan.blocks);
      const Step one = round(own, part, {held / 32.0, (count - held) / 32.0}, c);
      all.latency += one.latency, all.turn += one.turn;
    }
    // A fragment from L2 is taken to cost twice what one from shared memory does.
    const double distant = c.grid_shared * l.distant_fragments(plan.blocks) / 32;
    all.latency += distant, all.turn += distant;
    return all;
  }
  const double panels = static_cast<double>(plan.blocks) * l.units / l.panel_hidden();
  // A warp's first chunk of the second panel costs the block as much as every warp's would.
  const double second = panels > 1 ? std::min(1.0, panels - 0.75) : 0;
  return round(l, plan, {std::min(panels, 1.0) * l.gates / 4, second * l.gates / 4}, c);
}

Step step_of(const PacketLayout& l, const TensorPlan& plan, const StepCosts& c) {
  const Step products = products_of(l, plan, c);
  // In a grid, each row gathers a part from every block, through L2. Those of 8 rows come at once.
  const double parts = std::max(plan.rows * plan.tiles - 8, 0) * plan.blocks / 1024.0;
  const double reduction = l.grid()      ? c.grid_reduction + c.grid_reduction_parts * parts
                           : l.cluster() ? c.cluster_reduction
                                         : c.block_reduction;
  const double spills = c.spill * std::max(l.crowding() - kRoomyCells, 0) *
                        ceil_div(plan.rows * l.row_threads() * plan.tiles, 32) / kWarps;
  // Where the same warps play both roles, one tile's cells do not overlap another's product.
  const double serial = l.grid() && !plan.roles_apart && plan.tiles > 1 ? c.grid_together : 1;
  return {products.latency + l.reductions * reduction + spills, serial * products.turn};
}

Step step_of(const DirectLayout& l, const TensorPlan& plan, const StepCosts& c) {
  // A multiprocessor has four tensor cores, and the busiest sets the pace.
  const int warps = l.scatters() ? std::min(l.warps(), ceil_div(l.hidden, kChunk)) : l.warps();
  const double product = c.direct_product * l.fragments() * ceil_div(warps, 4) / 64 +
                         c.direct_shared * l.shared_fragments(plan.blocks, warps) / 256;
  const double cells = plan.rows * std::min(l.units, l.hidden) / 256.0;
  const double moved = (l.backward ? c.direct_cells_back : c.direct_cells) * cells;
  if (l.lone()) {
    return {c.direct_base + product + moved + (l.backward ? c.direct_back : 0) +
                (l.part_scales() ? c.direct_scales : 0),
            0};
  }
  const double packets = l.mailbox_packets(plan.blocks, plan.rows) / 256.0;
  const double work = product + moved + c.direct_width * l.width +
                      (l.scaled ? (l.backward ? c.direct_scales : c.direct_scaled) : 0);
  return {(l.backward ? c.direct_trip_back : c.direct_trip) + c.direct_packets * packets + work,
          c.direct_turn + work};
}

Step step_of(const BulkLayout& l, const TensorPlan& plan, const StepCosts& c) {
  const double rows = round_up(plan.rows, 8) / 32.0,
               crowding = plan.tiles > 1 ? c.bulk_crowding : 0;
  const double step = l.self_scaled     ? c.bulk_mma_self
                      : l.part_scales() ? c.bulk_mma_parts
                                        : c.bulk_mma;
  // A short ring of stages cannot keep enough copies in flight.
  const int copies = l.stages(plan.blocks, plan.tiles, plan.shared_bytes) - 1;
  const double product = std::max(l.depth_steps(plan.blocks) * step,
                                  l.operand_stages(plan.blocks) * c.bulk_copy / copies);
  const double cells =
      (l.backward ? c.bulk_cells_back : c.bulk_cells) + (l.scaled ? c.bulk_cells_scaled : 0);
  const double trips = l.backward ? c.bulk_trip_back + c.bulk_trip_back_rows * rows
                                  : c.bulk_trip + c.bulk_trip_rows * rows;
  return {trips + product + crowding,
          std::max((l.backward ? c.bulk_turn_back : c.bulk_turn) + product,
                   cells * (c.bulk_cells_fixed + c.bulk_cells_rows * rows))};
}

// The blocks that share a multiprocessor hide each other's latency, but not each other's work.
Step step_of(const WideLayout& l, const TensorPlan& plan, const StepCosts& c) {
  const double share = static_cast<double>(l.warps()) / kWarps, gates = l.gates / 4.0;
  const double areas = (l.areas.input_bytes + l.areas.output_bytes) / (65536 * share);
  const double work = c.wide_product * gates * share + c.wide_features * l.input_fragments() / 32 +
                      c.wide_areas * areas +
                      (l.backward ? c.wide_cells_back : c.wide_cells) * gates;
  // A multiprocessor has four schedulers, and the busiest sets the pace.
  const double busy = work * ceil_div(plan.together * l.warps(), 4) * 4 / kWarps;
  const double step = c.wide_base + (l.scaled ? c.wide_scaled : 0) + busy;
  return {step * ceil_div(plan.waves, plan.together) / plan.waves, 0};
}

Step step_of(const StreamedLayout& l, const TensorPlan& plan, const StepCosts& c) {
  return {streamed_step(l, plan, c), 0};
}

// What all rows read and write in one step.
double megabytes(const Problem& p) {
  double bytes = 0;
  for (const auto* sequences : {&p.program->inputs, &p.program->outputs}) {
    for (const Sequence& s : *sequences) bytes += s.width(p.hidden) * s.item_bytes(p.dtype);
  }
  if (p.features) bytes += (p.features - p.cell.gates * p.hidden) * size_of(p.dtype);
  return bytes * p.groups * p.batch / 1e6;
}

double weights_of(const Problem& p) {
  double count = 0;
  for (int k = 0; k < p.cell.products; ++k)
    count +=
        static_cast<double>(p.cell.shapes[k].rows(p.hidden)) * p.cell.shapes[k].columns(p.hidden);
  return p.groups * count;
}

}  // namespace

double tensor_microseconds(const Problem& p, const TensorPlan& plan, const CardRates& rates,
                           const StepCosts& rated_costs) {
  // The time is counted at the rated clock, and converted last.
  const double memory = rates.memory_slowness() / rates.slowness();
  StepCosts costs = rated_costs;
  costs.megabyte *= memory, costs.streamed_megabyte *= memory;
  costs.streamed_l2_megabytes *= 1.0 * rates.l2_bytes / CardRates{}.l2_bytes;
  return rates.slowness() * with_layout(p, plan.shape, [&](const auto& l) {
           const Step step = step_of(l, plan, costs);
           const bool packs = weight_packets(l, plan.blocks) > 0;
           const double packing =
               3 + packs * memory * weights_of(p) * (size_of(p.dtype) + 2) / 1.8e6;
           const double panels =
               static_cast<double>(plan.blocks) * l.units * l.units / kPanelWeights;
           const double start = 3 + 2 * panels + l.start_microseconds();
           const double work = plan.waves * std::max(step.latency, plan.tiles * step.turn);
           const double paced = smooth_max(work, costs.megabyte * megabytes(p));
           return packing + plan.waves * start + p.steps * paced;
         });
}

double gates_microseconds(const Problem& p, const CardRates& rates) {
  const double bytes = (p.features + p.cell.gates * p.hidden) * size_of(p.dtype);
  return StepCosts{}.megabyte * rates.memory_slowness() * bytes * p.groups * p.batch * p.steps /
         1e6;
}

}  // namespace jaxrnn
