// The portable time loops that keep their state, and as many weights as fit, on chip.
//
// A *link* holds the block's weights, multiplies by them, and exchanges numbers with the rest of
// the team. There is one for plain multiply-adds (vector_link.cuh) and one for matrix cores
// (matrix/link.cuh). One product is these calls:
//
//   forward    begin_operand, send_operand, receive_operand, multiply, read_gates
//   backward   write_gradients, multiply, receive_gradients, read_gradient
//
// A thread stores its outputs and prepares its inputs between sending and receiving, when it would
// only wait. It fetches the next inputs after it has received, since loads return in order.
#pragma once

#include "gpu/portable/gather.cuh"
#include "gpu/portable/unit.cuh"

namespace jaxrnn::gpu::portable {

// A thread's first kCount places in a tile, with the unit that is in each.
template <class Cell, class Real, int kCount>
struct Owned {
  using OwnUnit = Unit<Cell, Real, std::conditional_t<sizeof(Real) == 2, QuickMath, ExactMath>>;

  Owned<Cell, Real, kCount - 1> others;
  Place place;
  OwnUnit unit;  // in the padding, some other thread's, which is safe to read with
  typename OwnUnit::Fetched fetched;
  typename OwnUnit::Prepared prepared;
  int64_t length;    // of the row; 0 in the padding
  int64_t stride;    // from the position of one step to that of the next in this pass
  int64_t position;  // of the current step, if the row runs it

  __device__ __forceinline__ Owned(const Problem& p, const PortablePlan& plan, const Arrays& arrays,
                                   const Tile& tile)
      : others(p, plan, arrays, tile),
        place(p, plan, tile, kCount - 1),
        unit(p, arrays, tile.group, tile.first_row + (place.owner ? place.tile_row : 0),
             place.owner ? place.unit : 0) {
    const Row& row = unit.row();
    const int64_t forward = row.reversed ? -row.stride : row.stride;
    length = precomputed(place.owner ? row.length : 0);
    stride = precomputed(Cell::kBackward ? -forward : forward);
    position = row.position(0) + (Cell::kBackward ? (tile.steps - 1) * forward : 0);
  }

  __device__ __forceinline__ bool runs(int64_t step) const {
    return static_cast<uint64_t>(step) < static_cast<uint64_t>(length);
  }
  __device__ __forceinline__ void fetch(int64_t step, int64_t at) {
    fetched = runs(step) ? unit.fetch_at(at) : typename OwnUnit::Fetched{};
  }

  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
    others.each(visit);
    visit(*this);
  }
};

template <class Cell, class Real>
struct Owned<Cell, Real, 0> {
  __device__ __forceinline__ Owned(const Problem&, const PortablePlan&, const Arrays&,
                                   const Tile&) {}
  template <class Visit>
  __device__ __forceinline__ void each(Visit) {}
};

// A block's part in one tile. The whole block calls each of its functions.
template <class Cell, class Real, class Link>
class Resident {
  using Acc = AccOf<Real>;
  static constexpr int kPhases = Cell::sizes().phases(), kGates = Cell::sizes().gates;

 public:
  __device__ __forceinline__ Resident(const Problem& p, const PortablePlan& plan,
                                      const Arrays& arrays, const Tile& tile, Link& link)
      : hidden_(static_cast<int>(p.hidden)),
        tile_(tile),
        link_(link),
        owned_(p, plan, arrays, tile) {}

  __device__ __forceinline__ void run() {
    owned_.each([&](auto& own) {
      own.unit.start();
      own.fetch(Cell::kBackward ? tile_.steps - 1 : 0, own.position);
      if (own.place.owner) own.unit.zero_padding();
    });
    if (tile_.steps > 0) {
      if constexpr (Cell::kBackward) {
        backward();
      } else {
        forward();
      }
    }
    each_owner([](auto& own) { own.unit.save(); });
  }

 private:
  __device__ __forceinline__ void forward() {
    send_operand<0>();
    for (int64_t step = 0; step < tile_.steps; ++step) {
      prepare();
      for_indices<kPhases>([&](auto phase) {
        constexpr int kPhase = decltype(phase)::value;
        if constexpr (kPhase > 0) send_operand<kPhase>();
        link_.receive_operand(tile_);
        if constexpr (kPhase == 0) fetch(step + 1);
        link_.multiply(tile_);
        each_running(step, [&](auto& own) { link_.read_gates(own.place, own.unit.work.product); });
        compute<kPhase>(step);
      });
      if (step + 1 < tile_.steps) send_operand<0>();
      store(step);
    }
  }

