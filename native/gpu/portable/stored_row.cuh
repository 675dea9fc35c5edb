// Steps the units of a batch row that keeps nothing on chip.
//
// A unit's states wait between steps in the arrays that will hold their final values. What it
// gives to a product, takes from one, or carries to a later segment lies in the workspace. The
// general kernel and the TF32 backup differ in their products, and in which threads take a row.
#pragma once

#include "gpu/portable/unit.cuh"

namespace jaxrnn::gpu::portable {

// A row's arrays in the workspace. Gates lie as the columns of their product's weights do.
template <class Acc>
struct RowArrays {
  Acc* operand;     // of the next product
  const Acc* sums;  // of the last one, in `parts` that lie `part_stride` apart
  int parts, part_stride;
  Acc* carried;      // [carried, H]
  const Acc* gates;  // x·W, for a kernel that forms it
};

// Threads::kLanes threads take a *run* of units at once, Threads::kUnits each. If the cell has
// reductions, they must be a whole block and take all runs. Threads::rounded(x) is x as the
// product needs it.
template <class Cell, class Real, class Threads>
class StoredRow {
  using Acc = AccOf<Real>;
  using OwnUnit = Unit<Cell, Real>;
  static constexpr int kProducts = Cell::sizes().products, kCarried = Cell::sizes().carried;
  static constexpr int kLanes = Threads::kLanes, kUnits = Threads::kUnits;

 public:
  static constexpr int kRunUnits = kLanes * kUnits;

  // It takes the runs from `first_run` up to `end_run`.
  __device__ __forceinline__ StoredRow(const Problem& p, const Arrays& a, int64_t group,
                                       int64_t row, const RowArrays<Acc>& arrays, int first_run,
                                       int end_run)
      : p_(p),
        a_(a),
        group_(group),
        row_(row),
        arrays_(arrays),
        first_(int64_t{first_run} * kRunUnits + threadIdx.x % kLanes),
        end_(std::min(p.hidden, int64_t{end_run} * kRunUnits)) {}

  __device__ __forceinline__ void begin() const {
    each([&](OwnUnit& unit, int64_t j) {
      unit.start();
      unit.save();
      unit.zero_padding();
      if constexpr (!Cell::kBackward && kProducts > 0) give_operand<0>(unit, j);
    });
  }

  // Forward, a phase follows its product. Backward, it comes before, and `is_first` says that no
  // step has run yet.
  template <int kPhase>
  __device__ __forceinline__ void run_phase(int64_t position, bool is_first) {
    position_ = position, is_first_ = is_first;
    for_segments<Cell, kPhase>([&](auto segment) { run_segment<decltype(segment)::value>(); },
                               [&](auto segment) { reduce<decltype(segment)::value>(); });
  }

  // Ends a backward pass of at least one step, after its last product.
  __device__ __forceinline__ void end() const {
    each([&](OwnUnit& unit, int64_t j) {
      unit.restore();
      Acc sum = 0;
      for (int part = 0; part < arrays_.parts && j < Cell::product(0).rows(p_.hidden); ++part)
        sum += arrays_.sums[part * arrays_.part_stride + j];
      unit.receive(sum);
      unit.save();
    });
  }

 private:
  using Sums = Acc[kUnits][room_for(Cell::kBackward ? 1 : Cell::sizes().gates)];
  using Reduced = Acc[kMostReduced];

  static constexpr bool begins_phase(int segment) {
    return segment == 0 || !Cell::segment(segment - 1).reduced();
  }
  // The product whose sums a phase takes.
  static constexpr ProductShape before(int phase) {
    return Cell::product(Cell::kBackward && phase > 0 ? kProducts - phase : phase);
  }

  template <class Visitor>
  __device__ __forceinline__ void each(Visitor visit) const {
#pragma unroll 1
    for (int64_t j = first_; j < end_; j += kLanes) {
      OwnUnit unit(p_, a_, group_, row_, j);
      visit(unit, j);
    }
  }

  template <int kSegment>
  __device__ __forceinline__ void run_segment() {
    constexpr Segment kOwn = Cell::segment(kSegment);
    Reduced terms;
    for (int i = 0; i < kMostReduced; ++i) terms[i] = neutral<Acc>(kOwn, i);
#pragma unroll 1
    for (int64_t j = first_; j < end_; j += kRunUnits) {
      Sums sums = {};
      run_units<kSegment, 0>(j, sums, terms);
    }
    for (int i = 0; i < kOwn.reduced(); ++i) passed_[i] = terms[i];
  }

  // Whether j < count. The first term lets the compiler drop the test where it knows H, and H is a
  // whole number of runs.
  static __device__ __forceinline__ bool is_within(int64_t j, int64_t count, int64_t hidden) {
    return (count == hidden && hidden % kRunUnits == 0) || j < count;
  }

