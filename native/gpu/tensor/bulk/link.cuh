// An operand's way from the cells of a bulk shape to the products of their team.
//
//   the cells       write their part into the operand's mailbox in L2
//   an announcer    then adds one to the operand's counter
//   the watcher     of each block that needs it waits until all sources have counted
//   the loader      then copies it, a stage at a time, into a ring in shared memory
//
// Each of the last three is a warp of its own, because each waits for a trip to L2. Two mailboxes
// are enough, for the reason in ../link.cuh. One counter is too: no block can finish a round before
// all have counted the one before.
#pragma once

#include "gpu/tensor/link.cuh"

namespace jaxrnn::gpu {

template <class T>
struct BulkBarriers {
  static constexpr int kStages = BulkLayout::kMostStages, kSlots = 2 * T::layout().most_tiles();

  // A stage has come; the product has read it.
  static JAXRNN_DEVICE uint32_t filled(const T& team, int stage) { return at(team, stage); }
  static JAXRNN_DEVICE uint32_t freed(const T& team, int stage) {
    return at(team, kStages + stage);
  }

  // What happens once in each turn: the cells have written their part, all sources have counted,
  // the product has sent its sums, and forward, the cells have read them. One role can be a round
  // ahead of the next, so like a mailbox, each event has a barrier for even and one for odd rounds.
  enum Event { kWritten, kCounted, kSummed, kRead, kEvents };
  static JAXRNN_DEVICE void signal(const T& team, Event event, Turn turn) {
    barrier_arrive(of(team, event, turn.slot()));
  }
  static JAXRNN_DEVICE void await(const T& team, Event event, Turn turn) {
    await_barrier(of(team, event, turn.slot()), turn.round / 2 % 2);
  }

  // The whole block calls this first. Every thread of a role arrives.
  static JAXRNN_DEVICE void open(const T& team) {
    const int product = 32 * BulkLayout::kProductWarps, cells = 32 * team.row_warps();
    if (threadIdx.x < kStages) {
      barrier_init(filled(team, threadIdx.x));
      barrier_init(freed(team, threadIdx.x), product);
    }
    if (threadIdx.x < kSlots) {
      const int arrivals[kEvents] = {cells, 32, product, cells};
      for_each<kEvents>(
          [&](int event) { barrier_init(of(team, event, threadIdx.x), arrivals[event]); });
    }
    fence_async_shared();
    __syncthreads();
  }

 private:
  static_assert(8 * (2 * kStages + kEvents * kSlots) <= T::layout().buffers_at(1) * kPacketBytes);

  static JAXRNN_DEVICE uint32_t at(const T& team, int index) { return team.shared + 8 * index; }
  static JAXRNN_DEVICE uint32_t of(const T& team, int event, int slot) {
    return at(team, 2 * kStages + event * kSlots + slot);
  }
};

// One of the team's operands, in global memory.
template <class T>
class OperandMailboxes {
  static constexpr int kOperands = T::layout().operands();

 public:
  // The one that this block's cells write a part of, and the one that its product reads.
  static JAXRNN_DEVICE OperandMailboxes outgoing(const T& team) {
    return {team, T::kBackward ? team.rank / T::layout().sources(team.blocks) : 0};
  }
  static JAXRNN_DEVICE OperandMailboxes incoming(const T& team) {
    return {team, team.rank % kOperands};
  }

  JAXRNN_DEVICE Packet* counter(int tile) const {
    return counters_ + tile * kOperands * BulkLayout::kCounterPackets;
  }
  JAXRNN_DEVICE Packet* mailbox(Turn turn) const { return mailboxes_ + turn.slot() * slot_packets; }

  const uint32_t slot_packets;  // from one mailbox to the next

 private:
  JAXRNN_DEVICE OperandMailboxes(const T& team, int operand)
      : slot_packets(kOperands * T::layout().mailbox_packets(team.blocks)),
        counters_(team.ring() + operand * BulkLayout::kCounterPackets),
        mailboxes_(team.ring() + T::layout().mailboxes_at(team.tiles) +
                   operand * T::layout().mailbox_packets(team.blocks)) {}

  Packet *const counters_, *const mailboxes_;
};

// The loader and the product each walk the ring of stages with one of these.
template <class T>
class StageRing {
 public:
  JAXRNN_DEVICE explicit StageRing(const T& team)
      : first_(team.shared + T::layout().stages_at(team.blocks, team.tiles) * kPacketBytes),
        count_(T::layout().stages(team.blocks, team.tiles, team.call.plan.shared_bytes)) {}

  JAXRNN_DEVICE uint32_t address(int of) const {
    return first_ + of * T::layout().stage_packets() * kPacketBytes;
  }
  JAXRNN_DEVICE int previous() const { return (stage ? stage : count_) - 1; }
  JAXRNN_DEVICE void advance() {
    if (++stage == count_) stage = 0, parity ^= 1;
  }

  int stage = 0;
  uint32_t parity = 0;

