// Converts rows to float16. A row waits in its threads' registers while they agree on its exponent,
// so it is read only once.
#pragma once

#include "gpu/to_half/packs.cuh"

namespace jaxrnn::gpu {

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
        padded_row_(blockIdx.x * (blockDim.x / threads) + threadIdx.x / threads),
        set_(a.sets > 1 ? padded_row_ / int(a.padded_rows) : 0),
        row_(padded_row_ - set_ * int(a.padded_rows - a.rows)),
        packs_(set_ < a.sets && row_ < (set_ + 1) * int(a.rows) ? a.width / kCount : 0) {}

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
    if (kFactor == Factor::kGradient || padded_row_ >= a_.sets * a_.padded_rows) return;
#pragma unroll 1
    for (int at = packs_ + lane; at < padded_packs(); at += threads_) store(at, {}, {});
  }

 private:
  template <class T>
  using Pack = Adjacent<T, kCount>;

  static constexpr int kStride = kLineNumbers / kCount, kHeldPacks = held_packs(kFactor);
  // A row of x that overflows under its columns' factors is first divided by 2^126, and so again
  // after.
  static constexpr int kOverflowed = 252;

  template <class T>
  JAXRNN_DEVICE Pack<T> of_columns(const T* array, int64_t at) const {
    return reinterpret_cast<const Pack<T>*>(array)[set_ * packs_ + int(at)];
  }

  JAXRNN_DEVICE int padded_packs() const { return int(a_.padded_width) / kCount; }

  JAXRNN_DEVICE void load(int first) {
    const Pack<float>* input =
        reinterpret_cast<const Pack<float>*>(a_.input) + int64_t{row_} * packs_;
    for_held(first, [&](Pack<float>& pack, int64_t at) { pack = input[at]; });
  }

  template <class Visit>
  JAXRNN_DEVICE void for_held(int first, Visit visit) {
    for_each<kHeldPacks>([&](int k) {
      if (first + k * kStride < packs_) visit(held_[k], int64_t{first} + k * kStride);
    });
  }

  JAXRNN_DEVICE Pack<int> column_exponents(int64_t at) const {
    if (kFactor == Factor::kWeights && !a_.exponents) return {};
    return of_columns<int>(kFactor == Factor::kGradient ? a_.of_columns : a_.exponents, at);
  }

  // What a column with that exponent is multiplied by.
  static JAXRNN_DEVICE float factor(int exponent) {
    return two_to(kFactor == Factor::kGradient ? min(-exponent, 126) : max(exponent, -126));
  }

  // W is measured without its factors, which are at most 1 and could make a whole row underflow.
  JAXRNN_DEVICE void measure(const Pack<float>& pack, int64_t at) {
    const Pack<int> exponents = kFactor == Factor::kWeights ? Pack<int>{} : column_exponents(at);
    for_each<kCount>([&](int i) {
      const float magnitude = fabsf(pack.at[i]);
      if (!(magnitude <= kLargestFloat)) return;  // it stays what it is under any exponent
      largest_ = fmaxf(largest_, magnitude * factor(exponents.at[i]));
    });
  }

  // Turns what each thread has measured into the row's exponent.
  JAXRNN_DEVICE void agree() {
    const float largest = bits_as<float>(largest_among(threads_, 0, bits_as<int>(largest_)));
    exponent_ = exponent_for(largest);
    if constexpr (kFactor == Factor::kWeights) {
      if (is_exponent(exponent_)) exponent_ = max(exponent_, -126);  // for x's `factor`
    } else if constexpr (kFactor == Factor::kInputs) {
      // Under the least exponent, a product that has underflowed is no worse than blurred.
      exponent_ = largest > kLargestFloat ? kOverflowed : max(exponent_, -124);
    }
  }

  JAXRNN_DEVICE bool has_large_term() const { return term_ >= 2.f * kCount * packs_; }

  JAXRNN_DEVICE void convert(const Pack<float>& pack, int64_t at) {
    const float (&x)[kCount] = pack.at;
    const Pack<int> exponents = column_exponents(at);
    float scaled[kCount];
    if constexpr (kFactor == Factor::kWeights) {
      for_each<kCount>([&](int i) {
        scaled[i] = times_two_to(x[i], -exponent_) * factor(exponents.at[i]);
        const float magnitude = fabsf(scaled[i]);
        floor_ = fminf(floor_, (x[i] != 0) & (magnitude < kLeastSharp) ? -1 : magnitude);
      });
    } else if constexpr (kFactor == Factor::kGradient) {
      for_each<kCount>(
          [&](int i) { scaled[i] = times_two_to(x[i] * factor(exponents.at[i]), -exponent_); });
    } else {
      const int early = exponent_ == kOverflowed ? 126 : 0;
      for_each<kCount>([&](int i) {
        scaled[i] = x[i] * two_to(-early) * factor(exponents.at[i]) * two_to(early - exponent_);
      });
      // One term that is large in every column outweighs all that are blurred. As a rule, the first
      // pack has one.
      if (!has_large_term()) {
        const Pack<float> floors = of_columns(a_.floors, at);
        for_each<kCount>([&](int i) {
          const float magnitude = fabsf(scaled[i]),
                      own = fminf(magnitude - kLeastSharp, floors.at[i]);
          floor_ = (x[i] != 0) & is_exponent(exponents.at[i]) ? fminf(floor_, own) : floor_;
          term_ = fmaxf(term_, magnitude * floors.at[i]);
        });
      }
    }
    store(at, x, scaled);
  }

  JAXRNN_DEVICE void store(int64_t at, const float (&x)[kCount],
                           const float (&scaled)[kCount]) const {
    store_halves(a_.output, int64_t{padded_row_} * padded_packs() + at, x, scaled);
  }

  // Writes what there is one of for each row. The whole block calls this.
  JAXRNN_DEVICE void describe(bool writes) const {
    bool done = false;
    if constexpr (kFactor == Factor::kWeights) {
      const int floor = -largest_among(threads_, 1, -bits_as<int>(floor_));
      if (writes) a_.summary[row_] = bits_as<float>(floor);
    } else if constexpr (kFactor == Factor::kInputs) {
      done = largest_among(threads_, 1, has_large_term() ? 2 : floor_ < 0) != 1 &&
             exponent_ != kOverflowed;
      if (writes) a_.summary[row_] = done ? two_to(exponent_) : 1;
    }
    if (writes) a_.of_rows[row_] = done ? kNoExponent : exponent_;
  }

  const ToHalf& a_;
  const int threads_;
  const int padded_row_, set_, row_;  // rows are counted through all sets
  const int packs_;                   // 0 past a set's last row
  Pack<float> held_[kHeldPacks];
  float largest_ = 0;            // of the finite numbers that this thread has seen
  int exponent_ = 0;             // of the row
  float floor_ = kLargestFloat;  // of W; negative if a number of W, or a term of x, is blurred
  float term_ = 0;               // of x: a magnitude that some term reaches in every column
};

}  // namespace jaxrnn::gpu
