// The backward cells: add up the partial sums of dh, and turn them into gate gradients.
#pragma once

#include "gpu/tensor/backward_product.cuh"
#include "gpu/tensor/rows.cuh"

namespace jaxrnn::gpu {

// Adds every sender's share in a fixed order, so there are no atomics and the bits repeat.
template <class T>
class SumReceiver {
  using Box = PartialSums<T>;
  static constexpr bool kPaired = Box::kPaired;
  static constexpr int kSenderBytes = Box::kSenderPackets * kPacketBytes;
  // From L2, a warp's two rows are kWidth packets of kValues sums from each sender.
  static constexpr int kValues = kPaired ? 8 : 4, kWidth = 32 / kValues;
  // Squads serve many tiles, whose sums have long been sent when their turn comes.
  static constexpr bool kEarly = T::layout().squad > 1;
  static constexpr int kLoads = T::layout().senders_at_once() / kValues,
                       kStride = kValues * kSenderBytes;

 public:
  JAXRNN_DEVICE explicit SumReceiver(const T& team)
      : team_(team),
        inbox_(make_inbox(team, first_read(team))),
        senders_(pinned(T::layout().senders(team.blocks))),
        lane_senders_(pinned(ceil_div(senders_ - team.lane / kWidth, kValues))),
        selector_(pinned(team.tile_row % 2 ? 0x3244 : 0x1044)) {}

  // Starts the loads for `total`, where that is worth doing ahead.
  JAXRNN_DEVICE void request(Turn turn) {
    if constexpr (kEarly) fetch(inbox_.address(turn), 0);
  }

  // Waits for this thread's unit of the turn's product. The whole warp must call it.
  JAXRNN_DEVICE float total(Turn turn) {
    if constexpr (T::kGrid) {
      return total_from_l2(turn);
    } else {
      constexpr int kMost = T::layout().senders(T::layout().largest_hidden() / T::kUnits);
      const uint32_t own = inbox_.address(turn);
      if (T::kBlock) team_.meet_product(turn);
      inbox_.wait(turn);
      const auto term = [&](int sender) {
        const auto word = load_shared<uint32_t>(own + sender * kSenderBytes);
        return __uint_as_float(kPaired ? __byte_perm(word, 0, selector_) : word);
      };
      if (kMost > 4 && senders_ <= 4) return tree_sum<std::min(kMost, 4)>(term);
      if (kMost > 8 && senders_ <= 8) return tree_sum<std::min(kMost, 8)>(term);
      return tree_sum<kMost>(term);
    }
  }

 private:
  static JAXRNN_DEVICE int first_read(const T& team) {
    if (!T::kGrid) return (team.tile_row / (1 + kPaired) * T::kUnits + team.local_unit) * 4;
    // A tile's odd last row has no neighbour, so those lanes repeat its last packet.
    const int packets = T::layout().row_slots(team.rows) * Box::kSlotPackets;
    return team.lane / kWidth * kSenderBytes +
           min(team.tile_row / 2 * kWidth + team.lane % kWidth, packets - 1) * kPacketBytes;
  }

  JAXRNN_DEVICE void fetch(const char* own, int first) {
    batch_ = {};
    batch_.request(own + first * kStride, lane_senders_ - first);
  }

