// The wide kernel's sequences, which pass through areas of shared memory.
//
// A cell thread's units are only a few bytes of a row. So that global memory moves in whole lines,
// each thread also *carries* pieces of one row between there and the areas.
#pragma once

#include "gpu/tensor/alignment.cuh"
#include "gpu/tensor/wide/block.cuh"

namespace jaxrnn::gpu {

// x, in the place of the gates. Both directions share it.
struct FeaturePort : Port<0, Storage::kReal, 1, 0, 0> {};

template <class T, class Port>
struct Area {
  static constexpr bool kOfFeatures = std::is_same_v<Port, FeaturePort>;
  static constexpr int kWidth = kOfFeatures ? T::kFeatures : Port::shared ? 1 : T::hidden;
  using Number = typename Port::template Number<typename T::Real>;
  static constexpr int kItem = sizeof(Number), kBlockBytes = T::layout().units * kItem;
  static constexpr int kPitch =
      kOfFeatures ? features_pitch(kWidth * kItem)
                  : area_pitch(Port::shared ? 0 : Port::slots, kItem, T::kBlockWarps);
  static constexpr int kGlobalBlock = kWidth * kItem;
  static constexpr int kPiece = kGlobalBlock % 16 == 0 ? 16 : kGlobalBlock % 8 == 0 ? 8 : 4;

  uint32_t address;

  JAXRNN_DEVICE uint32_t at(int row, int block, int byte) const {
    return address + row * kPitch + block * kBlockBytes + byte;
  }
  // The four numbers from `first` on, or the one that the row shares.
  JAXRNN_DEVICE Packet load(int row, int block, int first) const {
    const uint32_t own = at(row, block, Port::shared ? 0 : first * kItem);
    if constexpr (Port::shared || kItem == 1) {
      return {load_shared<uint32_t>(own), 0, 0, 0};
    } else if constexpr (kItem == 2) {
      const uint2 pair = load_shared<uint2>(own);
      return {pair.x, pair.y, 0, 0};
    } else {
      return load_shared<Packet>(own);
    }
  }
  static JAXRNN_DEVICE char* global(const void* array, uint32_t position) {
    return static_cast<char*>(const_cast<void*>(array)) +
           uint64_t{position} * (Port::slots * kGlobalBlock);
  }
};

// The areas of a round. Calls `visit(port, area)` for each.
template <class T>
struct RoundAreas {
  static constexpr WideLayout kLayout = T::layout();
  static constexpr uint32_t kStages = kLayout.stages(), kBuffers = kLayout.buffers();
  static constexpr int kInputBytes = kLayout.areas.input_bytes,
                       kOutputBytes = kLayout.areas.output_bytes, kOutputsAt = kLayout.outputs_at();

  template <class Visit>
  static JAXRNN_DEVICE void for_inputs(const T& block, uint32_t round, Visit visit) {
    uint32_t address = features(block, round).address;
    if constexpr (T::kFeatures > 0) take(FeaturePort{}, address);
    T::Cell::for_inputs([&](auto port) {
      if constexpr (T::kFeatures == 0 || decltype(port)::array > 0)
        visit(port, take(port, address));
    });
  }
  static JAXRNN_DEVICE Area<T, FeaturePort> features(const T& block, uint32_t round) {
    return {block.shared + round % kStages * kInputBytes};
  }
  template <class Visit>
  static JAXRNN_DEVICE void for_outputs(const T& block, uint32_t round, Visit visit) {
    uint32_t address = block.shared + kOutputsAt + round % kBuffers * kOutputBytes;
    T::Cell::for_outputs([&](auto port) { visit(port, take(port, address)); });
  }

 private:
  template <class Port>
  static JAXRNN_DEVICE Area<T, Port> take(Port, uint32_t& address) {
    const Area<T, Port> area{address};
    address += T::kRows * area.kPitch;
    return area;
  }
};

template <class T>
class Carrier {
  using Round = RoundAreas<T>;
  static constexpr int kRowThreads = T::kBlockThreads / T::kRows, kAhead = Round::kStages - 1;

 public:
  JAXRNN_DEVICE explicit Carrier(const T& block)
      : block_(block),
        row_(block.thread / kRowThreads),
        place_(block.thread % kRowThreads),
        cursor_(block.row(row_).cursor()),
        stride_(stride_of(block)) {
#pragma unroll 1
    for (int round = 0; round < kAhead; ++round) copy_in(round);
    load_row_inputs(0);
  }

  // A round's inputs are in their areas after this and a barrier.
  JAXRNN_DEVICE void await(uint32_t round) const {
    Round::for_inputs(block_, round, [&](auto port, auto area) {
      if (port.shared && place_ == 0) store_shared(area.at(row_, 0, 0), row_inputs_[port.first]);
    });
    await_copy_groups<kAhead - 1>();
  }

  // Starts to refill the stage of the round before, which all threads must have left.
  JAXRNN_DEVICE void fetch(uint32_t round) {
    copy_in(round + kAhead);
    load_row_inputs(round + 1);
  }

  // Writes a round's outputs, which all threads must have put in their areas.
  JAXRNN_DEVICE void drain(uint32_t round) const {
    Round::for_outputs(block_, round, [&](auto port, auto area) {
      char* to = area.global(arrays().outputs[port.array], position(round));
      for_pieces(port, area, [&](bool exists, int offset, uint32_t address) {
        using A = decltype(area);
        if (!exists) return;
        store_elements_if<typename A::Number>(runs(round), to + offset,
                                              load_shared<Piece<A>>(address));
      });
    });
  }

