// A cell thread's loads and stores in the sequences.
#pragma once

#include "gpu/tensor/alignment.cuh"
#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

// How many of a thread's units move in one access: neighbours, of which H has a whole number.
template <class T>
constexpr int kRunOf = T::kUnitStep > 1 ? 1 : std::min(T::hidden & -T::hidden, int{T::kWidth});

// Rounds `value(i)` for each i below kCount, and stores them in one access.
template <class N, int kCount, class Value>
JAXRNN_DEVICE void store_run(void* pointer, Value value) {
  constexpr int kWords = kCount * sizeof(N) / 4;
  const auto word = [&](int n) {
    if constexpr (sizeof(N) == 2) {
      return pack_pair<N>(value(2 * n), value(2 * n + 1));
    } else {
      return __float_as_uint(value(n));
    }
  };
  if constexpr (kCount == 1) {
    store_rounded<N>(pointer, value(0));
  } else if constexpr (kWords == 1) {
    store_global(pointer, word(0));
  } else if constexpr (kWords == 2) {
    store_global_if(true, pointer, uint2{word(0), word(1)});
  } else {
    store_global_if(true, pointer, Packet{word(0), word(1), word(2), word(3)});
  }
}

template <class T>
class Sequences {
  using Cell = typename T::Cell;
  static constexpr int kWidth = T::kWidth, kRun = kAlignedSequences ? kRunOf<T> : 1;
  // Eight lanes or more share a sector of each input, so each of eight prefetches a different one.
  static constexpr int kPrefetches = ceil_div(Cell::kSlots, 8);

  template <class Port>
  using Number = typename Port::template Number<typename T::Real>;

 public:
  using Inputs = float[kWidth][Cell::kSlots];
  using Works = Work<Cell>[kWidth];

  JAXRNN_DEVICE explicit Sequences(const T& team) : team_(team), unit_(pinned(team.unit)) {
    // As if the thread's units were neighbours, so that the lanes cover all of them.
    const int spread = T::kUnitStep > 1 ? (kWidth - 1) * team.local_unit : 0;
    const int shift = spread ? min(spread, T::hidden - 1 - team.unit) : 0;
    for_each<kPrefetches>([&](int n) {
      int slot = (8 * n + team.lane % 8) % Cell::kSlots;
      // What a row shares is left to its first lanes, or all blocks would queue for one line.
      Cell::for_inputs([&](auto port) {
        if (port.shared && slot == port.first && team.unit >= 8 * kWidth) slot = 0;
      });
      const char* first = nullptr;
      uint32_t bytes = 0;
      Cell::for_inputs([&](auto port) {
        using Port = decltype(port);
        if (slot < Port::first) return;
        const int skipped = Port::shared ? 0 : (slot - Port::first) * T::hidden + shift;
        first = at<Port>(arrays().inputs[Port::array], 0) + skipped * int{sizeof(Number<Port>)};
        bytes = position_bytes<Port>();
      });
      prefetched_[n] = pinned(first);
      prefetched_bytes_[n] = Cell::kSlots > T::kGates ? pinned(bytes) : bytes;
    });
  }

  JAXRNN_DEVICE void prefetch_if(bool wanted, uint32_t position) const {
    for_each<kPrefetches>([&](int n) {
      prefetch_to_l2_if(wanted, advanced(prefetched_[n], position, prefetched_bytes_[n]));
    });
  }

  // Starts the loads of a step's inputs, which are zeros unless `wanted`.
  JAXRNN_DEVICE void load_if(bool wanted, uint32_t position) {
    Cell::for_inputs([&](auto port) {
      using Port = decltype(port);
      using N = Number<Port>;
      const char* first = at<Port>(arrays().inputs[Port::array], position);
      for_each<Port::slots>([&](int k) {
        uint32_t (&words)[kWidth] = words_[Port::first + k];
        const char* block = first + k * T::hidden * sizeof(N);
        if constexpr (Port::shared) {
          words[0] = load_bits_if<N>(wanted, block);
        } else if constexpr (kRun > 1 && sizeof(N) > 1) {
          for_each<kWidth / kRun>([&](int n) {
            const int byte = n * kRun * sizeof(N);
            load_words_if<kRun * sizeof(N) / 4>(wanted && exists(n * kRun), words + byte / 4,
                                                block + byte);
          });
        } else {
          for_each<kWidth>([&](int i) {
            words[i] = load_bits_if<N>(wanted && exists(i), block + i * T::kUnitStep * sizeof(N));
          });
        }
      });
    });
  }

