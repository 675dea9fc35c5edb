// The ring of stages in shared memory, through which movers and compute warps trade numbers.
//
// It holds [packet][step][tile][row][unit]. A cell's stores overwrite its prepared numbers, so one
// thread of each role ever touches a packet. Each stage has two barriers, one for each way.
#pragma once

#include "gpu/tensor/direct/place.cuh"
#include "gpu/tensor/link.cuh"

namespace jaxrnn::gpu {

template <class T>
struct CellRing {
  static constexpr int kStages = T::layout().stages(), kSteps = T::layout().stage_steps();
  static constexpr int kRowBytes = T::layout().row_movers() * kMoverWidth * kPacketBytes,
                       kStepBytes = T::kTiles * T::kRows * kRowBytes;
  enum Barrier { kPrepared, kComputed };
  // A NaN that no arithmetic gives. As a cell's first store, it tells the movers that the row has
  // been handed over, so that they leave its gates as they are.
  static constexpr uint32_t kStopped = 0xffa5c3e1;

  // The whole block calls this, before a barrier.
  static JAXRNN_DEVICE void open(const T& team) {
    if (threadIdx.x >= kStages) return;
    barrier_init(barrier(team, kPrepared, threadIdx.x), kMoverThreads);
    barrier_init(barrier(team, kComputed, threadIdx.x),
                 32 * (OwnCells<T>::kScatters ? team.row_warps() : kComputeWarps));
  }
  static JAXRNN_DEVICE void announce(const T& team, Barrier which, uint32_t stage) {
    barrier_arrive(barrier(team, which, stage));
  }
  static JAXRNN_DEVICE void await(const T& team, Barrier which, uint32_t stage) {
    await_barrier(barrier(team, which, stage), stage / kStages % 2);
  }

  // A cell's first packet, for a row counted through the tiles and steps. The units are shuffled
  // so that eight neighbouring lanes, of either role, meet in no bank.
  static JAXRNN_DEVICE uint32_t address(const T& team, int row, int unit) {
    const int c = row % T::kRows / OwnCells<T>::kOwnRows;
    const int shuffle = c % 2 * 4 + c / 2 % 2 * 2;
    return team.at(kRingAt, row * kRowBytes + (unit ^ unit / 8 % 4 ^ shuffle) * kPacketBytes);
  }
  // That of a later unit, if the two numbers share no bit.
  static JAXRNN_DEVICE uint32_t onward(uint32_t address, int units) {
    return (address ^ (units % 8 ^ units / 8 % 4) * kPacketBytes) + units / 8 * 8 * kPacketBytes;
  }
  static JAXRNN_DEVICE uint32_t offset(uint32_t round) {
    return round % (kStages * kSteps) * kStepBytes;
  }

  template <int kCount>
  static JAXRNN_DEVICE void read(uint32_t address, float (&values)[kCount]) {
    for_each<ceil_div(kCount, 4)>([&](int n) {
      const Packet packet = load_shared<Packet>(address + n * kPlaneBytes);
      for_each<4>([&](int i) {
        if (4 * n + i < kCount) values[4 * n + i] = __uint_as_float(word_of(packet, i));
      });
    });
  }
  template <int kCount>
  static JAXRNN_DEVICE void write(uint32_t address, const float (&values)[kCount]) {
    for_each<ceil_div(kCount, 4)>([&](int n) {
      const auto word = [&](int i) {
        return 4 * n + i < kCount ? __float_as_uint(values[4 * n + i]) : 0;
      };
      const uint32_t own = address + n * kPlaneBytes;
      if (kCount - 4 * n == 1) return store_shared(own, word(0));
      if (kCount - 4 * n == 2) return store_shared(own, uint2{word(0), word(1)});
      store_shared(own, Packet{word(0), word(1), word(2), word(3)});
    });
  }

 private:
  static constexpr int kRingAt = T::layout().ring_at(),
                       kBarriersAt = T::layout().stage_barriers_at(),
                       kPlaneBytes = T::layout().ring_cells() * kPacketBytes,
                       kComputeWarps = T::layout().warps();

  static JAXRNN_DEVICE uint32_t barrier(const T& team, Barrier which, uint32_t stage) {
    return team.shared + (kBarriersAt + stage % kStages) * kPacketBytes + which * 8;
  }
};

}  // namespace jaxrnn::gpu