  JAXRNN_DEVICE void clear_padding() const {
    const TileRow<T> own = block_.row(row_);
    if (!own.exists) return;
    const Row row = own.row();
#pragma unroll 1
    for (int64_t t = row.length; t < block_.call.problem.steps; ++t) {
      Round::for_outputs(block_, 0, [&](auto port, auto area) {
        char* to = area.global(arrays().outputs[port.array], row.position(t));
        for_pieces(port, area, [&](bool exists, int offset, uint32_t) {
          using A = decltype(area);
          store_elements_if<typename A::Number>(exists, to + offset, Piece<A>{});
        });
      });
    }
  }

 private:
  template <class A>
  using Piece = std::conditional_t<A::kPiece == 16, Packet, uint2>;  // of an output

  JAXRNN_DEVICE const Arrays& arrays() const { return block_.call.arrays; }
  JAXRNN_DEVICE bool runs(uint32_t round) const { return cursor_.runs(block_.step_of(round)); }
  JAXRNN_DEVICE uint32_t position(uint32_t round) const {
    return cursor_.start + block_.step_of(round) * stride_;
  }

  // Calls `visit(exists, offset from the position, address in the area)` for this thread's pieces.
  template <class Port, class A, class Visit>
  JAXRNN_DEVICE void for_pieces(Port, const A& area, Visit visit) const {
    constexpr int kSweep = kRowThreads * A::kPiece, kSweeps = ceil_div(A::kGlobalBlock, kSweep);
    for_each<Port::slots * kSweeps>([&](int n) {
      const int block = n / kSweeps, from = n % kSweeps * kSweep, byte = from + place_ * A::kPiece;
      visit(from + kSweep <= A::kGlobalBlock || byte < A::kGlobalBlock,
            block * A::kGlobalBlock + byte, area.at(row_, block, byte));
    });
  }

  JAXRNN_DEVICE void copy_in(uint32_t round) const {
    const auto copy = [&](auto port, auto area, const char* from) {
      for_pieces(port, area, [&](bool exists, int offset, uint32_t address) {
        using A = decltype(area);
        copy_elements_if<typename A::Number, A::kPiece, kAlignedSequences>(runs(round) && exists,
                                                                           address, from + offset);
      });
    };
    Round::for_inputs(block_, round, [&](auto port, auto area) {
      const char* from = area.global(arrays().inputs[port.array], position(round));
      if constexpr (decltype(port)::shared) {
        prefetch_to_l2_if(runs(round) && place_ == 0, from);
      } else {
        copy(port, area, from);
      }
    });
    if constexpr (T::kFeatures > 0) {
      const auto area = Round::features(block_, round);
      const uint32_t own = position(round) >> (block_.call.problem.directions - 1);
      copy(FeaturePort{}, area, area.global(arrays().inputs[0], own));
    }
    end_copy_group();
  }

  // One number for a whole row may be too small to copy, and goes by way of a register.
  JAXRNN_DEVICE void load_row_inputs(uint32_t round) {
    Round::for_inputs(block_, round, [&](auto port, auto area) {
      if (!port.shared) return;
      row_inputs_[port.first] = load_bits_if<typename decltype(area)::Number>(
          runs(round) && place_ == 0, area.global(arrays().inputs[port.array], position(round)));
    });
  }

  const T& block_;
  const int row_, place_;
  const Cursor cursor_;
  const uint32_t stride_;
  uint32_t row_inputs_[T::Cell::kSlots];
};

// The cells' end of the areas, for a thread's units of one row.
template <class T>
JAXRNN_DEVICE void read_inputs(const T& block, uint32_t round, int row,
                               float (&inputs)[T::kWidth][T::Cell::kSlots]) {
  RoundAreas<T>::for_inputs(block, round, [&](auto port, auto area) {
    using Port = decltype(port);
    using N = typename decltype(area)::Number;
    for_each<Port::slots>([&](int k) {
      const Packet words = area.load(row, k, block.unit);
      for_each<T::kWidth>([&](int i) {
        const int byte = Port::shared ? 0 : i * sizeof(N);
        const uint32_t bits = word_of(words, byte / 4) >> byte % 4 * 8;
        inputs[i][Port::first + k] = sizeof(N) == 1 ? (bits & 0xff) != 0 : from_bits<N>(bits);
      });
    });
  });
}

template <class T>
JAXRNN_DEVICE void write_outputs(const T& block, uint32_t round, int row,
                                 const Work<typename T::Cell> (&works)[T::kWidth]) {
  RoundAreas<T>::for_outputs(block, round, [&](auto port, auto area) {
    using Port = decltype(port);
    using N = typename decltype(area)::Number;
    for_each<Port::slots>([&](int k) {
      const uint32_t address = area.at(row, k, block.unit * sizeof(N));
      const auto v = [&](int i) { return works[i].stores[Port::first + k]; };
      if constexpr (sizeof(N) == 2) {
        store_shared(address, uint2{pack_pair<N>(v(0), v(1)), pack_pair<N>(v(2), v(3))});
      } else {
        store_shared(address, pack_floats(v(0), v(1), v(2), v(3)));
      }
    });
  });
}

}  // namespace jaxrnn::gpu