  // Waits for them. No number stays in the register that the next load needs, and no truth value is
  // compared yet: that would be moved up to the load, and wait for it.
  template <bool kCopy = false>  // whether the next load may come before `prepare`
  JAXRNN_DEVICE void decode(Inputs& inputs) const {
    Cell::for_inputs([&](auto port) {
      using Port = decltype(port);
      using N = Number<Port>;
      for_each<kWidth * Port::slots>([&](int n) {
        const int i = n / Port::slots, k = n % Port::slots;
        const uint32_t (&words)[kWidth] = words_[Port::first + k];
        const uint32_t bits = Port::shared                 ? words[0]
                              : kRun > 1 && sizeof(N) == 2 ? words[i / 2] >> i % 2 * 16
                                                           : words[i];
        float& input = inputs[i][Port::first + k];
        if constexpr (sizeof(N) == 1) {
          input = __uint_as_float((bits | team_.opaque_zero()) * __float_as_uint(1.f));
        } else {
          const bool copied = sizeof(N) == 4 && (kCopy || Port::passed_on >> k & 1);
          input = from_bits<N>(copied ? bits ^ team_.opaque_zero() : bits);
        }
      });
    });
  }

  // Gates that are written in place have zeros there already. XLA does not always keep that alias.
  JAXRNN_DEVICE void clear(uint32_t position) const { store<true>(position, {}); }

  template <bool kPadding = false>
  JAXRNN_DEVICE void store(uint32_t position, const Works& works) const {
    Cell::for_outputs([&](auto port) {
      using Port = decltype(port);
      constexpr bool kGates = Port::array < T::kPhases && Port::slots > 1;
      if (kPadding && kGates && arrays().outputs[Port::array] == arrays().inputs[Port::array])
        return;
      using N = Number<Port>;
      char* first = at<Port>(arrays().outputs[Port::array], position);
      for_each<Port::slots>([&](int k) {
        char* block = first + k * T::hidden * sizeof(N);
        const auto value = [&](int i) { return works[i].stores[Port::first + k]; };
        if constexpr (Port::shared) {
          if (unit_ == 0) store_rounded<N>(block, value(0));
        } else {
          for_each<kWidth / kRun>([&](int n) {
            if (!exists(n * kRun)) return;
            store_run<N, kRun>(block + n * kRun * T::kUnitStep * sizeof(N),
                               [&](int i) { return value(n * kRun + i); });
          });
        }
      });
    });
  }

  // Whether the thread's unit i is among the first `units`. What the others compute may be NaN.
  JAXRNN_DEVICE bool within(int i, int units) const {
    return units >= T::kReach || unit_ + i * T::kUnitStep < static_cast<uint32_t>(units);
  }

 private:
  JAXRNN_DEVICE const Arrays& arrays() const { return team_.call.arrays; }

  template <class Port>
  static constexpr uint32_t position_bytes() {
    return (Port::shared ? 1 : Port::slots * T::hidden) * sizeof(Number<Port>);
  }

  // This thread's first unit, in the first block at a position.
  template <class Port>
  JAXRNN_DEVICE char* at(const void* array, uint32_t position) const {
    const uint32_t own = Port::shared ? 0 : unit_ * sizeof(Number<Port>);
    return static_cast<char*>(const_cast<void*>(array)) +
           (uint64_t{position} * position_bytes<Port>() + own);
  }

  // A thread whose first unit does not exist never comes here.
  JAXRNN_DEVICE bool exists(int i) const {
    constexpr bool kWhole = kRun == kWidth || T::hidden % T::kUnits == 0;
    return kWhole || i < kRun || unit_ + i * T::kUnitStep < T::hidden;
  }

  const T& team_;
  const uint32_t unit_;
  const char* prefetched_[kPrefetches];
  uint32_t prefetched_bytes_[kPrefetches];
  uint32_t words_[Cell::kSlots][kWidth] = {};
};

}  // namespace jaxrnn::gpu
