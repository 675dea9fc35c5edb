// Converts rows to float16. A row waits in its threads' registers while they agree on its exponent,
// so it is read only once.
#pragma once

#include "gpu/to_half/exponents.cuh"

namespace jaxrnn::gpu {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Adjacent {
  T at[kCount];
};

// Over each `threads` adjacent ones. The whole block calls this, once for each `slot`.
JAXRNN_DEVICE int largest_among(int threads, int slot, int value) {
  for (int step = 1; step < min(threads, 32); step *= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, step));
  if (threads <= 32) return value;
  int* of_warps = static_cast<int*>(shared_memory()) + slot * kMostRowThreads / 32;
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  const int first = (threadIdx.x & -threads) / 32;
  for (int warp = 0; warp < threads / 32; ++warp) value = max(value, of_warps[first + warp]);
  return value;
}

// The exponent that brings a finite magnitude into [2^14, 2^15). A gradient that vanishes passes
// through the subnormal numbers and may stay among them, so those get their own.
JAXRNN_DEVICE int exponent_for(float largest) {
  const int lift = largest < 1 ? 32 : 0;
  return largest ? exponent_of(largest * two_to(lift)) - lift - kTopExponent : kNoExponent;
}

// One row, in *packs* of kCount numbers. A few threads read a cache line together, and each goes on
// to the next lines, so that all its addresses are constant offsets from one.
template <Factor kFactor, int kCount>
class RowConverter {
 public:
  JAXRNN_DEVICE RowConverter(const ToHalf& a, int threads)
      : a_(a),
        threads_(threads),
        row_(int64_t{blockIdx.x} * (blockDim.x / threads) + threadIdx.x / threads),
        packs_(row_ < a.sets * a.rows ? a.width / kCount : 0),
        row_at_(row_ * packs_),
        set_at_(a.sets > 1 ? row_ / a.rows * packs_ : 0) {}

  // A longer row than the registers hold goes in pieces, and all but the last are read again.
  JAXRNN_DEVICE void run() {
    const int piece = kHeldPacks * threads_, lane = threadIdx.x % threads_;
    int first = lane / kStride * kStride * kHeldPacks + lane % kStride;
    for (;; first += piece) {
      load(first);
      for_held(first, [&](const Pack<float>& pack, int64_t at) { measure(pack, at); });
      if (first + piece >= packs_) break;
    }
    agree();
    for (;; load(first)) {
      for_held(first, [&](const Pack<float>& pack, int64_t at) { convert(pack, at); });
      if ((first -= piece) < 0) break;
    }
    describe(packs_ && lane == 0);
  }

 private:
  template <class T>
  using Pack = Adjacent<T, kCount>;

  static constexpr int kStride = kLineNumbers / kCount;
  // Whether a copy is made of the row as it is, and of the row times a factor for each column.
  static constexpr bool kPlain = kFactor != Factor::kInputs, kShifted = kFactor != Factor::kWeights;
  // A row of x that overflows under those factors is first divided by 2^126, and so again after.
  static constexpr int kOverflowed = 252;

  template <class T>
  JAXRNN_DEVICE Pack<T> of_columns(const T* array, int64_t at) const {
    return reinterpret_cast<const Pack<T>*>(array)[set_at_ + at];
  }

  JAXRNN_DEVICE void load(int first) {
    const Pack<float>* input = reinterpret_cast<const Pack<float>*>(a_.input) + row_at_;
    for_held(first, [&](Pack<float>& pack, int64_t at) { pack = input[at]; });
  }

  template <class Visit>
  JAXRNN_DEVICE void for_held(int first, Visit visit) {
    for_each<kHeldPacks>([&](int k) {
      if (first + k * kStride < packs_) visit(held_[k], int64_t{first} + k * kStride);
    });
  }

  static JAXRNN_DEVICE float factor(int exponent) {
    return two_to(kFactor == Factor::kInputs ? max(exponent, -126) : exponent);
  }

  JAXRNN_DEVICE void measure(const Pack<float>& pack, int64_t at) {
    Pack<int> exponents{};
    if constexpr (kShifted) exponents = of_columns(a_.exponents, at);
    for_each<kCount>([&](int i) {
      const float magnitude = fabsf(pack.at[i]);
      if (!(magnitude <= kLargestFloat)) return;  // it stays what it is under any exponent
      plain_.largest = fmaxf(plain_.largest, magnitude);
      shifted_.largest = fmaxf(shifted_.largest, magnitude * factor(exponents.at[i]));
    });
  }

  JAXRNN_DEVICE float largest_in_row(int slot, float magnitude) const {
    return bits_as<float>(largest_among(threads_, slot, bits_as<int>(magnitude)));
  }