 private:
  const uint32_t first_;
  const int count_;
};

template <class T>
class BulkSender {
  using Operand = typename T::Operand;
  static constexpr int kSteps = T::layout().part_steps();

 public:
  JAXRNN_DEVICE explicit BulkSender(const T& team)
      : BulkSender(team, OperandMailboxes<T>::outgoing(team)) {}

  // Each takes this thread's units, and the whole warp must call it. Forward:
  JAXRNN_DEVICE void put(Turn turn, const float (&operand)[2]) const {
    const float values[2][1] = {{operand[0]}, {operand[1]}};
    write(turn, values);
  }
  JAXRNN_DEVICE void publish(Turn turn) const {
    BulkBarriers<T>::signal(team_, BulkBarriers<T>::kWritten, turn);
    // The announcer waits for every store that the block has begun. Where the cells have time to
    // spare, they let it start before they store y and the residuals.
    if (!T::kBackward && team_.tiles <= 2) pause(300);
  }

  // Backward:
  JAXRNN_DEVICE void put(Turn turn, const float (&gradients)[2][T::kGates]) const {
    write(turn, gradients);
    publish(turn);
  }

 private:
  JAXRNN_DEVICE void write(Turn turn, const float (&values)[2][kSteps]) const {
    char* word = own(turn);
    float scale = 1;
    if constexpr (T::layout().part_scales()) {
      uint32_t largest = 0;
      for_each<2 * kSteps>([&](int n) { largest = max(largest, magnitude(values[n % 2][n / 2])); });
      const Scale s(largest_of_lanes<T::kRowThreads>(largest));
      scale = s.apply();
      if (team_.local_unit == 0) store_global(word + to_scale_, __float_as_uint(s.undo()));
    }
    for_each<kSteps>([&](int k) {
      store_global(word, pack_pair<Operand>(scale * values[0][k], scale * values[1][k]));
      word += step_bytes_;
    });
  }

  JAXRNN_DEVICE BulkSender(const T& team, const OperandMailboxes<T>& mailboxes)
      : team_(team),
        slot_bytes_(mailboxes.slot_packets * kPacketBytes),
        step_bytes_(T::layout().step_packets(team.rows) * kPacketBytes),
        to_scale_(pinned(kSteps * step_bytes_ + team.tile_row * (sizeof(float) - kPacketBytes))),
        first_(pinned(reinterpret_cast<char*>(mailboxes.mailbox({0, 0}) + team.tile_row +
                                              team.rank % T::layout().sources(team.blocks) *
                                                  T::layout().part_packets(team.rows)) +
                      team.local_unit / 8 * step_bytes_ / 2 + team.local_unit % 8 * 2)) {}

  JAXRNN_DEVICE char* own(Turn turn) const { return advanced(first_, turn.slot(), slot_bytes_); }

  const T& team_;
  const uint32_t slot_bytes_, step_bytes_, to_scale_;
  const char* const first_;
};

// The four warps between the cells and the product. `which` is 0 to 3.
template <class T>
JAXRNN_DEVICE void play_producer(const T& team, int which) {
  using Barriers = BulkBarriers<T>;
  if (which < 2) {
    const auto mailboxes = OperandMailboxes<T>::outgoing(team);
    team.template for_turns<2>(which, [&](Turn turn, auto) {
      Barriers::await(team, Barriers::kWritten, turn);
      if (team.lane == 0) increment_count(mailboxes.counter(turn.tile));
      __syncwarp();
    });
  } else if (which == 2) {
    const auto mailboxes = OperandMailboxes<T>::incoming(team);
    const uint32_t sources = T::layout().sources(team.blocks);
    team.template for_turns<1>(0, [&](Turn turn, auto) {
      // The count may wrap around, but it is never more than a round ahead or behind.
      const auto missing = [&] {
        return static_cast<int>((turn.round + 1) * sources -
                                load_count(mailboxes.counter(turn.tile)));
      };
      for (uint32_t polls = 0; missing() > 0;) count_poll(polls);
      Barriers::signal(team, Barriers::kCounted, turn);
    });
  } else {
    const auto mailboxes = OperandMailboxes<T>::incoming(team);
    const int stages = T::layout().operand_stages(team.blocks),
              packets = T::layout().stage_parts() * T::layout().part_packets(team.rows);
    StageRing ring(team);
    team.template for_turns<1>(0, [&](Turn turn, auto) {
      Barriers::await(team, Barriers::kCounted, turn);
      fence_async_global();
      const Packet* source = mailboxes.mailbox(turn);
#pragma unroll 1
      for (int left = stages; left; --left, source += packets, ring.advance()) {
        await_barrier(Barriers::freed(team, ring.stage), ring.parity ^ 1);
        copy_bulk(ring.address(ring.stage), source, packets * kPacketBytes,
                  Barriers::filled(team, ring.stage));
      }
    });
  }
}

}  // namespace jaxrnn::gpu
