#include "plan/backup_plan.h"

#include <algorithm>
#include <limits>

namespace jaxrnn {
namespace {

constexpr int kMostRows = 8192;  // of a batch, since sorting takes the square of their count
constexpr int kEntryWords = 4;   // of a row in the sorted list
constexpr int kFewestStages = 3, kMostStages = 6;
constexpr int kMostCompensatedSums = 32 * kBackupThreads;  // with more, registers spill

// With so few rows, or rows of weights that are no multiple of 16 bytes, XLA may multiply in true
// float32. What is handed over is often ill conditioned, so TF32 would then be visibly worse.
constexpr int kFewRows = 16;

// Measured on an H200, for one multiprocessor.
constexpr double kProductsPerClock = 560, kWordsPerClock = 7;  // the second is L2's limit
constexpr double kPhaseClocks = 6000;  // two barriers, and the start and the end of a product
constexpr double kUnitsClocks = 5000;  // for a thread's `backup_units`
constexpr double kPartClocks = 250;    // in addition, for each part of their sums
constexpr double kPastL2 = 1.12;       // the factor on it all, if L2 cannot hold the weights

struct Sides {
  int depth, outputs;
};

Sides sides_of(const Problem& p, int product) {
  const ProductShape& shape = p.cell.shapes[product];
  const int rows = shape.rows(p.hidden), columns = shape.columns(p.hidden);
  return p.backward ? Sides{columns, rows} : Sides{rows, columns};
}

bool needs_compensation(const Problem& p) {
  bool needs = p.batch <= kFewRows;
  for (int k = 0; k < p.cell.products; ++k) {
    const Sides sides = sides_of(p, k);
    needs |= sides.depth % 4 || sides.outputs % 4;
  }
  return needs;
}

// Lays out a team's share of the workspace. False if not even one row fits.
bool lay_out(BackupPlan& plan, const Problem& p, int64_t words) {
  int64_t depth = 0, outputs = 0;
  for (int k = 0; k < p.cell.products; ++k) {
    depth = std::max<int64_t>(depth, BackupProduct::pitch(sides_of(p, k).depth));
    outputs = std::max<int64_t>(outputs, BackupProduct::pitch(sides_of(p, k).outputs));
  }
  const int64_t carried = round_up(p.cell.carried * p.hidden, 4);
  const int64_t features = round_up(p.features, 4), gates = p.features ? outputs : 0;
  plan.words = std::min<int64_t>(words / plan.teams, std::numeric_limits<int>::max()) /
               kBackupCounterWords * kBackupCounterWords;
  const int64_t most = (plan.words - kBackupCounterWords) /
                       (kEntryWords + depth + carried + features + gates + outputs);
  if (most < 1) return false;
  plan.batch = ceil_div(p.batch, ceil_div(p.batch, std::min<int64_t>(most, kMostRows)));
  plan.operands_at = kBackupCounterWords + plan.batch * kEntryWords;
  plan.carried_at = plan.operands_at + plan.batch * depth;
  plan.features_at = plan.carried_at + plan.batch * carried;
  plan.gates_at = plan.features_at + plan.batch * features;
  plan.sums_at = plan.gates_at + plan.batch * gates;
  return true;
}

double product_clocks(const BackupPlan& plan, const BackupProduct& product) {
  const BackupTile& tile = plan.tile;
  const double products = 1.0 * ceil_div(product.tiles * product.parts, plan.team) *
                          ceil_div(product.stages, product.parts) * kBackupDepth * tile.outputs *
                          tile.rows * (tile.compensated ? 3 : 1);
  const double multiply = products / kProductsPerClock;
  const double move = product.words(tile, plan.team, product.parts) / kWordsPerClock;
  return std::max(multiply, move) + std::min(multiply, move) / 4;
}

// Of one step of a batch.
double batch_clocks(const BackupPlan& plan, const Problem& p, const Device& device) {
  const int lanes = backup_lanes(p.cell, p.hidden), at_once = plan.team * kBackupThreads / lanes;
  const int64_t runs = ceil_div(p.hidden, lanes * backup_units(p.cell));
  const int64_t turns = p.cell.reductions ? ceil_div(plan.batch, at_once) * runs
                                          : ceil_div(plan.batch * runs, at_once);
  double clocks = turns * p.cell.segments() * kUnitsClocks, weights = 0;
  for (int k = 0; k < p.cell.products; ++k) {
    const auto [depth, outputs] = sides_of(p, k);
    weights += 1.0 * depth * outputs;
    const BackupProduct product(plan.tile, plan.team, plan.batch, depth, outputs,
                                plan.words - plan.sums_at);
    clocks += kPhaseClocks + product_clocks(plan, product) + turns * product.parts * kPartClocks;
    if (p.features)
      clocks +=
          product_clocks(plan, {plan.tile, plan.team, plan.batch, int(p.features), outputs, 0});
  }
  return clocks * (4.0 * weights * plan.teams > device.rates.l2_bytes ? kPastL2 : 1);
}

}  // namespace

int64_t backup_row_bytes(const Problem& p) {
  if (!p.features || p.dtype != Dtype::kFloat32) return 0;
  return 4 * (2 * kEntryWords + p.features + p.cell.gates * p.hidden);
}

std::optional<BackupPlan> plan_backup(const Problem& p, const Device& device, int64_t words) {
  std::optional<BackupPlan> best;
  const int most_teams = device.cooperative ? device.multiprocessors : 0;
  for (int teams = 1; teams <= std::min<int64_t>(p.groups, most_teams); ++teams) {
    BackupPlan plan{};
    plan.teams = teams, plan.team = device.multiprocessors / teams;
    if (!lay_out(plan, p, words)) break;
    const int64_t waves = ceil_div(p.groups * ceil_div(p.batch, plan.batch), teams);
    for (const int outputs : {128, 256}) {
      for (const int rows : {16, 32, 64, 128}) {
        BackupTile& tile = plan.tile = {outputs, rows, 1, needs_compensation(p)};
        tile.stages = std::min(device.shared_bytes / tile.shared_bytes(), kMostStages);
        if (tile.stages < kFewestStages) continue;
        if (tile.compensated && outputs * rows > kMostCompensatedSums) continue;
        plan.step_clocks = waves * batch_clocks(plan, p, device) * device.rates.slowness();
        if (!best || plan.step_clocks < best->step_clocks) best = plan;
      }
    }
  }
  return best;
}

}  // namespace jaxrnn
