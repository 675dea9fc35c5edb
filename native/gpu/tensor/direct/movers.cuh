// The movers: they load a step's inputs and prepare them, stages ahead of the compute warps, and
// store its outputs afterwards.
#pragma once

#include "gpu/tensor/direct/ring.cuh"
#include "gpu/tensor/sequences.cuh"

namespace jaxrnn::gpu {

// A mover's units, as `Sequences` needs to know them. They are neighbours, unless H is odd: each
// then moves on its own, and neighbouring lanes must fill the sectors.
template <class T>
struct MoverUnits {
  using Cell = typename T::Cell;
  using Real = typename T::Real;
  static constexpr int hidden = T::hidden, kReach = T::kReach, kUnits = T::kUnits,
                       kGates = T::kGates, kPhases = 1;
  static constexpr int kWidth = kMoverWidth, kRowMovers = T::layout().row_movers(),
                       kUnitStep = hidden % 2 ? kRowMovers : 1;

  const T& team;
  const TensorLaunch& call = team.call;
  const int lane = team.lane, local_unit = threadIdx.x % kRowMovers * (kUnitStep == 1 ? kWidth : 1),
            unit = team.rank * kUnits + local_unit;

  JAXRNN_DEVICE uint32_t opaque_zero() const { return team.opaque_zero(); }
};

// A *pass* takes one step of every row, in one turn or several, or several steps in one turn.
template <class T>
class Movers {
  using Cell = typename T::Cell;
  using Ring = CellRing<T>;
  using Units = MoverUnits<T>;
  using Inputs = typename Sequences<Units>::Inputs;
  static constexpr int kAtOnce = T::layout().rows_at_once(), kStepRows = T::kTiles * T::kRows;
  static constexpr int kTurns = ceil_div(kStepRows, kAtOnce), kSteps = ceil_div(kAtOnce, kStepRows);
  static constexpr int kStagePasses = Ring::kSteps / kSteps,
                       kRingPasses = Ring::kStages * kStagePasses;
  // Inputs are loaded a turn ahead. Unless that turn prepares several backward steps, it is too
  // short for a trip to HBM, and they are called into L2 this many passes before.
  static constexpr int kPrefetchPasses = T::kBackward && kSteps > 1 ? 0 : 4;

 public:
  JAXRNN_DEVICE Movers(const T& team, const Units& units)
      : team_(team), units_(units), sequences_(units), stride_(stride_of(team)) {
    for_each<kTurns>([&](int n) {
      const int row = first_row() + n * kAtOnce;
      turns_[n] = {has_units() ? tile_row(row).cursor() : Cursor{0, 0},
                   Ring::address(team, row, units_.local_unit)};
    });
    for_each<kMoverWidth>(
        [&](int i) { load_vectors(team, units_.unit + i * Units::kUnitStep, vectors_[i]); });
  }

  JAXRNN_DEVICE void run() {
    const uint32_t passes = team_.steps / kSteps;
    load(turns_[0].cursor, 0);
#pragma unroll 1
    for (int pass = 0; pass < kPrefetchPasses; ++pass)
      for_each<kTurns>([&](int n) { prefetch(turns_[n].cursor, pass); });
#pragma unroll 1
    for (uint32_t pass = 0; pass != passes + kRingPasses; ++pass) {
#pragma unroll 1
      for (int n = 0; n < kTurns; ++n) take_turn(pass, n);
      if (pass < passes && (pass + 1) % kStagePasses == 0)
        Ring::announce(team_, Ring::kPrepared, pass / kStagePasses);
    }
    clear_padding();
  }

 private:
  struct Place {
    Cursor cursor;
    uint32_t address;  // of its first unit
  };

