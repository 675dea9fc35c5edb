// Brings a number from every unit of a tile into the shared memory of every block of its team.
#pragma once

#include "gpu/portable/mailbox.cuh"
#include "gpu/portable/tile.cuh"

namespace jaxrnn::gpu::portable {

// [row, unit] in shared memory.
template <class Acc>
struct Lines {
  Acc* first;
  int pitch;

  __device__ __forceinline__ Acc* of(int row) const { return first + row * pitch; }
};

// The whole block calls `begin`, `send` for each place, and `receive`. A barrier must follow.
template <class Acc>
class Gather {
 public:
  __device__ __forceinline__ Gather(const Problem& p, const PortablePlan& plan,
                                    const Mailbox<Acc>& mailbox)
      : mailbox(mailbox), plan_(plan), hidden_(static_cast<int>(p.hidden)) {}

  __device__ __forceinline__ void begin() { mailbox.next_round(); }

  __device__ __forceinline__ void send(const Place& place, Acc value, Lines<Acc> to) const {
    if (!place.owner) return;
    if (plan_.team == 1) {
      to.of(place.tile_row)[place.unit] = value;
    } else {
      mailbox.send(place.tile_row * hidden_ + place.unit, value);
    }
  }

  __device__ __forceinline__ void receive(const Tile& tile, Lines<Acc> to) const {
    if (plan_.team == 1) return;
    mailbox.receive(threadIdx.x, kPortableThreads, tile.rows * hidden_, [&](int i, Acc value) {
      const int row = static_cast<int>((i + 0.5f) * per_hidden_);  // i / hidden, exact here
      to.of(row)[i - row * hidden_] = value;
    });
  }

  Mailbox<Acc> mailbox;

 private:
  const PortablePlan& plan_;
  const int hidden_;
  const float per_hidden_ = 1.0f / hidden_;
};

}  // namespace jaxrnn::gpu::portable
