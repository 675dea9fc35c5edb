// A block's matrix product on matrix cores, with its weights kept as near as they fit.
#pragma once

#include "gpu/cell.cuh"
#include "gpu/portable/matrix/cores.cuh"

namespace jaxrnn::gpu::portable {

// What a lane loads in one access.
struct alignas(16) FourWords {
  uint32_t at[4];
};

// The packed weights are FourWords: [group, block of the team, wave, fragment, access, lane].
// `Chosen::layout()` is the MatrixLayout.
template <class Chosen, class Real>
class MatrixProduct {
  static constexpr MatrixCores kCores = Chosen::layout().cores;
  using OwnLane = Lane<kCores>;
  static constexpr int kLanes = lanes_of(kCores), kHolders = holders_of(kCores);
  static constexpr int kDeep = Chosen::layout().deep(), kWide = Chosen::layout().wide();
  static constexpr int kHeld = Chosen::layout().held, kCached = Chosen::layout().cached;
  static constexpr int kRows = Chosen::layout().rows, kSlices = Chosen::layout().slices;
  static constexpr int kPitch = Chosen::layout().operand_pitch();
  static constexpr int kWaves = Chosen::layout().waves(), kWaveOutputs = kWide * kFragmentOutputs;
  static constexpr int kAccesses = OwnLane::kWeightWords / 4;    // of a lane, to a fragment
  static constexpr int kPerFragment = kAccesses * kHolders;      // FourWords
  static constexpr int kPerWave = kDeep * kWide * kPerFragment;  // likewise

  // An instruction waits for the last one that added to the same sums, so a wave works on several
  // sets of sums at once. It takes up to kAtOnce fragments side by side. If that is too few, the
  // instructions of one fragment add to different sets.
  static constexpr int kAtOnce = ceil_div(kWide, ceil_div(kWide, 16 / OwnLane::kSums));
  static constexpr int kChains = std::min(16 / OwnLane::kSums / kAtOnce, OwnLane::kInstructions);

 public:
  static constexpr int kOutputs = kWaves / kSlices * kWaveOutputs;  // with their padding
  static constexpr int kPerBlock = kWaves * kPerWave;

  // Element `index` of a block's packed weights. `weight(input, output)` gives a number's bits.
  template <class Weight>
  static __device__ __forceinline__ FourWords packed(int index, Weight weight) {
    const OwnLane lane{index % kHolders};
    const int wave = index / kPerWave, fragment = index % kPerWave / kPerFragment;
    FourWords words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int word = index / kHolders % kAccesses * 4 + i;
      const int input =
          first_input(wave) + fragment % kDeep * kFragmentInputs + lane.weight_input(word);
      const int output =
          first_output(wave) + fragment / kDeep * kFragmentOutputs + lane.weight_output(word);
      words.at[i] = weight(input, output) | weight(input + 1, output) << 16;
    }
    return words;
  }

  // `operand` is [row, input]. It and the cache are in shared memory. Columns of the instruction
  // that are past the last row repeat the first, and their sums are dropped.
  __device__ __forceinline__ MatrixProduct(const Real* operand, void* cache)
      : inputs_(reinterpret_cast<const FourWords*>(operand) +
                precomputed(((lane_.operand_row() < kRows ? lane_.operand_row() : 0) * kPitch +
                             first_input(wave_) + lane_.first_input()) /
                            8)),
        cache_(static_cast<FourWords*>(cache) +
               precomputed(wave_ * kCached * kPerFragment + lane_.index % kHolders)) {}

  // Where this thread's sums begin, and the slice of the inputs that they cover.
  __device__ __forceinline__ int first_sum_row() const { return lane_.sum_row(0); }
  __device__ __forceinline__ int first_sum_output() const {
    return first_output(wave_) + lane_.sum_output(0);
  }
  __device__ __forceinline__ int slice() const { return wave_ % kSlices; }

  // `weights` are the block's. The whole block calls this, and passes a barrier before it
  // multiplies.
  __device__ __forceinline__ void load_weights(const FourWords* weights) {
    weights_ = weights;
    const FourWords* const own = own_weights();
#pragma unroll
    for (int i = 0; i < kHeld * kAccesses; ++i) held_[i] = own[i * kHolders];
#pragma unroll 4
    for (int i = 0; i < kCached * kAccesses && lane_.index < kHolders; ++i)
      cache_[i * kHolders] = own[(kHeld * kAccesses + i) * kHolders];
  }