  // Loads what the thread's units from the nth on need, and only then steps them.
  template <int kSegment, int n>
  __device__ __forceinline__ void run_units(int64_t first, Sums& sums, Reduced& terms) const {
    if constexpr (n < kUnits) {
      const bool exists = is_within(first + n * kLanes, p_.hidden, p_.hidden);
      const int64_t j = exists ? first + n * kLanes : first;
      OwnUnit unit(p_, a_, group_, row_, j);
      const auto inputs = unit.template fetch_at<true>(position_, arrays_.gates);
      unit.restore();
      for (int k = 0; kSegment > 0 && k < kCarried; ++k)
        unit.work.carried[k] = arrays_.carried[k * p_.hidden + j];
      run_units<kSegment, n + 1>(first, sums, terms);
      if (exists) advance<kSegment>(unit, j, inputs, sums[n], terms);
    } else if constexpr (kProducts > 0 && begins_phase(kSegment)) {
      if (!Cell::kBackward || kSegment > 0 || !is_first_)
        add_parts<Cell::segment(kSegment).phase>(first, sums);
    }
  }

  // Units past a narrow product get zeros.
  template <int kPhase>
  __device__ __forceinline__ void add_parts(int64_t first, Sums& sums) const {
    constexpr ProductShape kShape = before(kPhase);
    constexpr int kGates = Cell::kBackward ? 1 : kShape.gates, kUnroll = kGates > 2 ? 2 : 4;
    const int64_t count = Cell::kBackward ? kShape.rows(p_.hidden) : kShape.units(p_.hidden);
    const Acc* part = arrays_.sums + first;
#pragma unroll kUnroll
    for (int left = arrays_.parts; left > 0; --left, part += arrays_.part_stride) {
      for (int n = 0; n < kUnits; ++n) {
        for (int g = 0; g < kGates; ++g)
          sums[n][g] +=
              is_within(first + n * kLanes, count, p_.hidden) ? part[g * count + n * kLanes] : 0;
      }
    }
  }

  template <int kSegment>
  __device__ __forceinline__ void advance(OwnUnit& unit, int64_t j,
                                          const typename OwnUnit::Fetched& inputs, const Acc* sums,
                                          Reduced& terms) const {
    constexpr Segment kOwn = Cell::segment(kSegment);
    constexpr bool kLast = kSegment + 1 == Cell::sizes().segments();
    Work<Cell>& work = unit.work;
    if constexpr (!begins_phase(kSegment)) {
      for (int i = 0; i < kMostReduced; ++i) work.passed[i] = passed_[i];
    } else if constexpr (kProducts > 0 && !Cell::kBackward) {
      constexpr ProductShape kShape = before(kOwn.phase);
      for (int g = 0; g < kShape.gates; ++g) work.product[kShape.first_gate + g] = sums[g];
    } else if constexpr (kSegment > 0) {
      work.passed[0] = sums[0];
    } else if constexpr (kProducts > 0) {
      unit.receive(sums[0]);
      if (!kLast) unit.save();
    }

    unit.template advance_at<kSegment>(position_, unit.prepare(inputs));

    if (kLast) unit.save();
    for (int k = 0; !kLast && k < kCarried; ++k)
      arrays_.carried[k * p_.hidden + j] = work.carried[k];
    for (int i = 0; i < kOwn.reduced(); ++i) terms[i] = combined(kOwn, i, terms[i], work.passed[i]);
    if constexpr (kProducts > 0 && !kOwn.reduced() && Cell::kBackward) {
      constexpr ProductShape kShape = product_in<Cell>(kOwn.phase);
      const int64_t count = kShape.units(p_.hidden);
      for (int g = 0; g < kShape.gates && (!kShape.width || j < count); ++g)
        arrays_.operand[g * count + j] = Threads::rounded(work.product[kShape.first_gate + g]);
    } else if constexpr (kProducts > 0 && !kOwn.reduced()) {
      give_operand<kLast ? 0 : kOwn.phase + 1>(unit, j);
    }
  }

  template <int kPhase>
  __device__ __forceinline__ void give_operand(const OwnUnit& unit, int64_t j) const {
    constexpr int kDepth = Cell::product(kPhase).depth;
    if (!kDepth || j < kDepth)
      arrays_.operand[j] = Threads::rounded(rounded_to<Real>(unit.template operand<kPhase>()));
  }

  // Reduces over the block through shared memory: 16 threads join 16 terms each, and then every
  // thread joins those 16 results.
  template <int kSegment>
  __device__ __forceinline__ void reduce() {
    constexpr Segment kOwn = Cell::segment(kSegment);
    constexpr int kSide = 16;
    static_assert(kLanes == kSide * kSide);
    Acc* const terms = static_cast<Acc*>(shared_memory());
    for_indices<kOwn.reduced()>([&](auto i) {
      terms[threadIdx.x] = passed_[i.value];
      __syncthreads();
      if (threadIdx.x < kSide)
        terms[kLanes + threadIdx.x] = reduced(kOwn, i.value, terms + threadIdx.x * kSide, kSide);
      __syncthreads();
      passed_[i.value] = reduced(kOwn, i.value, terms + kLanes, kSide);
    });
  }

  const Problem& p_;
  const Arrays& a_;
  const int64_t group_, row_;
  const RowArrays<Acc> arrays_;
  const int64_t first_, end_;  // of this thread's units
  int64_t position_;
  bool is_first_;
  Reduced passed_ = {};
};

}  // namespace jaxrnn::gpu::portable
