#include "plan/portable_plan.h"

#include <algorithm>
#include <optional>
#include <string>

#include "plan/matrix_plan.h"
#include "plan/row_spread.h"

namespace jaxrnn {
namespace {

constexpr int kWidestResident = kPatchSide * kPortableThreads;  // a quad of outputs to a thread
constexpr int kMostRows = 32;
constexpr int64_t kMostMailboxBytes = 18 << 20;

bool is_pointwise(const Problem& p) { return !p.cell.products && !p.cell.reductions; }

// With few units, only loads far ahead keep the memory busy. With many, other threads do, and the
// registers of those loads would leave room for fewer threads.
int steps_ahead(const Problem& p, const Device& device) {
  const int64_t units = p.groups * p.batch * p.hidden / device.multiprocessors;
  return units < 384 ? 32 : units < 768 ? 8 : 4;
}

int64_t weight_bytes(const Problem& p) {
  return p.cell.gates * p.hidden * p.hidden * size_of_acc(p.dtype);
}

// A value travels in 32-bit pieces, each in a 64-bit word, and a mailbox has two slots.
int64_t mailbox_bytes_per_value(const Problem& p) { return 4 * size_of_acc(p.dtype); }

// A team gains nothing from more blocks than hold the weights in registers, with some slack.
int largest_team(const Problem& p) {
  const int acc = size_of_acc(p.dtype);
  const int held = kPortableThreads * register_patches(acc) * kPatchSide * kPatchSide * acc;
  const int64_t needed =
      std::max(ceil_div(weight_bytes(p), held), ceil_div(p.hidden, kPortableThreads));
  return static_cast<int>(needed + needed / 3);
}

// The workspace cannot depend on the device, so it sets two budgets that every plan must meet.
int64_t packing_budget(const Problem& p) {
  return round_up(weight_bytes(p) + weight_bytes(p) / 4 + (16 << 10), 256);
}

int64_t mailbox_budget(const Problem& p) {
  if (largest_team(p) <= 1) return 0;
  const int64_t per_row = (p.backward ? largest_team(p) : 1) * round_up(p.hidden, kPatchSide) *
                          mailbox_bytes_per_value(p);
  if (p.groups == kUnknown || p.batch == kUnknown) return kMostMailboxBytes;
  // A group's last tile may be partly empty, but never by as many rows as the batch has.
  return std::min(kMostMailboxBytes, 2 * p.groups * p.batch * per_row);
}

// The models below count clocks per step, with the rates of a recent data-centre GPU.
constexpr double kLanes = 128;  // float32 multiply-adds per clock and multiprocessor
constexpr double kSharedBytesPerClock = 128, kCacheBytesPerClock = 40;

int streamed_patches(const PortablePlan& plan) {
  return std::max(0, plan.patches - plan.held_patches - plan.shared_patches);
}

double resident_clocks(const PortablePlan& plan, const Problem& p, const Device& device) {
  const int acc = size_of_acc(p.dtype), pass = rows_per_pass(acc);
  const int passes = plan.rows / pass + plan.rows % pass / 2 + plan.rows % 2;
  const double patch = kPatchSide * kPatchSide;
  const double multiply = 1.3 * patch * plan.patches * plan.rows * kPortableThreads / kLanes *
                          (p.dtype == Dtype::kFloat64 ? device.rates.float64_ratio : 1);
  const double read =
      passes * patch * acc * plan.workers() *
      (plan.shared_patches / kSharedBytesPerClock + streamed_patches(plan) / kCacheBytesPerClock);
  double clocks = 225 * acc + std::max(multiply, read) + std::min(multiply, read) / 3;
  if (plan.team > 1) {
    const int64_t values = plan.rows * p.hidden;
    const int64_t per_thread = p.backward ? plan.team : ceil_div(values, kPortableThreads);
    const int64_t round_trips = ceil_div(per_thread * acc / 4, kWordsInFlight);
    clocks += 900 + 600 * round_trips + (p.backward ? 4 : 2) * values * acc / kCacheBytesPerClock;
  }
  return p.cell.phases() * clocks +
         p.cell.reductions * (300 + 3 * p.hidden + (plan.team > 1 ? 1500 : 0));
}

// The plan with `units` units to a block, if it fits. `budget` is for the mailboxes.
std::optional<PortablePlan> plan_resident(const Problem& p, const Device& device, int units,
                                          int64_t budget) {
  const int hidden = static_cast<int>(p.hidden), acc = size_of_acc(p.dtype);
  PortablePlan plan{};
  plan.kind = PortableKind::kResident;
  plan.units = units;
  plan.team = ceil_div(hidden, units);
  plan.quads = ceil_div(p.backward ? hidden : p.cell.gates * units, kPatchSide);
  if (units > kPortableThreads || plan.quads > kPortableThreads) return {};
  const int depth = ceil_div(p.backward ? p.cell.gates * units : hidden, kPatchSide);
  plan.patches = ceil_div(depth, kPortableThreads / plan.quads);
  plan.slices = ceil_div(depth, plan.patches);

  const int layer_bytes = plan.workers() * kPatchSide * kPatchSide * acc;  // a patch per thread
  const int64_t packed_per_group = int64_t{plan.team} * plan.patches * layer_bytes;
  if (packed_per_group > packing_budget(p)) return {};
  plan.packed_bytes = p.groups * packed_per_group;

  const int at_once = device.multiprocessors / plan.team;
  const int row_bytes = (plan.inputs() + plan.slices * plan.outputs()) * acc;
  const int64_t row_mail = plan.exchanged(p) * mailbox_bytes_per_value(p);
  int64_t most_rows =
      std::min({kMostRows, kPortableThreads / units, device.shared_bytes / row_bytes});
  if (row_mail * p.groups * p.batch > budget / 2) {
    most_rows = std::min(most_rows, budget / (row_mail * at_once));
  }
  if (most_rows < 1) return {};
  const RowSpread spread = spread_rows(p, at_once, most_rows, plan.team);
  plan.rows = spread.rows, plan.teams = spread.teams;
  plan.mailbox_bytes = row_mail * plan.rows * plan.teams;

  const int room = (device.shared_bytes - plan.rows * row_bytes) / layer_bytes;
  plan.held_patches = std::min(register_patches(acc), device.weight_registers / (kPatchSide * acc));
  plan.shared_patches = std::clamp(plan.patches - plan.held_patches, 0, room);
  plan.shared_bytes = plan.rows * row_bytes + plan.shared_patches * layer_bytes;
  plan.step_clocks = spread.waves * resident_clocks(plan, p, device) * device.rates.slowness();
  return plan;
}

std::string counted(int64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

}  // namespace

bool can_reside(const Problem& p) { return p.cell.products && p.hidden <= kWidestResident; }

PortablePlan plan_portable(const Problem& problem, const Device& device) {
  Problem p = problem;
  p.groups = std::max<int64_t>(p.groups, 1);
  p.batch = p.batch == kUnknown ? kMostRows : std::max<int64_t>(p.batch, 1);

  PortablePlan best{};
  best.team = 1;
  best.teams = static_cast<int>(std::min(p.groups * p.batch, kMostTeams));
  if (!is_pointwise(p)) best.shared_bytes = 2 * kPortableThreads * size_of_acc(p.dtype);
  if (is_pointwise(p)) {
    best.kind = PortableKind::kPointwise;
    best.teams = static_cast<int>(
        std::min(ceil_div(p.groups * p.batch * p.hidden, kPointwiseThreads), kMostTeams));
    best.steps_ahead = steps_ahead(p, device);
  }
  if (p.hidden < 1 || !can_reside(p)) return best;
  const int largest = device.cooperative ? std::min(largest_team(p), device.multiprocessors) : 1;
  for (int team = 1, previous = 0; team <= largest; ++team) {
    const int units = static_cast<int>(ceil_div(p.hidden, team));
    if (units == previous) continue;
    previous = units;
    const auto plan = plan_resident(p, device, units, mailbox_budget(p));
    const bool is_first = best.kind != PortableKind::kResident;
    if (plan && (is_first || plan->step_clocks < best.step_clocks)) best = *plan;
  }
  // Matrix cores have been the faster at every size that was timed, from H = 32.
  for (const PortablePlan& plan : matrix_plans(p, device)) {
    if (best.kind != PortableKind::kMatrix || plan.step_clocks < best.step_clocks) best = plan;
  }
  return best;
}

Workspace portable_workspace(const Problem& p) {
  if (is_pointwise(p)) return {};
  const int64_t per_row = general_lines(p.cell) * p.hidden * size_of_acc(p.dtype);
  if (!can_reside(p)) return {0, 0, per_row};
  return {mailbox_budget(p), packing_budget(p), per_row};
}

Choice describe(const PortablePlan& plan, const Problem& p) {
  if (plan.kind == PortableKind::kPointwise)
    return {"pointwise", "a thread for each unit", true, "", {{"blocks", plan.teams}}};
  if (plan.kind == PortableKind::kGeneral) {
    const bool preferred = !p.cell.products && p.hidden <= kWidestResident;
    return {"portable",
            "1 row a block, weights and state in global memory",
            preferred,
            preferred ? "" : "the hidden size is too large for the portable kernel to keep on chip",
            {{"teams", plan.teams}, {"blocks", 1}, {"rows", 1}}};
  }
  const bool matrix = plan.kind == PortableKind::kMatrix;
  const MatrixLayout& layout = plan.matrix;
  const bool streams = matrix ? layout.streamed() : streamed_patches(plan);
  const bool caches = matrix ? layout.cached : plan.shared_patches;
  const char* where = streams  ? "on chip and streamed"
                      : caches ? "in registers and shared memory"
                               : "in registers";
  return {"portable",
          counted(plan.rows, "row") + " on " + counted(plan.team, "block") + ", weights " + where +
              (matrix ? ", on matrix cores" : ""),
          true,
          "",
          {{"teams", plan.teams},
           {"blocks", plan.team},
           {"units", plan.units},
           {"rows", plan.rows},
           {"slices", matrix ? layout.slices : plan.slices},
           {"shared_bytes", plan.shared_bytes}},
          p.steps * plan.step_clocks / kClocksPerMicrosecond};
}

}  // namespace jaxrnn
