// Converts x or h to float16 for the gradient of its weights, with an exponent for each column.
//
// That takes two kernels. In both, a block has one *stretch* of rows, and a pack of kCount columns
// for each lane. The first notes what each stretch holds, and the second joins those notes.
#pragma once

#include "gpu/to_half/packs.cuh"

namespace jaxrnn::gpu {

template <int kCount>
class ColumnConverter {
 public:
  JAXRNN_DEVICE explicit ColumnConverter(const ColumnsCall& call)
      : a_(call.arrays),
        stretches_(call.stretches),
        stretch_(blockIdx.x / call.groups % stretches_),
        set_(blockIdx.x / call.groups / stretches_),
        padded_column_((blockIdx.x % call.groups * 32 + lane_) * kCount),
        feature_(padded_column_ % uint32_t(a_.padded_features)),
        column_(padded_column_ / uint32_t(a_.padded_features) * a_.features + feature_) {}

  JAXRNN_DEVICE void measure() const {
    Ints largest = filled(kNoExponent), terms = filled(0);
    for_rows([&](int, const Pack<float>& x, int of_row) {
      for_each<kCount>([&](int i) {
        if (x.at[i] == 0 || !(fabsf(x.at[i]) <= kLargestFloat) || !is_exponent(of_row)) return;
        largest.at[i] = max(largest.at[i], exponent_of(x.at[i]) + of_row - kTopExponent);
        ++terms.at[i];
      });
    });
    largest = over_warps<kLargest>(largest), terms = over_warps<kTerms>(terms);
    if (warp_ == 0 && exists()) note(kLargest, stretch_) = largest, note(kTerms, stretch_) = terms;
  }

  JAXRNN_DEVICE void convert() const {
    const Ints own = over_stretches<kLargest>();
    if (stretch_ == 0) {
      const Ints terms = over_stretches<kTerms>();
      if (warp_ == 0 && exists()) at(a_.of_columns, set_) = own, at(a_.terms, set_) = terms;
    }
    const int packs = a_.directions * a_.padded_features / kCount;
    if (padded_column_ / kCount >= packs) return;
    for_rows([&](int row, const Pack<float>& x, int of_row) {
      float scaled[kCount];
      for_each<kCount>([&](int i) {
        scaled[i] = times_two_to(x.at[i], of_row - (is_exponent(own.at[i]) ? own.at[i] : 0));
      });
      store_halves(a_.output, (set_ * a_.rows + row) * packs + padded_column_ / kCount, x.at,
                   scaled);
    });
  }

 private:
  template <class T>
  using Pack = Adjacent<T, kCount>;
  using Ints = Pack<int>;
  enum Note { kLargest, kTerms };

  static JAXRNN_DEVICE Ints filled(int value) {
    Ints pack;
    for_each<kCount>([&](int i) { pack.at[i] = value; });
    return pack;
  }

  template <Note kNote>
  static JAXRNN_DEVICE void join(Ints& a, const Ints& b) {
    for_each<kCount>(
        [&](int i) { a.at[i] = kNote == kTerms ? a.at[i] + b.at[i] : max(a.at[i], b.at[i]); });
  }

  JAXRNN_DEVICE int width() const { return a_.directions * a_.features; }
  JAXRNN_DEVICE bool exists() const { return feature_ < a_.features && column_ < width(); }

  // The thread's pack in one row of an array.
  JAXRNN_DEVICE Ints& at(int32_t* array, int64_t row) const {
    return *reinterpret_cast<Ints*>(array + row * width() + column_);
  }
  JAXRNN_DEVICE Ints& note(Note note, int stretch) const {
    return at(a_.notes, (set_ * kMostStretches + stretch) * 2 + note);
  }

  // Calls `visit(row, its pack, its exponent)` for the warp's rows. Padding reads as zeros.
  template <class Visit>
  JAXRNN_DEVICE void for_rows(Visit visit) const {
    const int length = ceil_div(int(a_.rows), stretches_),
              end = min((stretch_ + 1) * length, int(a_.rows));
    const float* const input = a_.input + set_ * a_.rows * width() + column_;
#pragma unroll 1
    for (int first = stretch_ * length + warp_; first < end; first += kStretchRows) {
      constexpr int kAtOnce = kStretchRows / kStretchWarps;
      Pack<float> x[kAtOnce] = {};
      int of_rows[kAtOnce];
      for_each<kAtOnce>([&](int n) {
        const int row = min(first + n * kStretchWarps, end - 1);
        if (exists()) x[n] = *reinterpret_cast<const Pack<float>*>(input + int64_t{row} * width());
        of_rows[n] = a_.of_rows[set_ * a_.rows + row];
      });
      for_each<kAtOnce>([&](int n) {
        if (first + n * kStretchWarps < end) visit(first + n * kStretchWarps, x[n], of_rows[n]);
      });
    }
  }

  // The whole block calls these two, once for each kind of note.
  template <Note kNote>
  JAXRNN_DEVICE Ints over_warps(Ints own) const {
    Ints* const parts = static_cast<Ints*>(shared_memory()) + kNote * kStretchWarps * 32 + lane_;
    parts[warp_ * 32] = own;
    __syncthreads();
    own = parts[0];
    for_each<kStretchWarps - 1>([&](int warp) { join<kNote>(own, parts[(warp + 1) * 32]); });
    return own;
  }

  template <Note kNote>
  JAXRNN_DEVICE Ints over_stretches() const {
    Ints own = filled(kNote == kTerms ? 0 : kNoExponent);
    for_each<kMostStretches / kStretchWarps>([&](int n) {
      const int stretch = n * kStretchWarps + warp_;
      Ints other = filled(kNote == kTerms ? 0 : kNoExponent);
      if (exists() && stretch < stretches_) other = note(kNote, stretch);
      join<kNote>(own, other);
    });
    return over_warps<kNote>(own);
  }

  const ColumnsToHalf& a_;
  const int lane_ = threadIdx.x % 32, warp_ = threadIdx.x / 32;
  const int stretches_, stretch_;
  const int64_t set_;
  const int padded_column_, feature_, column_;
};

}  // namespace jaxrnn::gpu
