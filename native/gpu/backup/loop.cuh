// The time loop of the TF32 backup. plan/backup_launch.h says how it divides a problem.
//
// The rows of a batch are sorted by how many steps they have left, so those that still run are
// always the first, and the others cost nothing. For example, rows with 0, 7, 0 and 3 steps left
// make three steps of two rows, and then four steps of one.
#pragma once

#include "gpu/backup/product.cuh"
#include "gpu/portable/stored_row.cuh"
#include "gpu/wait.cuh"

namespace jaxrnn::gpu::backup {

// A barrier of `blocks` blocks, after which each sees all that the others have written.
struct Barrier {
  void* counter;
  uint32_t count;  // as it was when the barrier last opened
  int blocks;

  JAXRNN_DEVICE void meet() {
    count += blocks;
    __syncthreads();
    if (threadIdx.x == 0) {
      increment_count(counter);
      for (uint32_t polls = 0; int(load_count(counter) - count) < 0;) count_poll(polls);
    }
    __syncthreads();
  }
};

// A row in the sorted list. Positions are those of `Row`.
struct alignas(16) ListedRow {
  int row, steps;
  int position, stride;  // of the first step that this pass runs, and from there to the next
};

// A block's part in one batch. The whole block calls each of its functions.
template <class Cell, class Tiling>
class Batch {
  using OwnProduct = Product<Tiling, Cell::kBackward>;
  static constexpr int kProducts = Cell::sizes().products, kWarps = kBackupThreads / 32;

  struct Threads {
    static constexpr int kLanes = backup_lanes(Cell::sizes(), chosen::kHidden);
    static constexpr int kUnits = backup_units(Cell::sizes());
    static JAXRNN_DEVICE float rounded(float x) { return OwnProduct::rounded(x); }
  };
  using Units = portable::StoredRow<Cell, float, Threads>;

 public:
  JAXRNN_DEVICE Batch(const Problem& p, const BackupPlan& plan, const Arrays& a, float* share,
                      Barrier& barrier, int group)
      : p_(p), plan_(plan), a_(a), share_(share), barrier_(barrier), group_(group) {}

  JAXRNN_DEVICE void run(int first_row, int rows) {
    sort(first_row, rows);
    barrier_.meet();
    int running = count_running(rows, 0);
    each(0, running, [&](Units& units, int slot, const ListedRow& row) {
      units.begin();
      copy_features(slot, row, 0);
    });
    for (int step = 0; running > 0; ++step) {
      for_indices<kProducts>([&](auto phase) {
        constexpr int kPhase = decltype(phase)::value;
        if constexpr (!Cell::kBackward) multiply<kPhase>(running);
        each(0, running, [&](Units& units, int slot, const ListedRow& row) {
          copy_features(slot, row, step + 1);
          units.template run_phase<kPhase>(row.position + step * row.stride, step == 0);
        });
        if constexpr (Cell::kBackward) multiply<kProducts - 1 - kPhase>(running);
      });
      const int next = count_running(running, step + 1);
      if constexpr (Cell::kBackward)
        each(next, running, [](Units& units, int, const ListedRow&) { units.end(); });
      running = next;
    }
    barrier_.meet();  // before the next batch overwrites the list
  }

 private:
  JAXRNN_DEVICE ListedRow* list() const {
    return reinterpret_cast<ListedRow*>(share_ + kBackupCounterWords);
  }

  // A warp counts the rows that go before one row.
  JAXRNN_DEVICE void sort(int first_row, int rows) const {
    const int32_t* const left = a_.unfinished + 1 + group_ * p_.batch + first_row;
#pragma unroll 1
    for (int own = threadIdx.x / 32 * plan_.team + member_; own < rows;
         own += plan_.team * kWarps) {
      int before = 0;
      for (int other = threadIdx.x % 32; other < rows; other += 32)
        before += left[other] + (other < own) > left[own];
      before = __reduce_add_sync(kAllLanes, before);
      const Row row(p_, a_, group_, first_row + own);
      const int64_t stride = row.reversed == Cell::kBackward ? row.stride : -row.stride;
      const int64_t position = row.position(Cell::kBackward ? row.length - 1 : 0);
      if (threadIdx.x % 32 == 0)
        list()[before] = {first_row + own, int(row.length), int(position), int(stride)};
    }
  }

  // How many rows have more than `steps`. They are among the first `rows`.
  JAXRNN_DEVICE int count_running(int rows, int steps) {
    while (rows > 0 && steps >= shortest_) {
      const int slot = rows - 1 - int(threadIdx.x % 32);
      const int left = slot < 0 ? 0 : list()[slot].steps;
      const int ended = __reduce_add_sync(kAllLanes, int{slot >= 0 && left <= steps});
      rows -= ended;
      if (ended < 32) shortest_ = __shfl_sync(kAllLanes, left, ended);
    }
    return rows;
  }

  // The words of a row's operand.
  JAXRNN_DEVICE int operand_pitch() const {
    int64_t most = 0;
    for_indices<kProducts>([&](auto k) {
      constexpr ProductShape kShape = Cell::product(decltype(k)::value);
      most = std::max(most, Cell::kBackward ? kShape.columns(p_.hidden) : kShape.rows(p_.hidden));
    });
    return BackupProduct::pitch(most);
  }

