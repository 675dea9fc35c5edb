// The forward cells: add x·W to the product, update the state, and send h to the whole team.
#pragma once

#include "gpu/tensor/forward_product.cuh"
#include "gpu/tensor/rows.cuh"

namespace jaxrnn::gpu {

// Takes this block's part of a tile's h to every block's box.
template <class T>
class StateSender {
  static constexpr int kPorts =
      T::kCluster ? ceil_div(T::layout().largest_hidden() / T::kUnits, kWarps) : 1;

 public:
  JAXRNN_DEVICE explicit StateSender(const T& team)
      : team_(team),
        outbox_(make_outbox<kPorts>(
            team, {team.rank + team.warp, kWarps,
                   T::kCluster ? team.rank * 32 + team.lane : packet(team, team.unit)})),
        receivers_(pinned(receivers(team))),
        own_(team.at(T::kBlock ? T::layout().boxes_at() : T::layout().staging_at(),
                     packet(team, team.local_unit) * kPacketBytes + team.lane % 8 * 2)),
        outgoing_(team.staging(team.lane * kPacketBytes)) {}

  // Takes this thread's unit. The whole warp must call it.
  JAXRNN_DEVICE void put(Turn turn, float h) const {
    using Operand = typename T::Operand;
    if constexpr (T::kGrid) {
      const uint32_t pair = pack_pair<Operand>(h, __shfl_down_sync(kAllLanes, h, 1));
      const auto from = [&](int lanes) { return __shfl_down_sync(kAllLanes, pair, lanes); };
      outbox_.send_if(receivers_, 0, turn, {pair, from(2), from(4), from(6)});
    } else {
      const uint32_t offset = T::kBlock ? turn.slot() * SharedBoxes<T>::kBoxBytes : staged(turn);
      store_shared(own_ + offset, static_cast<uint16_t>(pack_pair<Operand>(h, 0)));
    }
  }

  // Ends the turn's puts. A block's part is a packet for each lane, and in a cluster each warp then
  // copies it to a peer or two: one long store to each costs far less than a short one a row.
  JAXRNN_DEVICE void publish(Turn turn) const {
    const bool wanted = turn.round != team_.steps;
    if constexpr (T::kCluster) {
      team_.sync_role();
      const Packet packet = load_shared<Packet>(outgoing_ + staged(turn));
      for_each<kPorts>([&](int port) {
        outbox_.send_if(wanted && port * kWarps < receivers_, port, turn, packet);
      });
    } else if constexpr (T::kTiles == 1) {
      if (wanted) team_.meet_product(turn);
    }
  }

 private:
  static JAXRNN_DEVICE int packet(const T& team, int unit) {
    return (unit / kChunk * T::kRows + team.tile_row) * 4 + unit % kChunk / 8;
  }
  static JAXRNN_DEVICE uint32_t staged(Turn turn) { return turn.tile * 32 * kPacketBytes; }

  // How many blocks, from its first peer on, take this lane's packet.
  static JAXRNN_DEVICE int receivers(const T& team) {
    if (T::kGrid) return team.lane % 8 == 0 && team.tile_row < team.rows;
    return team.lane / 4 % T::kRows < team.rows ? team.blocks - team.warp : 0;
  }

  const T& team_;
  const Outbox<T, kPorts> outbox_;
  const int receivers_;
  const uint32_t own_, outgoing_;
};

template <class T>
class ForwardCells {
  using Cell = typename T::Cell;
  using Real = typename T::Real;
  using Sums = ForwardSums<T>;
  using Residuals = Saved<float, T::kGates>;
  static constexpr int kGates = T::kGates, kDepthWarps = T::layout().depth_warps();

  struct Record {
    State<float> state;
    Scale scale;  // under which h travels; every block derives the same one for a row
  };
  struct Bits {
    uint32_t gates[kGates], reset;
  };
  struct Inputs {
    float gates[kGates];
    uint32_t keep;  // zero after a reset, else all ones
  };

 public:
  JAXRNN_DEVICE explicit ForwardCells(const T& team)
      : team_(team),
        rows_(team),
        sender_(team),
        sums_(team.buffers(Sums::byte(0, team.tile_row, team.local_unit))),
        gates_(team, unit_, arrays().gates),
        saved_(team, unit_, arrays().saved),
        y_(team, unit_, arrays().y),
        h_seen_(team, unit_, arrays().h_seen),
        extra_(team, unit_, arrays().extra) {
    rows_.prefetch_from(true, gates_, team.lane % kGates);
  }

  JAXRNN_DEVICE void begin() {
    rows_.begin([&](int tile, const Seat<T>& seat) {
#pragma unroll 1
      for (int step = 0; step < kPrefetchSteps; ++step) rows_.prefetch(step);
      rows_.record = {seat.load_state(arrays().h0, arrays().c0), first_scale(seat)};
      sender_.put({tile, 0}, outgoing());
      sender_.publish({tile, 0});
    });
    load(rows_.cursor, 0);
  }

