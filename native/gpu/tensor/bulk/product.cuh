// The product of a bulk shape, in both passes: multiplies an operand as its stages come in.
#pragma once

#include "gpu/tensor/bulk/sums.cuh"
#include "gpu/tensor/weights.cuh"

namespace jaxrnn::gpu {

// The first steps' weights are in registers, and the tensor cores read the rest from shared memory.
// Columns of the MMA beyond the tile's rows read whatever follows, and their results are dropped.
template <class T>
class BulkProduct {
  using Barriers = BulkBarriers<T>;
  using Accumulators = float[16];
  static constexpr int kHeld = T::layout().register_fragments(), kSteps = T::layout().stage_steps();
  static constexpr int kHeldStages = ceil_div(kHeld, kSteps), kPartSteps = T::layout().part_steps();
  static constexpr int kRows = 16 * BulkLayout::kProductWarps;  // of the weights
  static constexpr bool kPartScales = T::layout().part_scales();

 public:
  JAXRNN_DEVICE explicit BulkProduct(const T& team) : team_(team), ring_(team) {
    const PackedWeights packed(team);
    const int steps = T::layout().depth_steps(team.blocks);
    uint32_t address = panel() + team.warp * 16 * kPacketBytes + team.lane * 4;
#pragma unroll 16
    for (int step = kHeld; step < steps; ++step, address += 2 * kRows * kPacketBytes) {
      const Packet fragment = packed[step];
      for_each<4>([&](int i) {
        store_shared(address + (i % 2 * 8 + i / 2 * kRows) * kPacketBytes, word_of(fragment, i));
      });
    }
    for_each<kHeld>([&](int step) { held_[step] = packed[min(step, packed.fragments - 1)]; });
    unscale_ = packed.unscale();
    fence_async_shared();
    team.sync_product();
  }

  JAXRNN_DEVICE void run(Turn turn, int /*phase*/) {
    Sums sums = {};
    multiply_from<0>(sums, T::layout().operand_stages(team_.blocks));
    free_last_stage();
    send_sums(team_, turn, sums.total, T::kScaled ? unscale_ : 1.f);
  }

 private:
  // Parts with scales of their own are multiplied apart, and one is added while the next is under
  // way. Otherwise the tensor cores add to the total.
  struct Sums {
    Accumulators total, parts[2];
  };

  JAXRNN_DEVICE uint32_t panel() const {
    return team_.shared + T::layout().panel_at(team_.tiles) * kPacketBytes;
  }

  template <int kStage>
  JAXRNN_DEVICE void multiply_from(Sums& sums, int stages) {
    if constexpr (kStage < kHeldStages) {
      multiply_stage<kStage>(sums, kStage);
      if (stages > kStage + 1) return multiply_from<kStage + 1>(sums, stages);
    } else {
#pragma unroll 1
      for (int stage = kStage; stage < stages; ++stage) multiply_stage<kStage>(sums, stage);
    }
    complete<0>(sums, ring_.previous(), 1);
  }

  // `stage` is kStage, or any later one that has all its weights in shared memory.
  template <int kStage>
  JAXRNN_DEVICE void multiply_stage(Sums& sums, int stage) {
    await_barrier(Barriers::filled(team_, ring_.stage), ring_.parity);
    start<kStage>(sums, stage, 0);
    if constexpr (kStage > 0) {
      complete<1>(sums, ring_.previous(), 1);
      free_last_stage();
    }
    start<kStage>(sums, stage, 1);
    if (kPartScales) complete<1>(sums, ring_.stage, 0);
    ring_.advance();
  }

  // Starts one half of the ring's current stage.
  template <int kStage>
  JAXRNN_DEVICE void start(Sums& sums, int stage, int half) {
    const SharedMatrix weights(panel(), kRows),
        operand = first_operand_ + ring_.stage * T::layout().stage_packets();
    Accumulators& d = kPartScales ? sums.parts[half] : sums.total;
    begin_mmas();
    for_each<kSteps / 2>([&](int n) {
      const int i = half * kSteps / 2 + n, step = kStage * kSteps + i;
      const SharedMatrix b =
          operand + (i / kPartSteps * part_packets_ + i % kPartSteps * step_packets_);
      const bool add = (kPartScales ? n : step) > 0;
      if (step < kHeld) {
        warpgroup_mma<typename T::Operand>(d, held_[step % kHeld], b, add);
      } else {
        warpgroup_mma<typename T::Operand>(d, weights + (stage * kSteps + i - kHeld) * 2 * kRows, b,
                                           add);
      }
    });
    end_mmas();
  }

  // Waits for a half, after which kPending more were started.
  template <int kPending>
  JAXRNN_DEVICE void complete(Sums& sums, int slot, int half) const {
    if constexpr (kPartScales) {
      const uint32_t first = ring_.address(slot) +
                             (half * part_packets_ + kPartSteps * step_packets_) * kPacketBytes +
                             team_.lane % 4 * 2 * sizeof(float);
      uint2 scales[4];
      for_each<4>(
          [&](int set) { scales[set] = load_shared<uint2>(first + set * 8 * sizeof(float)); });
      await_mmas<kPending>();
      claim(sums.parts[half]);
      for_each<16>([&](int i) {
        sums.total[i] +=
            __uint_as_float(i % 2 ? scales[i / 4].y : scales[i / 4].x) * sums.parts[half][i];
      });
    } else {
      await_mmas<kPending>();
      if (kPending == 0) claim(sums.total);
    }
  }

  JAXRNN_DEVICE void free_last_stage() const {
    if (kPartScales) fence_async_shared();  // or the next copy could overtake the reads of scales
    barrier_arrive(Barriers::freed(team_, ring_.previous()));
  }

  const T& team_;
  StageRing<T> ring_;
  const int step_packets_ = T::layout().step_packets(team_.rows),
            part_packets_ = T::layout().part_packets(team_.rows);
  // The tensor cores idle from a stage's barrier to its first MMA, so little is derived there.
  const SharedMatrix first_operand_ = SharedMatrix(ring_.address(0), step_packets_ / 2);
  Packet held_[kHeld];
  float unscale_;
};

}  // namespace jaxrnn::gpu
