// Sums and maxima over a row's units, which lie in several warps and blocks.
//
// The lanes of a row in one warp join their terms into a *part*, which is a packet. Every warp of
// the row, in every block, gathers all the parts and joins them in one order, so all get the same
// bits. A crew has two mailboxes, which are enough for the reason in ../link.cuh.
#pragma once

#include "gpu/tensor/link.cuh"
#include "gpu/tensor/sequences.cuh"

namespace jaxrnn::gpu {

template <class T, bool kNeeded = (T::Cell::sizes().reductions > 0)>
struct RowReducer {
  JAXRNN_DEVICE explicit RowReducer(const T&) {}
  static JAXRNN_DEVICE void open(const T&) {}
  template <int kPhase>
  static JAXRNN_DEVICE void stand_by(const T&) {}
  template <int kSegment>
  JAXRNN_DEVICE void reduce(const Sequences<T>&, Work<typename T::Cell> (&)[T::kWidth]) {}
};

template <class T>
class RowReducer<T, true> {
  using Values = float[kMostReduced];
  static constexpr int kLanes = std::min(T::kRowThreads, 32),
                       kParts = T::layout().row_parts(T::blocks);
  static constexpr int kMailboxBytes = T::kRows * kParts * kPacketBytes, kBarrierBytes = 8;
  static constexpr int kLoads = ceil_div(kParts, kLanes);
  static_assert(T::kGrid || kLoads == 1);

  // Whether the warps of a row must meet. They need not if its first warp has all the units that
  // take part, as for the `argmax` of a few logits.
  static constexpr bool trades(int segment) {
    const Segment own = T::Cell::segment(segment);
    return kParts > 1 && !(T::kUnits >= kFewUnits && own.of_few == own.reduced());
  }

 public:
  JAXRNN_DEVICE explicit RowReducer(const T& team) : team_(team) {}

  // The whole block calls this before `open_mailboxes`.
  static JAXRNN_DEVICE void open(const T& team) {
    if constexpr (T::kCluster) {
      if (threadIdx.x < 2 * T::kCrews) barrier_init(barrier(team, threadIdx.x));
      __syncthreads();
      if (threadIdx.x < 2 * T::kCrews) rearm(team, threadIdx.x);
    }
  }

  // The other warps of a lone block call this while the cells run a phase.
  template <int kPhase>
  static JAXRNN_DEVICE void stand_by(const T& team) {
    if constexpr (T::kBlock) {
      for_segments<typename T::Cell, kPhase>([](auto) {},
                                             [&](auto segment) {
                                               if constexpr (trades(decltype(segment)::value))
                                                 team.sync_all();
                                             });
    }
  }

  // Replaces the terms that a segment has passed. Every thread of a warp with rows must call it.
  template <int kSegment>
  JAXRNN_DEVICE void reduce(const Sequences<T>& units, Work<typename T::Cell> (&works)[T::kWidth]) {
    constexpr Segment kOwn = T::Cell::segment(kSegment);
    constexpr int kCount = kOwn.reduced();
    Values values = {};
    for_each<kCount>([&](int n) {
      for_each<T::kWidth>([&](int i) {
        const float term =
            units.within(i, T::hidden) ? works[i].passed[n] : neutral<float>(kOwn, n);
        values[n] = i ? combined(kOwn, n, values[n], term) : term;
      });
    });
    join_lanes<kSegment, kLanes>(values);
    if constexpr (trades(kSegment)) {
      // They fill the packet from its end, away from the tag.
      Values words = {};
      for_each<kCount>([&](int n) { words[kMostReduced - kCount + n] = values[n]; });
      Packet parts[kLoads] = {};
      trade(pack_floats(words[0], words[1], words[2], words[3]), parts);
      // The assembler splits a load whose middle words are unused, even a .b128, and the tag would
      // then vouch for nothing. So these zeros are used.
      if constexpr (T::kGrid && kCount < 3) {
        for_each<kLoads>([&](int i) { parts[i].w |= parts[i].y | (kCount < 2 ? parts[i].z : 0); });
      }
      for_each<kCount>([&](int n) {
        for_each<kLoads>([&](int i) {
          const float part = i < loads()
                                 ? __uint_as_float(word_of(parts[i], kMostReduced - kCount + n))
                                 : neutral<float>(kOwn, n);
          values[n] = i ? combined(kOwn, n, values[n], part) : part;
        });
      });
      join_lanes<kSegment, kGatherers>(values);
    }
    for_each<kCount>(
        [&](int n) { for_each<T::kWidth>([&](int i) { works[i].passed[n] = values[n]; }); });
  }

