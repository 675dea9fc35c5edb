// The forward product: gathers all of a tile's h, and multiplies it into this block's gates.
#pragma once

#include "gpu/tensor/link.cuh"
#include "gpu/tensor/packet/self_scaled.cuh"
#include "gpu/tensor/product_share.cuh"
#include "gpu/tensor/watch.cuh"
#include "gpu/tensor/weights.cuh"

namespace jaxrnn::gpu {

// The product passes to the cells as [four gates][depth warp][row][unit], a packet each. Turns
// alternate between two buffers: the cells have read one before they meet the product over the
// other. Crews that meet it apart have two each. Otherwise a lone tile needs only one, because its
// product begins by meeting the cells.
template <class T>
struct ForwardSums {
  static constexpr int kPitch = T::layout().sums_pitch() * kPacketBytes;

  static JAXRNN_DEVICE uint32_t offset(const T& team, Turn turn) {
    const uint32_t buffer = T::kCrewsApart
                                ? turn.slot()
                                : (turn.round * team.tiles + turn.tile) % T::layout().buffers(1);
    return buffer * T::layout().sums_packets() * kPacketBytes;
  }
  static JAXRNN_DEVICE int byte(int depth_warp, int row, int unit, int gate = 0) {
    return ((gate / 4 * T::layout().depth_warps() + depth_warp) * T::kRows + row) * kPitch +
           unit * kPacketBytes;
  }
};

// The cells' end of those buffers.
template <class T>
class ProductReader {
  using Sums = ForwardSums<T>;
  static constexpr int kDepthWarps = T::layout().depth_warps();

 public:
  JAXRNN_DEVICE explicit ProductReader(const T& team)
      : team_(team), first_(team.buffers(Sums::byte(0, team.tile_row, team.local_unit))) {}

  JAXRNN_DEVICE void await(Turn turn) const { team_.meet_product(turn); }

  template <int kGates>
  JAXRNN_DEVICE void read(Turn turn, float (&product)[T::kWidth][kGates]) const {
    const uint32_t address = first_ + Sums::offset(team_, turn);
    for_each<T::kWidth>([&](int i) {
      Packet parts[kDepthWarps];
      for_each<kGates>([&](int k) {
        for_each<kDepthWarps>([&](int w) {
          if (k % 4 == 0)
            parts[w] = load_shared<Packet>(address + Sums::byte(w, 0, i * T::kUnitStep, k));
        });
        product[i][k] =
            tree_sum<kDepthWarps>([&](int w) { return __uint_as_float(word_of(parts[w], k % 4)); });
      });
    });
  }

 private:
  const T& team_;
  const uint32_t first_;
};

// The weights are the MMA's A, and the rows its N. A mailbox holds h as [chunk][row][4 packets]. A
// lane's packet is its B operand for two MMA steps as it stands, since the packed weights follow
// the same order of units.
template <class T>
class ForwardProduct {
  using Sums = ForwardSums<T>;
  static constexpr int kUnitWarps = T::layout().unit_warps(),
                       kDepthWarps = T::layout().depth_warps();
  static constexpr int kChunks =
      std::min(4, ceil_div(T::hidden, kChunk* kDepthWarps));  // in a panel
  static constexpr int kChunkBytes = T::kRows * 4 * kPacketBytes,
                       kStride = kDepthWarps * kChunkBytes;
  static constexpr int kAllChunks = ceil_div(T::hidden, kChunk);
  using Scales = std::conditional_t<T::kSelfScaled, RowScales<kChunks, T::kGrid>, NoRowScales>;

  template <int kProduct>
  struct Part : ProductShare<T, kProduct> {
    using Share = ProductShare<T, kProduct>;
    using Accumulators = float[round_up(Share::kGates, 4)][4];  // [gate]
    static constexpr int kFirstFragment = T::layout().fragments_before(kProduct, T::blocks);
    static constexpr int kSentChunks =
        std::min(int{kAllChunks}, Share::operand_blocks() * T::kUnits / kChunk);
    // The most chunks that a warp has weights for, and that it is sent.
    static constexpr int kHeld = std::min(T::layout().warp_chunks(kProduct, T::blocks),
                                          ceil_div(kAllChunks, kDepthWarps)),
                         kSent = ceil_div(kSentChunks, kDepthWarps);
  };

 public:
  // Columns of the MMA beyond the tile's rows repeat its last row, and their results are dropped.
  JAXRNN_DEVICE explicit ForwardProduct(const T& team)
      : team_(team),
        inbox_(make_inbox(
            team, team.warp / kUnitWarps * kChunkBytes +
                      (min(team.lane / 4, team.rows - 1) * 4 + team.lane % 4) * kPacketBytes)),
        chunks_(own_chunks<kAllChunks>(team)),
        spare_rows_(pinned(team.rows - team.lane % 4 * 2)),
        results_(team.buffers(Sums::byte(team.warp / kUnitWarps, team.lane % 4 * 2,
                                         team.warp % kUnitWarps * 16 + team.lane / 4))),
        weights_(team) {
    if constexpr (T::kGrid && T::kTiles == 0) state_.request(inbox_.address({0, 0}), chunks_);
  }

