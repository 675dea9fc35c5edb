// The forward product: gathers all of a tile's h, and multiplies it into this block's gates.
#pragma once

#include "gpu/tensor/link.cuh"
#include "gpu/tensor/weights.cuh"

namespace jaxrnn::gpu {

// The product passes to the cells as [depth warp][row][unit], a packet of gates each. Turns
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
  static JAXRNN_DEVICE int byte(int depth_warp, int row, int unit) {
    return (depth_warp * T::kRows + row) * kPitch + unit * kPacketBytes;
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

  JAXRNN_DEVICE void read(Turn turn, float (&product)[T::kWidth][T::kGates]) const {
    const uint32_t address = first_ + Sums::offset(team_, turn);
    for_each<T::kWidth>([&](int i) {
      Packet parts[kDepthWarps];
      for_each<kDepthWarps>([&](int w) {
        parts[w] = load_shared<Packet>(address + Sums::byte(w, 0, i * T::kUnitStep));
      });
      for_each<T::kGates>([&](int k) {
        product[i][k] =
            tree_sum<kDepthWarps>([&](int w) { return __uint_as_float(word_of(parts[w], k)); });
      });
    });
  }

 private:
  const T& team_;
  const uint32_t first_;
};

// The weights are the MMA's A, and the rows its N. A box holds h as [chunk][row][4 packets]. A
// lane's packet is its B operand for two MMA steps as it stands, since the packed weights follow
// the same order of units.
template <class T>
class ForwardProduct {
  using Sums = ForwardSums<T>;
  using Accumulators = float[4][4];  // [gate]
  static constexpr int kUnitWarps = T::layout().unit_warps(),
                       kDepthWarps = T::layout().depth_warps();
  static constexpr int kChunks =
      std::min(4, T::layout().largest_hidden() / kChunk / kDepthWarps);  // in a slab
  static constexpr int kChunkBytes = T::kRows * 4 * kPacketBytes,
                       kStride = kDepthWarps * kChunkBytes;

 public:
  // Columns of the MMA beyond the tile's rows repeat its last row, and their results are dropped.
  JAXRNN_DEVICE explicit ForwardProduct(const T& team)
      : team_(team),
        inbox_(make_inbox(
            team, team.warp / kUnitWarps * kChunkBytes +
                      (min(team.lane / 4, team.rows - 1) * 4 + team.lane % 4) * kPacketBytes)),
        chunks_(ceil_div(ceil_div(team.hidden, kChunk) - team.warp / kUnitWarps, kDepthWarps)),
        spare_rows_(pinned(team.rows - team.lane % 4 * 2)),
        results_(team.buffers(Sums::byte(team.warp / kUnitWarps, team.lane % 4 * 2,
                                         team.warp % kUnitWarps * 16 + team.lane / 4))),
        weights_(team) {
    if constexpr (T::kGrid && T::kTiles == 0) state_.request(inbox_.address({0, 0}), chunks_);
  }

  JAXRNN_DEVICE void run(Turn turn) {
    Accumulators d = {};
    if constexpr (T::kGrid) {
      multiply_from_l2(d, turn);
    } else {
      multiply_from_shared(d, turn);
    }
    const float s = weights_.unscale();
    const uint32_t address = results_ + Sums::offset(team_, turn);
    for_each<4>([&](int i) {
      if (i % 2 < spare_rows_) {
        store_shared(address + Sums::byte(0, i % 2, i / 2 * 8),
                     pack_floats(s * d[0][i], s * d[1][i], s * d[2][i], s * d[3][i]));
      }
    });
    team_.meet_cells(turn);
  }

 private:
  JAXRNN_DEVICE void multiply_chunk(Accumulators& d, int chunk, const Packet& b) const {
    for_each<2 * T::kGates>([&](int f) {
      const bool late = f >= T::kGates;
      mma<typename T::Operand>(d[f % T::kGates], weights_[chunk * 2 * T::kGates + f],
                               late ? b.z : b.x, late ? b.w : b.y);
    });
  }

  JAXRNN_DEVICE void multiply_from_shared(Accumulators& d, Turn turn) const {
    const uint32_t address = inbox_.address(turn);
    const auto chunk = [&](int i) { return load_shared<Packet>(address + i * kStride); };
    if (T::kBlock) team_.meet_cells(turn);
    inbox_.wait(turn);
    Packet b[kChunks];
    for_each<kChunks>([&](int i) { b[i] = chunk(i); });
    // Chunks past H have zero weights, so skipping them only saves time.
    multiply_chunk(d, 0, b[0]);
    if (chunks_ > 1)
      for_each<std::min(kChunks, 2) - 1>([&](int i) { multiply_chunk(d, 1 + i, b[1 + i]); });
    if (chunks_ > 2)
      for_each<std::max(kChunks, 2) - 2>([&](int i) { multiply_chunk(d, 2 + i, b[2 + i]); });
    if constexpr (T::layout().most_slabs() > 1) {
      for_each<kChunks>([&](int i) {
        if (kChunks + i < chunks_) multiply_chunk(d, kChunks + i, chunk(kChunks + i));
      });
    }
  }

  // With many tiles, the next one's h has long been sent, and each register is refilled as soon as
  // it is free. With a lone tile, early polls would only fail and crowd out the stores that they
  // wait for, so they start once our own cells have sent. The tags stay in: on one unit in eight
  // they are an error of one last place, no larger than that of clearing them.
  JAXRNN_DEVICE void multiply_from_l2(Accumulators& d, Turn turn) {
    constexpr bool kEarly = T::kTiles == 0;
    const auto slab = [&](int from, int least, bool refill, Turn of, int onward) {
      state_.settle(inbox_.address(turn) + from * kStride, chunks_ - from, turn.round);
      for_each<kChunks>([&](int i) {
        if (i < least || from + i < chunks_) multiply_chunk(d, from + i, state_.packets[i]);
        if (refill) state_.request_one(i, inbox_.address(of) + onward * kStride, chunks_ - onward);
      });
    };
    if (T::kTiles == 1) team_.meet_cells(turn);
    if (!kEarly) state_.request(inbox_.address(turn), chunks_);
    if (chunks_ > kChunks) {
      slab(0, kChunks, true, turn, kChunks);
      slab(kChunks, 1, kEarly, team_.after(turn), 0);
    } else {
      slab(0, 1, kEarly, team_.after(turn), 0);
    }
  }

  const T& team_;
  const Inbox<T> inbox_;
  const int chunks_;      // that this warp multiplies
  const int spare_rows_;  // from this lane's first column of the MMA to the end of the tile
  const uint32_t results_;
  const HeldWeights<T> weights_;
  Batch<kChunks, kStride> state_ = {};
};

}  // namespace jaxrnn::gpu