 private:
  // Each run of this many lanes reads all the parts.
  static constexpr int kGatherers = kParts > 8 ? 16 : kParts > 4 ? 8 : kParts > 2 ? 4 : 2;
  static_assert(kLoads == ceil_div(kParts, kGatherers));

  template <int kSegment, int kAmong>
  static JAXRNN_DEVICE void join_lanes(Values& values) {
    constexpr Segment kOwn = T::Cell::segment(kSegment);
    if constexpr (kAmong > 1) {
      for_each<kOwn.reduced()>([&](int n) {
        values[n] = combined(kOwn, n, values[n], __shfl_xor_sync(kAllLanes, values[n], kAmong / 2));
      });
      join_lanes<kSegment, kAmong / 2>(values);
    }
  }

  static JAXRNN_DEVICE uint32_t barrier(const T& team, uint32_t slot) {
    return team.shared + T::layout().parts_at(team.tiles) * kPacketBytes + slot * kBarrierBytes;
  }
  static JAXRNN_DEVICE void rearm(const T& team, uint32_t slot) {
    barrier_expect(barrier(team, slot), team.rows * kParts * kPacketBytes);
  }

  JAXRNN_DEVICE bool has_row() const { return kLanes == 32 || team_.tile_row < team_.rows; }
  JAXRNN_DEVICE int loads() const {
    return has_row() ? T::template share<kParts, kGatherers>(team_.lane % kGatherers) : 0;
  }

  JAXRNN_DEVICE void trade(const Packet& part, Packet (&parts)[kLoads]) {
    const uint32_t round = count_++, slot = 2 * team_.crew + round % 2;
    const uint32_t row = slot * kMailboxBytes + team_.tile_row * kParts * kPacketBytes;
    const uint32_t own = row + (team_.rank * (kParts / T::blocks) +
                                team_.thread % T::kRowThreads / kLanes) *
                                   kPacketBytes,
                   gathered = row + team_.lane % kGatherers * kPacketBytes;
    const int lane = team_.lane % kLanes;
    if constexpr (T::kGrid) {
      store_relaxed_if(lane == 0 && has_row(), ring_ + own, GlobalMailboxes::tagged(part, round));
      PendingPackets<kLoads, kGatherers * kPacketBytes> batch = {};
      batch.request(ring_ + gathered, loads());
      batch.settle(ring_ + gathered, loads(), round);
      for_each<kLoads>([&](int i) { parts[i] = batch.payload(i); });
    } else {
      const uint32_t first = barrier(team_, 2 * T::layout().kMostCrews);
      if constexpr (T::kCluster) {
        store_async_if(lane < T::blocks && has_row(), address_in_peer(first + own, lane), part,
                       address_in_peer(barrier(team_, slot), lane));
        await_barrier<true>(barrier(team_, slot), round / 2 % 2);
        if (team_.thread % T::kCrewThreads == 0) rearm(team_, slot);
      } else {
        if (lane == 0) store_shared(first + own, part);
        static_assert(T::kCrews == 1);
        team_.sync_all();
      }
      if (loads()) parts[0] = load_shared<Packet>(first + gathered);
    }
  }

  const T& team_;
  char* const ring_ =
      T::kGrid ? pinned(team_.ring() + T::layout().ring_parts_at(T::blocks, team_.tiles)) : nullptr;
  uint32_t count_ = 0;
};

// Takes a thread's units through the segments of one phase.
template <int kPhase, class Math, class T, class Prepared, class Vectors, class States>
JAXRNN_DEVICE void run_phase(RowReducer<T>& reducer, const Sequences<T>& units,
                             const Prepared& prepared, const Vectors& vectors, States& states,
                             Work<typename T::Cell> (&works)[T::kWidth]) {
  for_segments<typename T::Cell, kPhase>(
      [&](auto segment) {
        for_each<T::kWidth>([&](int i) {
          T::Cell::template step<decltype(segment)::value, Math>(prepared[i], vectors[i], states[i],
                                                                 works[i]);
        });
      },
      [&](auto segment) { reducer.template reduce<decltype(segment)::value>(units, works); });
}

}  // namespace jaxrnn::gpu