  // Calls `visit(units, slot, row)` for this thread's share of the list from `first` up to `end`.
  // A *piece* is one run of a row's units, or with reductions the whole row.
  template <class Visitor>
  JAXRNN_DEVICE void each(int first, int end, Visitor visit) const {
    constexpr bool kWhole = Threads::kLanes == kBackupThreads;
    const int runs = ceil_div(p_.hidden, Units::kRunUnits), pieces = kWhole ? 1 : runs;
    const int stride = plan_.team * (kBackupThreads / Threads::kLanes);
    int piece = first * pieces + threadIdx.x / Threads::kLanes * plan_.team + member_;
    if (piece >= end * pieces) return;
    ListedRow following = list()[piece / pieces];
#pragma unroll 1
    for (; piece < end * pieces; piece += stride) {
      const int slot = piece / pieces, run = piece % pieces;
      const ListedRow row = following;
      following = list()[std::min((piece + stride) / pieces, end - 1)];
      const portable::RowArrays<float> arrays{
          share_ + plan_.operands_at + slot * operand_pitch(),
          share_ + plan_.sums_at + slot * sums_pitch_,
          parts_,
          part_stride_,
          share_ + plan_.carried_at + slot * Cell::sizes().carried * p_.hidden,
          share_ + plan_.gates_at + slot * Cell::sizes().gates * p_.hidden};
      Units units(p_, a_, group_, row.row, arrays, run, kWhole ? runs : run + 1);
      visit(units, slot, row);
    }
  }

  // Gathers x for `step`, as the operand of x·W. Each run of the row writes the same numbers.
  JAXRNN_DEVICE void copy_features(int slot, const ListedRow& row, int step) const {
    if constexpr (chosen::kFormsGates) {
      const int64_t position = (row.position + step * row.stride) / p_.directions;
      const float* const x = static_cast<const float*>(a_.inputs[0]) + position * p_.features;
      float* const to = share_ + plan_.features_at + slot * BackupProduct::pitch(p_.features);
      constexpr int kLanes = Threads::kLanes;
#pragma unroll 4
      for (int i = threadIdx.x % kLanes; step < row.steps && i < p_.features; i += kLanes)
        to[i] = OwnProduct::rounded(x[i]);
    }
  }

  template <int kProduct>
  JAXRNN_DEVICE void multiply(int running) {
    constexpr ProductShape kShape = Cell::product(kProduct);
    const int rows = kShape.rows(p_.hidden), columns = kShape.columns(p_.hidden);
    const int depth = Cell::kBackward ? columns : rows, outputs = Cell::kBackward ? rows : columns;
    const BackupProduct shares(Tiling::tile(), plan_.team, running, depth, outputs,
                               plan_.words - plan_.sums_at);
    sums_pitch_ = BackupProduct::pitch(outputs);
    parts_ = shares.parts, part_stride_ = running * sums_pitch_;
    const float* const weights =
        static_cast<const float*>(a_.recurrent[kProduct]) + int64_t{group_} * rows * columns;
    barrier_.meet();
    OwnProduct({share_ + plan_.operands_at, running, depth, operand_pitch()},
               {weights, rows, columns, columns}, shares, plan_.team)
        .run(member_, share_ + plan_.sums_at);
    if constexpr (chosen::kFormsGates) form_gates(running, columns);
    barrier_.meet();
  }

  // It starts from the team's last block, since the first have the most of the other product.
  JAXRNN_DEVICE void form_gates(int running, int columns) const {
    const int features = p_.features, directions = p_.directions;
    const int64_t line = int64_t{group_ / directions} * features * directions + group_ % directions;
    const float* const weights = static_cast<const float*>(a_.input_weights) + line * columns;
    OwnProduct({share_ + plan_.features_at, running, features, BackupProduct::pitch(features)},
               {weights, features, columns, directions * columns},
               {Tiling::tile(), plan_.team, running, features, columns, 0}, plan_.team)
        .run(plan_.team - 1 - member_, share_ + plan_.gates_at);
  }

  const Problem& p_;
  const BackupPlan& plan_;
  const Arrays& a_;
  float* const share_;  // the team's, of the workspace
  Barrier& barrier_;
  const int group_, member_ = blockIdx.x % plan_.team;
  int shortest_ = 0;                                  // no running row has fewer steps
  int parts_ = 0, part_stride_ = 0, sums_pitch_ = 0;  // of the last product
};

template <class Cell, class Tiling>
JAXRNN_DEVICE void loop(const Problem& p, const BackupPlan& plan, const Arrays& a) {
  const int team = blockIdx.x / plan.team, batches = ceil_div(int(p.batch), plan.batch);
  float* const share = static_cast<float*>(a.workspace) + int64_t{team} * plan.words;
  // The workspace holds arbitrary data, so each team first clears its barrier's counter. All blocks
  // must wait for that, and count in `unfinished[0]`, which is known to be 1 whenever there is
  // work.
  if (blockIdx.x % plan.team == 0 && threadIdx.x == 0) store_global(share, 0);
  Barrier{a.unfinished, 1, plan.teams * plan.team}.meet();
  Barrier barrier{share, 0, plan.team};
  for (int index = team; index < p.groups * batches; index += plan.teams) {
    const int first_row = index % batches * plan.batch;
    Batch<Cell, Tiling>(p, plan, a, share, barrier, index / batches)
        .run(first_row, std::min(plan.batch, int(p.batch) - first_row));
  }
}

}  // namespace jaxrnn::gpu::backup