  JAXRNN_DEVICE void run(Turn turn, int phase) {
    with_product<T>(phase, [&](auto product) { multiply<Part<decltype(product)::value>>(turn); });
  }

 private:
  template <class P>
  JAXRNN_DEVICE void multiply(Turn turn) {
    typename P::Accumulators d = {};
    Scales scales;
    if constexpr (T::kGrid) {
      multiply_from_l2<P>(d, scales, turn);
    } else {
      multiply_from_shared<P>(d, scales, turn);
    }
    const float unscale[] = {weights_.unscale() * scales.unscale(0),
                             weights_.unscale() * scales.unscale(1)};
    const uint32_t address = results_ + Sums::offset(team_, turn);
    for_each<round_up(P::kGates, 4)>([&](int n) {
      const int i = n % 4, k = n - i;
      const float s = unscale[i % 2];
      if (i % 2 < spare_rows_) {
        store_shared(address + Sums::byte(0, i % 2, i / 2 * 8, k),
                     pack_floats(s * d[k][i], s * d[k + 1][i], s * d[k + 2][i], s * d[k + 3][i]));
      }
    });
    team_.meet_cells(turn);
  }

  template <class P>
  JAXRNN_DEVICE void multiply_chunk(typename P::Accumulators& d, int chunk, const Packet& b) const {
    for_each<2 * P::kGates>([&](int f) {
      const bool late = f >= P::kGates;
      mma<typename T::Operand>(d[f % P::kGates],
                               weights_[P::kFirstFragment + chunk * 2 * P::kGates + f],
                               late ? b.z : b.x, late ? b.w : b.y);
    });
  }

  // Every warp takes as many chunks as any has: those past the depth have zero weights.
  template <class P>
  JAXRNN_DEVICE void multiply_from_shared(typename P::Accumulators& d, Scales& scales,
                                          Turn turn) const {
    const uint32_t address = inbox_.address(turn);
    if (T::kBlock) team_.meet_cells(turn);
    inbox_.wait(turn);
    // Units past a narrow product get zeros, but those of a watched operand must see it stop too.
    if (P::kUnits < T::hidden && !RangeWatch<T>::kExists &&
        team_.rank * T::kUnits + team_.warp % kUnitWarps * 16 >= P::kUnits)
      return;
    for_each<ceil_div(P::kHeld, kChunks)>([&](int panel) {
      const int from = panel * kChunks, count = P::kHeld - from;
      // The second panel's weights come from shared memory too, and need the registers.
      const bool ahead = panel == 0 || T::kSelfScaled;
      Packet b[kChunks] = {};
      const auto load = [&](int i) { b[i] = load_shared<Packet>(address + (from + i) * kStride); };
      for_each<kChunks>([&](int i) {
        if (ahead && i < count) load(i);
      });
      scales.meet(b, count, d);
      for_each<kChunks>([&](int i) {
        if (i >= count) return;
        if (!ahead) load(i);
        multiply_chunk<P>(d, from + i, scales.operand(b[i], i));
      });
    });
  }

  // With many tiles, the next one's h has long been sent, and each register is refilled as soon as
  // it is free. With a lone tile, early polls would only fail and crowd out the stores that they
  // wait for, so they start a moment after our own cells have sent. The tags stay in: on one unit
  // in eight they are an error of one last place, no larger than that of clearing them.
  template <class P>
  JAXRNN_DEVICE void multiply_from_l2(typename P::Accumulators& d, Scales& scales, Turn turn) {
    const int chunks = !P::has_gates(team_)           ? 0
                       : P::kSentChunks == kAllChunks ? chunks_
                                                      : own_chunks<P::kSentChunks>(team_);
    constexpr bool kEarly = T::kTiles == 0;
    const auto panel = [&](int from, bool refill, Turn of, int onward) {
      state_.settle(inbox_.address(turn) + from * kStride, chunks - from, turn.round);
      scales.meet(state_.packets, chunks - from, d);
      for_each<kChunks>([&](int i) {
        if (from + i < P::kHeld && from + i < chunks)
          multiply_chunk<P>(d, from + i, scales.operand(state_.packets[i], i));
        if (refill) state_.request_one(i, inbox_.address(of) + onward * kStride, chunks - onward);
      });
    };
    if (T::kTiles == 1) team_.meet_cells(turn);
    if (T::kTiles == 1 && T::kRolesApart) pause(100);
    if (!kEarly) state_.request(inbox_.address(turn), chunks);
    if (P::kSent > kChunks && (T::kPhases > 1 || chunks > kChunks)) {
      panel(0, true, turn, kChunks);
      panel(kChunks, kEarly, team_.after(turn), 0);
    } else {
      panel(0, kEarly, team_.after(turn), 0);
    }
  }

  template <int kCount>
  static JAXRNN_DEVICE int own_chunks(const T& team) {
    return T::template share<kCount, kDepthWarps>(team.warp / kUnitWarps);
  }

  const T& team_;
  const Inbox<T> inbox_;
  const int chunks_;      // of all H, that this warp multiplies
  const int spare_rows_;  // from this lane's first column of the MMA to the end of the tile
  const uint32_t results_;
  const HeldWeights<T> weights_;
  PendingPackets<kChunks, kStride, T::kBounded> state_ = {};
};

}  // namespace jaxrnn::gpu