  // Turns what each thread has measured into the row's exponents.
  JAXRNN_DEVICE void agree() {
    if constexpr (kPlain) plain_.exponent = exponent_for(largest_in_row(0, plain_.largest));
    if constexpr (kFactor == Factor::kWeights) {
      if (is_exponent(plain_.exponent)) plain_.exponent = max(plain_.exponent, -126);  // `factor`
    } else if constexpr (kFactor == Factor::kGradient) {
      shifted_.exponent = exponent_for(largest_in_row(1, shifted_.largest));
    } else {
      // Under the least exponent, a product that has underflowed is no worse than blurred.
      const float largest = largest_in_row(0, shifted_.largest);
      shifted_.exponent = largest > kLargestFloat ? kOverflowed : max(exponent_for(largest), -124);
    }
  }

  JAXRNN_DEVICE void convert(const Pack<float>& pack, int64_t at) {
    const float (&x)[kCount] = pack.at;
    float scaled[kCount];
    if constexpr (kPlain) {
      for_each<kCount>([&](int i) { scaled[i] = times_two_to(x[i], -plain_.exponent); });
      store(a_.output, at, x, scaled);
    }
    if constexpr (kFactor == Factor::kWeights) {
      for_each<kCount>([&](int i) {
        const float magnitude = fabsf(scaled[i]);
        floor_ = fminf(floor_, (x[i] != 0) & (magnitude < kLeastSharp) ? -1 : magnitude);
      });
    } else if constexpr (kFactor == Factor::kGradient) {
      const Pack<int> exponents = of_columns(a_.exponents, at);
      for_each<kCount>([&](int i) {
        scaled[i] = times_two_to(x[i] * factor(exponents.at[i]), -shifted_.exponent);
      });
      store(a_.balanced, at, x, scaled);
    } else {
      const Pack<int> exponents = of_columns(a_.exponents, at);
      const Pack<float> floors = of_columns(a_.floors, at);
      const int early = shifted_.exponent == kOverflowed ? 126 : 0;
      for_each<kCount>([&](int i) {
        scaled[i] =
            x[i] * two_to(-early) * factor(exponents.at[i]) * two_to(early - shifted_.exponent);
        const float magnitude = fabsf(scaled[i]),
                    own = fminf(magnitude - kLeastSharp, floors.at[i]);
        floor_ = (x[i] != 0) & is_exponent(exponents.at[i]) ? fminf(floor_, own) : floor_;
        term_ = fmaxf(term_, magnitude * floors.at[i]);
      });
      store(a_.output, at, x, scaled);
    }
  }

  // Rounds `scaled`, which is x times powers of two, but to zero only where x is zero.
  JAXRNN_DEVICE void store(const HalfRows& to, int64_t at, const float (&x)[kCount],
                           const float (&scaled)[kCount]) const {
    const auto kept = [&](int i) {
      return x[i] != 0 && fabsf(scaled[i]) < kLeastHalf ? copysignf(kLeastHalf, x[i]) : scaled[i];
    };
    if constexpr (kCount == 1) {
      static_cast<Half*>(to.values)[row_at_ + at] = from_float<Half>(kept(0));
    } else {
      static_cast<uint2*>(to.values)[row_at_ + at] = {pack_pair<Half>(kept(0), kept(1)),
                                                      pack_pair<Half>(kept(2), kept(3))};
    }
  }

  // Writes what there is one of for each row. The whole block calls this.
  JAXRNN_DEVICE void describe(bool writes) const {
    if constexpr (kFactor == Factor::kWeights) {
      const int floor = -largest_among(threads_, 1, -bits_as<int>(floor_));
      if (writes) a_.summary[row_] = bits_as<float>(floor);
    } else if constexpr (kFactor == Factor::kGradient) {
      if (writes) a_.balanced.exponents[row_] = shifted_.exponent;
    } else {
      // One term that is large in every column outweighs all that are blurred.
      const bool large = term_ >= 2.f * kCount * packs_;
      const bool done = largest_among(threads_, 1, large ? 2 : floor_ < 0) != 1 &&
                        shifted_.exponent != kOverflowed;
      if (writes) a_.summary[row_] = done ? two_to(shifted_.exponent) : 1;
      if (writes) a_.output.exponents[row_] = done ? kNoExponent : shifted_.exponent;
    }
    if (kPlain && writes) a_.output.exponents[row_] = plain_.exponent;
  }

  struct Range {
    float largest = 0;  // of the finite numbers that this thread has seen
    int exponent = 0;   // of the row
  };

  const ToHalf& a_;
  const int threads_;
  const int64_t row_;
  const int packs_;  // 0 past the last row
  const int64_t row_at_, set_at_;
  Pack<float> held_[kHeldPacks];
  Range plain_, shifted_;
  float floor_ = kLargestFloat;  // of W; negative if a number of W, or a term of x, is blurred
  float term_ = 0;               // of x: a magnitude that some term reaches in every column
};

}  // namespace jaxrnn::gpu