  // Stores what the compute warps left in this thread's cells of the ring, and fills those again.
  JAXRNN_DEVICE void take_turn(uint32_t pass, int nth) {
    const Place own = turns_[0];
    for_each<kTurns>([&](int n) { turns_[n] = n + 1 < kTurns ? turns_[(n + 1) % kTurns] : own; });
    const uint32_t first = own.address + Ring::offset(pass * kSteps),
                   onward = pass + (nth + 1 == kTurns);

    // Backward there is much to prepare, and the next loads travel meanwhile.
    Inputs inputs;
    if constexpr (T::kBackward) {
      sequences_.template decode</*kCopy=*/true>(inputs);
      load(turns_[0].cursor, onward + team_.zero_after(inputs));
    }
    if (kPrefetchPasses) prefetch(own.cursor, pass + kPrefetchPasses);
    if (pass >= kRingPasses) {
      const uint32_t old = pass - kRingPasses;
      if (nth == 0 && old % kStagePasses == 0)
        Ring::await(team_, Ring::kComputed, old / kStagePasses);
      if (own.cursor.runs(step_of(old))) store(first, position(own.cursor, old));
    }
    if constexpr (!T::kBackward) sequences_.decode(inputs);
    if (own.cursor.runs(step_of(pass))) prepare(first, inputs);
    if constexpr (!T::kBackward) load(turns_[0].cursor, onward + team_.zero_after(inputs));
  }

  JAXRNN_DEVICE void store(uint32_t address, uint32_t position) const {
    typename Sequences<Units>::Works works;
    for_each<kMoverWidth>(
        [&](int i) { Ring::read(Ring::onward(address, i * Units::kUnitStep), works[i].stores); });
    if (T::kBounded && __float_as_uint(works[0].stores[0]) == Ring::kStopped) return;
    sequences_.store(position, works);
  }

  JAXRNN_DEVICE void prepare(uint32_t address, const Inputs& inputs) const {
    for_each<kMoverWidth>([&](int i) {
      float prepared[Cell::kPrepared];
      Cell::template prepare<MathOf<T>>(inputs[i], vectors_[i], prepared);
      Ring::write(Ring::onward(address, i * Units::kUnitStep), prepared);
    });
  }

  JAXRNN_DEVICE void clear_padding() const {
#pragma unroll 1
    for (int n = 0; n < kTurns; ++n) {
      const TileRow<T> own = tile_row(first_row() + n * kAtOnce);
      if (!own.exists || !has_units()) continue;
      const Row row = own.row();
#pragma unroll 1
      for (int64_t t = row.length + first_step(); t < team_.call.problem.steps; t += kSteps)
        sequences_.clear(static_cast<uint32_t>(row.position(t)));
    }
  }

  // A pass counts its rows through the tiles and the steps.
  static JAXRNN_DEVICE int first_row() { return threadIdx.x / Units::kRowMovers; }
  static JAXRNN_DEVICE int first_step() { return kSteps > 1 ? first_row() / kStepRows : 0; }
  JAXRNN_DEVICE bool has_units() const { return units_.unit < T::hidden && first_row() < kAtOnce; }
  JAXRNN_DEVICE TileRow<T> tile_row(int row) const {
    return {team_, row / T::kRows % T::kTiles, row % T::kRows};
  }

  // Past the last pass, this is a step that no row runs.
  JAXRNN_DEVICE uint32_t step_of(uint32_t pass) const {
    const uint32_t round = pass * kSteps + first_step();
    return T::kBackward ? team_.steps - 1 - round : round;
  }
  JAXRNN_DEVICE uint32_t position(const Cursor& cursor, uint32_t pass) const {
    return cursor.start + step_of(pass) * stride_;
  }
  JAXRNN_DEVICE void load(const Cursor& cursor, uint32_t pass) {
    sequences_.load_if(cursor.runs(step_of(pass)), position(cursor, pass));
  }
  JAXRNN_DEVICE void prefetch(const Cursor& cursor, uint32_t pass) const {
    sequences_.prefetch_if(cursor.runs(step_of(pass)), position(cursor, pass));
  }

  const T& team_;
  const Units& units_;
  Sequences<Units> sequences_;
  const uint32_t stride_;
  Place turns_[kTurns];  // the current one first
  float vectors_[kMoverWidth][room_for(Cell::sizes().vectors)];
};

}  // namespace jaxrnn::gpu
