// What a team holds and exchanges of one of a step's products.
#pragma once

#include "gpu/tensor/team.cuh"

namespace jaxrnn::gpu {

template <class T, int kProduct>
struct ProductShare {
  static constexpr ProductShape kShape = T::Cell::product(kProduct);
  static constexpr int kFirstGate = kShape.first_gate, kGates = kShape.gates;
  static constexpr int kDepth = kShape.rows(T::hidden), kUnits = kShape.units(T::hidden);

  // How many blocks take part at the operand's end of the product, and at that of its gates.
  static constexpr int operand_blocks() { return blocks_at<kProduct>(); }
  static constexpr int gate_blocks() { return blocks_at<kProduct + 1>(); }
  static JAXRNN_DEVICE bool has_operand(const T& team) { return among<operand_blocks()>(team); }
  static JAXRNN_DEVICE bool has_gates(const T& team) { return among<gate_blocks()>(team); }

 private:
  template <int kAt>
  static constexpr int blocks_at() {
    if constexpr (T::kPhases > 1) return T::layout().operand_blocks(kAt, T::blocks);
    return T::blocks;
  }
  template <int kBlocks>
  static JAXRNN_DEVICE bool among(const T& team) {
    return kBlocks == T::blocks || team.rank < kBlocks;
  }
};

// The product that a pass takes in a phase. Phase -1 is the last of the step before.
template <class T>
constexpr int product_of(int phase) {
  return (T::kBackward ? T::kPhases - 1 - phase : T::kPhases + phase) % T::kPhases;
}

// Calls `visit(Index<product>{})` for a phase that is a constant once this is inlined.
template <class T, class Visit>
JAXRNN_DEVICE void with_product(int phase, Visit visit) {
  for_indices<T::kPhases>([&](auto product) {
    if (product.value == product_of<T>(phase)) visit(product);
  });
}

}  // namespace jaxrnn::gpu