  // The lanes split the senders, and then trade halves of their sums until each holds one total.
  JAXRNN_DEVICE float total_from_l2(Turn turn) {
    float sums[kValues] = {};
    const char* own = inbox_.address(turn);
    const auto add = [&](int first) {
      batch_.settle(own + first * kStride, lane_senders_ - first, turn.round);
      for_each<kValues>([&](int i) {
        const float sum = tree_sum<kLoads>([&](int n) {
          const uint32_t word = word_of(batch_.payload(n), i * 4 / kValues);
          return __uint_as_float(!kPaired ? word : i % 2 ? word & 0xffff0000 : word << 16);
        });
        sums[i] += sum;
      });
    };
    if (kEarly) add(0);
#pragma unroll 1
    for (int first = kEarly ? kLoads : 0; first * kValues < senders_; first += kLoads) {
      fetch(own, first);
      add(first);
    }
    const int lane = lane_;
    for_each<kPaired ? 3 : 2>([&](int level) {
      const int half = kValues / 2 >> level;
      const bool upper = lane & (half * kWidth);
      for_each<kValues / 2>([&](int i) {
        if (i >= half) return;
        const float kept = upper ? sums[i + half] : sums[i],
                    given = upper ? sums[i] : sums[i + half];
        sums[i] = kept + __shfl_xor_sync(kAllLanes, given, half * kWidth);
      });
    });
    const int row = lane / 16, quad = lane % 16 / 4, unit = lane % 4;
    return __shfl_sync(kAllLanes, sums[0], unit * 8 + row * 4 + quad);
  }

  const T& team_;
  const Inbox<T> inbox_;
  const int senders_, lane_ = pinned(team_.lane);
  const int lane_senders_;   // whose packets this lane reads from L2
  const uint32_t selector_;  // widens this thread's row of a bfloat16 pair
  Batch<kLoads, kStride> batch_;
};

template <class T>
class BackwardCells {
  using Cell = typename T::Cell;
  using Real = typename T::Real;
  using Gradients = Gradient<float, T::kGates>;
  static constexpr int kGates = T::kGates;

  struct Record {
    State<float> d_state;
    uint32_t linked;  // all ones if the step just undone read the h before it, else zero
  };
  using Totals = typename Rows<T, Record>::Totals;
  struct Bits {
    uint32_t gates[kGates], extra, h, dy, reset;
  };
  struct Prepared {
    typename Cell::template Slopes<float> slopes;
    float dy;
    uint32_t keep;  // zero after a reset, else all ones
  };

 public:
  JAXRNN_DEVICE explicit BackwardCells(const T& team)
      : team_(team),
        rows_(team),
        receiver_(team),
        writer_(team),
        saved_(team, unit_, arrays().saved),
        d_gates_(team, unit_, arrays().d_gates),
        d_product_(team, unit_, arrays().d_product),
        h_seen_(team, unit_, arrays().h_seen),
        dy_(team, unit_, arrays().dy),
        extra_(team, unit_, arrays().extra) {
    const int input = team.lane % 8;
    rows_.prefetch_from(true, saved_, input % kGates);
    if (Cell::kHasExtra) rows_.prefetch_from(input == 4, extra_);
    if (Cell::kNeedsH) rows_.prefetch_from(input == 5, h_seen_);
    rows_.prefetch_from(input == 6 && arrays().dy, dy_);
  }

  JAXRNN_DEVICE void begin() {
    rows_.begin([&](int tile, const Seat<T>& seat) {
#pragma unroll 1
      for (int round = 0; round < kPrefetchSteps; ++round) rows_.prefetch(step_of(round));
      rows_.record = {seat.load_state(arrays().dh, arrays().dc), 0};
      rows_.store_totals(tile, {});
    });
    load(rows_.cursor, step_of(0));
  }

  JAXRNN_DEVICE void prepare(Turn turn) {
    const Turn next = team_.crews_next(turn);
    const Cursor cursor = rows_.next_cursor(turn);
    Saved<float, kGates> saved{{}, from_bits<float>(bits_.extra), from_bits<Real>(bits_.h)};
    // Tied to the cursor, or an unrolled loop's slopes would be moved up into the turn before.
    const uint32_t late = T::kCrews < T::kTiles ? cursor.start & team_.opaque_zero() : 0;
    for_each<kGates>([&](int k) { saved.gates[k] = from_bits<Real>(bits_.gates[k] | late); });
    const auto clip = static_cast<float>(team_.call.problem.clip);
    prepared_ = {Cell::template slopes<Activations<true>>(saved, rows_.vectors, clip),
                 rows_.decode(bits_.dy | late), rows_.decode_keep(bits_.reset | late)};
    const uint32_t zero = rows_.zero_after(prepared_);
    receiver_.request({turn.tile, turn.round - 1 + zero});
    load(cursor, step_of(next.round) + zero);
    rows_.prefetch(step_of(turn.round + kPrefetchSteps));
  }

