// The link of resident.cuh for plain multiply-adds: how numbers get to the product, and back.
#pragma once

#include "gpu/portable/gather.cuh"
#include "gpu/portable/product.cuh"
#include "gpu/real_types.cuh"

namespace jaxrnn::gpu::portable {

template <class Cell, class Real>
class VectorLink {
  using Acc = AccOf<Real>;
  static constexpr int kGates = Cell::sizes().gates;

 public:
  static constexpr int kUnitsPerThread = 1;

  __device__ __forceinline__ VectorLink(const Problem& p, const PortablePlan& plan, void* workspace)
      : plan_(plan),
        gather_(p, plan, mailbox(p, plan, workspace)),
        product_(plan, shared_memory()) {}

  __device__ __forceinline__ void load_weights(const void* packed, const Tile& tile) {
    product_.load_weights(packed, tile.group, tile.member);
  }

  __device__ __forceinline__ Gather<Acc>& gather() { return gather_; }

  // The side of the product that has room for H numbers a row.
  __device__ __forceinline__ Lines<Acc> terms() const {
    return Cell::kBackward ? Lines<Acc>{product_.partials(), plan_.outputs()} : operand();
  }

  __device__ __forceinline__ void begin_operand() { gather_.begin(); }
  __device__ __forceinline__ void send_operand(const Place& place, Acc value) {
    gather_.send(place, rounded_to<Real>(value), operand());
  }
  __device__ __forceinline__ void receive_operand(const Tile& tile) const {
    gather_.receive(tile, operand());
  }

  __device__ __forceinline__ void read_gates(const Place& place, Acc (&gates)[kGates]) const {
    product_.results(place.tile_row * plan_.outputs() + place.local, plan_.units, gates);
  }

  __device__ __forceinline__ void write_gradients(const Place& place,
                                                  const Acc (&gates)[kGates]) const {
    for (int g = 0; g < kGates; ++g)
      product_.operand(place.tile_row)[g * plan_.units + place.local] = gates[g];
  }

  __device__ __forceinline__ void multiply(const Tile& tile) {
    product_.multiply(tile.rows);
    if (!Cell::kBackward || plan_.team == 1) return;
    gather_.mailbox.next_round();  // [sender, row, output]
    for (int i = threadIdx.x; i < tile.rows * plan_.outputs(); i += kPortableThreads)
      gather_.mailbox.send(tile.member * share() + i, product_.result(i));
  }

  // Each owner waits for its own unit's shares, in `read_gradient`.
  __device__ __forceinline__ void receive_gradients(const Tile&) const {}

  __device__ __forceinline__ Acc read_gradient(const Place& place) const {
    const int mine = place.tile_row * plan_.outputs() + place.unit;
    if (plan_.team == 1) return product_.result(mine);
    Acc sum = 0;
    gather_.mailbox.receive(mine, share(), plan_.team * share(),
                            [&](int, Acc value) { sum += value; });
    return sum;
  }

 private:
  static __device__ __forceinline__ Mailbox<Acc> mailbox(const Problem& p, const PortablePlan& plan,
                                                         void* workspace) {
    const int slot_words = plan.rows * plan.exchanged(p) * Mailbox<Acc>::kPieces;
    return {static_cast<uint64_t*>(workspace) + plan.packed_bytes / sizeof(uint64_t) +
                int64_t{blockIdx.x / plan.team} * 2 * slot_words,
            slot_words};
  }

  __device__ __forceinline__ Lines<Acc> operand() const {
    return {product_.operand(0), plan_.inputs()};
  }
  __device__ __forceinline__ int share() const { return plan_.rows * plan_.outputs(); }

  const PortablePlan& plan_;
  Gather<Acc> gather_;
  Product<Acc, chosen::kHeldPatches> product_;
};

}  // namespace jaxrnn::gpu::portable
