#include "cpu/interpreter.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace jaxrnn::cpu {
namespace {

// A row of fewer vectors would spend more time on dispatch than on being copied. But only rows in
// place are prefetched, which outweighs that once the sequences are larger than L2.
int64_t fewest_vectors(const Problem& p, int rows) {
  constexpr int64_t kCachedUnits = 1 << 16;
  return rows > 1 && p.batch * p.steps * p.hidden > kCachedUnits ? 2 : 4;
}

constexpr auto kCounting = [] {
  std::array<int64_t, kTaskRows> numbers{};
  for (int i = 0; i < kTaskRows; ++i) numbers[i] = i;
  return numbers;
}();

// Blocks are as long as lets the slots share L1 with the arrays that pass through it.
int64_t capacity_of(const Routine& routine, const Problem& p, int rows) {
  constexpr int64_t kAllSlots = 12 << 10, kShortest = 256, kLongest = 1024;
  const int64_t size = size_of_acc(p.dtype);
  const int64_t bytes = std::clamp(kAllSlots / (routine.slots + 1), kShortest, kLongest);
  return round_up(std::min(bytes, rows * p.hidden * size), kCacheLine) / size;
}

template <class T>
void fill_with(char* to, const void* number, int64_t count) {
  T value;
  std::memcpy(&value, number, sizeof value);
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * sizeof value, &value, sizeof value);
}

void fill(char* to, const void* number, int64_t item, int64_t count) {
  if (item == 1) return fill_with<uint8_t>(to, number, count);
  if (item == 2) return fill_with<uint16_t>(to, number, count);
  if (item == 4) return fill_with<uint32_t>(to, number, count);
  fill_with<uint64_t>(to, number, count);
}

char* start_of(const Address& a, const int64_t* positions, int row) {
  return a.origin + (a.by == Address::kPosition ? positions[row] : row) * a.stride;
}

}  // namespace

Interpreter::Interpreter(const Routine& routine, const Kernels& kernels, const Problem& p,
                         int most_rows, const std::function<Address(const Place&)>& locate)
    : routine_(routine),
      kernels_(kernels),
      hidden_(p.hidden),
      capacity_(capacity_of(routine, p, most_rows)),
      scratch_(routine.places.size() * capacity_ * size_of_acc(p.dtype)),
      direct_(routine.places.size()),
      copies_(routine.places.size()) {
  const int64_t size = size_of_acc(p.dtype), vectors = hidden_ / kernels.lanes;
  const bool narrow =
      vectors < fewest_vectors(p, most_rows) && (most_rows > 1 || hidden_ % kernels.lanes);
  in_place_ = narrow ? 0 : vectors * kernels.lanes;
  block_ = narrow ? 0 : ceil_div(vectors, ceil_div(in_place_, capacity_)) * kernels.lanes;

  bound_.reserve(routine.places.size());
  upcoming_.reserve(routine.places.size());
  for (int i = 0; i < static_cast<int>(routine.places.size()); ++i) {
    const Place& place = routine.places[i];
    char* slot = scratch_.data() + i * capacity_ * size;
    direct_[i] = copies_[i] = {slot, 0};
    if (place.kind == Place::kConstant) {
      const float single = static_cast<float>(place.number);
      fill(slot, size == 4 ? static_cast<const void*>(&single) : &place.number, size, capacity_);
    } else if (place.kind == Place::kUpcoming) {
      const Address address = locate(routine.places[place.a]);
      const auto same = [&](const Bound& other) { return other.origin == address.origin; };
      if (address.by == Address::kRow) continue;  // x·W, formed just now
      if (address.shared || std::any_of(upcoming_.begin(), upcoming_.end(), same)) continue;
      upcoming_.push_back({address, i, slot});
      direct_[i].fetch = address.item;
    } else if (place.kind != Place::kSlot) {
      const Address address = locate(place);
      (address.shared && place.written ? shared_results_ : bound_).push_back({address, i, slot});
    }
  }
}

void Interpreter::run(const int64_t* positions, int rows) {
  for (int row = 0; in_place_ && row < rows; ++row) {
    for (int64_t first = 0; first < in_place_; first += block_) {
      run_in_place(positions, row, first, std::min(block_, in_place_ - first));
    }
  }
  const int64_t rest = hidden_ - in_place_;  // less than the capacity
  if (rest == 0) return;
  const int together = static_cast<int>(capacity_ / rest);
  for (int row = 0; row < rows; row += together) {
    run_copies(positions, row, std::min(together, rows - row), in_place_, rest);
  }
}

void Interpreter::run_in_place(const int64_t* positions, int row, int64_t first, int64_t units) {
  for (const Bound& b : bound_) {
    char* start = start_of(b, positions, row);
    if (b.shared) {
      fill(b.copy, start, b.item, units);
    } else {
      direct_[b.place].data = start + first * b.item;
    }
  }
  for (const Bound& b : upcoming_) {
    direct_[b.place].data = b.origin + positions[row + 1] * b.stride + first * b.item;
  }
  kernels_.interpret(routine_.instructions.data(), routine_.instructions.size(), direct_.data(),
                     units);
  for (const Bound& b : shared_results_) {
    if (first == 0) std::memcpy(start_of(b, positions, row), b.copy, b.item);
  }
}

void Interpreter::run_copies(const int64_t* positions, int first_row, int rows, int64_t first,
                             int64_t units) {
  const auto pieces = [&](const Bound& b) {
    const int64_t* which = b.by == Address::kPosition ? positions : kCounting.data();
    return Pieces{b.origin + first * b.item, which + first_row, b.stride, rows, units * b.item};
  };
  for (const Bound& b : bound_) {
    if (b.shared) {
      for (int r = 0; r < rows; ++r) {
        fill(b.copy + r * units * b.item, start_of(b, positions, first_row + r), b.item, units);
      }
    } else if (routine_.places[b.place].read && (b.stride || rows > repeated_)) {
      kernels_.gather(pieces(b), b.copy);
    }
  }
  repeated_ = std::max(repeated_, rows);
  kernels_.interpret(routine_.instructions.data(), routine_.instructions.size(), copies_.data(),
                     rows * units);
  for (const Bound& b : bound_) {
    if (routine_.places[b.place].written) kernels_.scatter(pieces(b), b.copy);
  }
  for (const Bound& b : shared_results_) {
    for (int r = 0; first == 0 && r < rows; ++r)
      std::memcpy(start_of(b, positions, first_row + r), b.copy + r * units * b.item, b.item);
  }
}

}  // namespace jaxrnn::cpu