  JAXRNN_DEVICE void prepare(Turn turn) {
    if (!has_rows()) return;
    const Turn next = team_.crews_next(turn);
    const Cursor cursor = rows_.next_cursor(turn);
    for_each<kGates>([&](int k) { inputs_.gates[k] = rows_.decode(bits_.gates[k]); });
    inputs_.keep = rows_.decode_keep(bits_.reset);
    load(cursor, next.round + rows_.zero_after(inputs_));
    rows_.prefetch(turn.round + kPrefetchSteps);
  }

  JAXRNN_DEVICE void run(Turn turn) {
    const Turn onward{turn.tile, turn.round + 1}, next = team_.crews_next(turn);
    const uint32_t sums = sums_ + Sums::offset(team_, turn);
    team_.meet_product(turn);
    if (!has_rows()) return sender_.publish(onward);
    const Residuals saved = advance(sums, turn.round);
    sender_.put(onward, outgoing());
    sender_.publish(onward);
    if (rows_.cursor.runs(turn.round))
      store(rows_.position(rows_.cursor, turn.round), rows_.record.state.h, saved);
    rows_.switch_tile(turn.tile, next.tile);
  }

  JAXRNN_DEVICE void finish() {
    rows_.finish([&](int tile) {
      const Seat seat(team_, tile);
      if (!seat.occupied) return;
      seat.store_state(arrays().h, arrays().c, rows_.record.state);
      seat.for_padding([&](uint32_t position) { store(position, 0, {}); });
    });
  }

 private:
  JAXRNN_DEVICE const ForwardArrays& arrays() const { return team_.call.arrays; }
  JAXRNN_DEVICE bool has_rows() const { return !T::kAllCellWarps || team_.warp_has_rows; }
  JAXRNN_DEVICE float outgoing() const {
    return rows_.record.state.h * (T::kScaled ? rows_.record.scale.apply() : 1.f);
  }

  JAXRNN_DEVICE Scale first_scale(const Seat<T>& seat) const {
    uint32_t largest = 0;
    if (T::kScaled && arrays().h0 && seat.has_row) {
      const float* h0 = seat.row_in(arrays().h0);
#pragma unroll 4
      for (int u = team_.lane % 16; u < team_.hidden; u += 16)
        largest = max(largest, magnitude(h0[u]));
    }
    return Scale(T::kScaled ? largest_of_lanes<16>(largest) : 0);
  }

  JAXRNN_DEVICE Residuals advance(uint32_t sums, uint32_t step) {
    auto& [state, scale] = rows_.record;
    Packet parts[kDepthWarps];
    for_each<kDepthWarps>(
        [&](int w) { parts[w] = load_shared<Packet>(sums + Sums::byte(w, 0, 0)); });
    const float unscale = T::kScaled ? scale.undo() : 1.f;
    float product[kGates];
    for_each<kGates>([&](int k) {
      const float sum =
          tree_sum<kDepthWarps>([&](int w) { return __uint_as_float(word_of(parts[w], k)); });
      product[k] = masked(sum * unscale, inputs_.keep);  // linear in h, so a reset may drop it here
    });
    State<float> next{masked(state.h, inputs_.keep), masked(state.c, inputs_.keep)};
    const auto clip = static_cast<float>(team_.call.problem.clip);
    const Residuals saved = Cell::template forward<Activations<!std::is_same_v<Real, Bfloat16>>>(
        inputs_.gates, product, rows_.vectors, clip, next);
    if (rows_.cursor.runs(step)) state = next;
    if (T::kScaled)
      scale = Cell::kRange == Range::kUnit || !inputs_.keep ? Scale::unit() : scale.at_least_unit();
    return saved;
  }

  JAXRNN_DEVICE void load(const Cursor& cursor, uint32_t step) {
    const uint32_t position = rows_.position(cursor, step);
    gates_.load_if(cursor.runs(step), position, bits_.gates);
    bits_.reset = rows_.load_reset_if(cursor.runs(step), position);
  }

  JAXRNN_DEVICE void store(uint32_t position, float y, const Residuals& saved) const {
    y_.store(position, &y);
    if (!arrays().saved) return;
    saved_.store(position, saved.gates);
    if (Cell::kHasExtra) extra_.store(position, &saved.extra);
    h_seen_.store(position, &saved.h);
  }

  const T& team_;
  const uint32_t unit_ = pinned(team_.unit);
  Rows<T, Record> rows_;
  const StateSender<T> sender_;
  const uint32_t sums_;
  const Column<Real, kGates> gates_, saved_;
  const Column<Real> y_, h_seen_;
  const Column<float> extra_;
  Bits bits_;
  Inputs inputs_ = {};
};

}  // namespace jaxrnn::gpu