  // Calls `put(row, output, first, second)` with this thread's sums for that output and the next,
  // padding included. `row` and `output` count from its first sums, so they are constants.
  template <class Put>
  __device__ __forceinline__ void multiply(Put put) const {
    for_indices<ceil_div(kWide, kAtOnce)>([&](auto batch) {
      constexpr int kFirst = decltype(batch)::value * kAtOnce;
      multiply_columns<kFirst, std::min(kAtOnce, kWide - kFirst)>(put);
    });
  }

 private:
  static constexpr int first_input(int wave) { return wave % kSlices * kDeep * kFragmentInputs; }
  static constexpr int first_output(int wave) { return wave / kSlices * kWaveOutputs; }

  // Precomputed, or the compiler would keep the address of every streamed fragment in registers.
  __device__ __forceinline__ const FourWords* own_weights() const {
    return weights_ + precomputed<unsigned>(wave_ * kPerWave + lane_.index % kHolders);
  }

  template <int kFragment>
  __device__ __forceinline__ void load_fragment(uint32_t (&words)[OwnLane::kWeightWords]) const {
    if constexpr (kFragment < kHeld) {
      load_words(words, held_ + kFragment * kAccesses, 1);
    } else if constexpr (kFragment < kHeld + kCached) {
      load_words(words, cache_ + (kFragment - kHeld) * kPerFragment, kHolders);
    } else {
      load_words(words, own_weights() + kFragment * kPerFragment, kHolders);
    }
  }

  template <int kWords>
  static __device__ __forceinline__ void load_words(uint32_t (&words)[kWords],
                                                    const FourWords* from, int stride) {
#pragma unroll
    for (int access = 0; access < kWords / 4; ++access) {
      const FourWords four = from[access * stride];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[4 * access + i] = four.at[i];
    }
  }

  // Takes kCount columns of fragments through their whole depth.
  template <int kFirst, int kCount, class Put>
  __device__ __forceinline__ void multiply_columns(Put put) const {
    float sums[kCount][kChains][OwnLane::kSums] = {};
    for_indices<kDeep>([&](auto depth) {
      constexpr int kDepth = decltype(depth)::value;
      uint32_t a[kCount][OwnLane::kWeightWords], b[OwnLane::kOperandWords];
      load_words(b, inputs_ + kDepth * kFragmentInputs / 8, 1);
      for_indices<kCount>([&](auto m) {
        load_fragment<(kFirst + decltype(m)::value) * kDeep + kDepth>(a[m.value]);
      });
#pragma unroll
      for (int nth = 0; nth < OwnLane::kInstructions; ++nth) {
#pragma unroll
        for (int m = 0; m < kCount; ++m)
          OwnLane::template multiply<Real>(nth, a[m], b, sums[m][nth % kChains]);
      }
      OwnLane::limit_loads_ahead();
    });
    // Every lane must take part in an instruction. LLVM 19 does not know that of WMMA, and would
    // move it into the branches below if its sums were not precomputed.
#pragma unroll
    for (int m = 0; m < kCount; ++m) {
#pragma unroll
      for (int i = 0; i < OwnLane::kSums; ++i) {
        float sum = sums[m][0][i];
#pragma unroll
        for (int chain = 1; chain < kChains; ++chain) sum += sums[m][chain][i];
        sums[m][0][i] = OwnLane::kMma ? sum : precomputed(sum);
      }
    }
#pragma unroll
    for (int pair = 0; pair < OwnLane::kSums / 2; ++pair) {
      const int row = OwnLane{0}.sum_row(pair), output = OwnLane{0}.sum_output(pair);
      if (row >= kRows || first_sum_row() + row >= kRows) continue;
#pragma unroll
      for (int m = 0; m < kCount; ++m) {
        put(row, (kFirst + m) * kFragmentOutputs + output,
            sums[m][0][OwnLane::sum_register(pair, 0)], sums[m][0][OwnLane::sum_register(pair, 1)]);
      }
    }
  }

  const int wave_ = threadIdx.x / kLanes;
  const OwnLane lane_{static_cast<int>(threadIdx.x % kLanes)};
  const FourWords* const inputs_;
  FourWords* const cache_;
  const FourWords* weights_;
  FourWords held_[room_for(kHeld * kAccesses)];
};

}  // namespace jaxrnn::gpu::portable