  // Each turn finishes the step after `step` and begins `step`, whose slopes it works out while the
  // team's shares of the gradient are on their way.
  __device__ __forceinline__ void backward() {
    for (int64_t step = tile_.steps - 1;; --step) {
      prepare();
      if (step + 1 < tile_.steps) {
        link_.receive_gradients(tile_);
        each_running(step + 1,
                     [&](auto& own) { own.unit.receive(link_.read_gradient(own.place)); });
      }
      if (step < 0) break;
      for_indices<kPhases>([&](auto phase) {
        constexpr int kPhase = decltype(phase)::value;
        if constexpr (kPhase > 0) {
          link_.receive_gradients(tile_);
          each_running(
              step, [&](auto& own) { own.unit.work.passed[0] = link_.read_gradient(own.place); });
        }
        if constexpr (kPhase + 1 == kPhases) fetch(step - 1);
        compute<kPhase>(step);
        each_owner([&](auto& own) {
          Acc gates[kGates];
          for (int g = 0; g < kGates; ++g) gates[g] = own.unit.template gradient<kPhase>(g);
          link_.write_gradients(own.place, gates);
        });
        link_.multiply(tile_);
      });
      store(step);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void each_owner(Visit visit) {
    owned_.each([&](auto& own) {
      if (own.place.owner) visit(own);
    });
  }

  template <class Visit>
  __device__ __forceinline__ void each_running(int64_t step, Visit visit) {
    owned_.each([&](auto& own) {
      if (own.runs(step)) visit(own);
    });
  }

  // `step` is the next one.
  __device__ __forceinline__ void fetch(int64_t step) {
    owned_.each([&](auto& own) { own.fetch(step, own.position + own.stride); });
  }
  __device__ __forceinline__ void prepare() {
    owned_.each([&](auto& own) {
      own.prepared = own.unit.prepare(own.fetched);
      // Or the compiler would keep the last step's in registers, for a step that does not run.
      own.unit.work = {};
    });
  }
  // Ends the step.
  __device__ __forceinline__ void store(int64_t step) {
    owned_.each([&](auto& own) {
      if (own.runs(step)) own.unit.store_at(own.position);
      own.position += own.stride;
    });
  }

  template <int kPhase>
  __device__ __forceinline__ void send_operand() {
    link_.begin_operand();
    owned_.each(
        [&](auto& own) { link_.send_operand(own.place, own.unit.template operand<kPhase>()); });
  }

  template <int kPhase>
  __device__ __forceinline__ void compute(int64_t step) {
    for_segments<Cell, kPhase>(
        [&](auto segment) {
          each_running(step, [&](auto& own) {
            own.unit.template compute<decltype(segment)::value>(own.prepared);
          });
        },
        [&](auto segment) { reduce<decltype(segment)::value>(); });
  }

  // The numbers in `passed` rotate, so that one copy of the code serves all of a segment's.
  template <int kSegment>
  __device__ __forceinline__ void reduce() {
    constexpr Segment kOwn = Cell::segment(kSegment);
    constexpr int kCount = kOwn.reduced();
    const Lines<Acc> terms = link_.terms();
    Gather<Acc>& gather = link_.gather();
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      shared_barrier();
      gather.begin();
      owned_.each([&](auto& own) { gather.send(own.place, own.unit.work.passed[0], terms); });
      gather.receive(tile_, terms);
      shared_barrier();
      each_owner([&](auto& own) {
        Acc* passed = own.unit.work.passed;
        for (int k = 1; k < kCount; ++k) passed[k - 1] = passed[k];
        passed[kCount - 1] =
            reduced(Cell::segment(kSegment), i, terms.of(own.place.tile_row), hidden_);
      });
    }
    shared_barrier();
  }

  const int hidden_;
  const Tile& tile_;
  Link& link_;
  Owned<Cell, Real, Link::kUnitsPerThread> owned_;
};

template <class Cell, class Real, class Link>
__device__ __forceinline__ void resident_loop(const Problem& p, const PortablePlan& plan,
                                              const Arrays& arrays) {
  Link link(p, plan, arrays.workspace);
  for (int64_t index = blockIdx.x / plan.team; index < Tile::count(p, plan); index += plan.teams) {
    const Tile tile(p, plan, arrays, index);
    if (arrays.unfinished && tile.steps == 0) continue;
    link.load_weights(arrays.workspace, tile);
    Resident<Cell, Real, Link>(p, plan, arrays, tile, link).run();
  }
}

}  // namespace jaxrnn::gpu::portable