  // A row that does not run yields garbage. That stays in its own column of the product, which
  // `linked` then drops.
  JAXRNN_DEVICE void run(Turn turn) {
    receive(turn);
    State<float> d{rows_.record.d_state.h + prepared_.dy, rows_.record.d_state.c};
    // Adding to -0 changes nothing, so it costs nothing.
    Totals added, totals;
    for (float& x : added) x = -0.f;
    const Gradients gradients = Cell::backward(prepared_.slopes, rows_.vectors, d, added);
    writer_.put(turn, gradients.product);
    if (rows_.cursor.runs(step_of(turn.round))) {
      rows_.record = {{masked(d.h, prepared_.keep), masked(d.c, prepared_.keep)}, prepared_.keep};
      rows_.load_totals(turn.tile, totals);
      store(rows_.position(rows_.cursor, step_of(turn.round)), gradients);
      for_each<Cell::kVectors>([&](int k) { totals[k] += added[k]; });
      rows_.store_totals(turn.tile, totals);
    }
    rows_.switch_tile(turn.tile, team_.crews_next(turn).tile);
  }

  JAXRNN_DEVICE void finish() {
    rows_.finish([&](int tile) {
      receiver_.request({tile, team_.steps - 1});
      receive({tile, team_.steps});
      const Seat seat(team_, tile);
      if (!seat.occupied) return;
      seat.store_state(arrays().dh0, arrays().dc0, rows_.record.d_state);
      Totals totals;
      rows_.load_totals(tile, totals);
      for_each<Cell::kVectors>([&](int k) {
        seat.unit_in(arrays().d_vectors, Cell::kVectors)[k * team_.hidden] = totals[k];
      });
      seat.for_padding([&](uint32_t position) { store(position, {}); });
    });
  }

 private:
  JAXRNN_DEVICE const BackwardArrays& arrays() const { return team_.call.arrays; }
  // Past the first step it wraps around, to a step that no row runs.
  JAXRNN_DEVICE uint32_t step_of(uint32_t round) const { return team_.steps - 1 - round; }

  // Adds what came through the product in the round before.
  JAXRNN_DEVICE void receive(Turn turn) {
    if (turn.round > 0)
      rows_.record.d_state.h +=
          masked(receiver_.total({turn.tile, turn.round - 1}), rows_.record.linked);
  }

  JAXRNN_DEVICE void load(const Cursor& cursor, uint32_t step) {
    const uint32_t position = rows_.position(cursor, step);
    const bool runs = cursor.runs(step);
    saved_.load_if(runs, position, bits_.gates);
    if (Cell::kHasExtra) extra_.load_if(runs, position, &bits_.extra);
    if (Cell::kNeedsH) h_seen_.load_if(runs, position, &bits_.h);
    dy_.load_if(runs && arrays().dy, position, &bits_.dy);
    bits_.reset = rows_.load_reset_if(runs, position);
  }

  JAXRNN_DEVICE void store(uint32_t position, const Gradients& gradients) const {
    d_gates_.store(position, gradients.gates);
    if (Cell::kSplitGradient) d_product_.store(position, gradients.product);
  }

  const T& team_;
  const uint32_t unit_ = pinned(team_.unit);
  Rows<T, Record> rows_;
  SumReceiver<T> receiver_;
  const GradientWriter<T> writer_;
  const Column<Real, kGates> saved_, d_gates_, d_product_;
  const Column<Real> h_seen_, dy_;
  const Column<float> extra_;
  Bits bits_ = {};
  Prepared prepared_;
};

}  // namespace jaxrnn::gpu
