// The three ways in which a team's blocks pass packets, behind one interface.
//
// Each tile has two mailboxes, used in alternate rounds. Two are enough: a peer can send round n +
// 2 only after it has our round n + 1, which we sent after our last read of round n.
//
//   Outbox   send_if(wanted, port, turn, packet, shift): each thread has kPorts places to send to
//   Inbox    wait(turn), then request and settle a batch of packets, then take each one's payload
#pragma once

#include "gpu/tensor/team.cuh"
#include "gpu/wait.cuh"

namespace jaxrnn::gpu {

// Port i leads to packet `index` in the mailboxes of block `peer + i * peer_step`.
struct Route {
  int peer, peer_step, index;
};

template <bool kCluster = false>
JAXRNN_DEVICE void await_barrier(uint32_t barrier, uint32_t parity) {
  uint32_t polls = 0;
  // Counted first, the poll that succeeds takes no branch. A bulk kernel is faster the other way.
  if constexpr (kCluster) {
    do count_poll(polls);
    while (!barrier_passed<kCluster>(barrier, parity));
  } else {
    while (!barrier_passed<kCluster>(barrier, parity)) count_poll(polls);
  }
}

// Mailboxes in shared memory. In a cluster, stores go straight into the peer's, and a barrier for
// each mailbox counts their bytes. A lone block needs only its roles to meet.
template <class T>
struct SharedMailboxes {
  static constexpr int kFirst = T::layout().mailboxes_at() * kPacketBytes;
  static constexpr int kMailboxBytes = T::layout().shared_mailbox_packets() * kPacketBytes;
  static constexpr int kBarrierBytes = 8;

  static JAXRNN_DEVICE int round_bytes(const T& team) {
    return T::layout().mailbox_packets(team.blocks, team.rows) * kPacketBytes;
  }

  template <int kPorts>
  class Outbox {
   public:
    JAXRNN_DEVICE Outbox(const T& team, Route route) {
      for_each<kPorts>([&](int i) {
        const int peer = (route.peer + i * route.peer_step) % team.blocks;
        const auto there = [&](uint32_t address) {
          return pinned(T::kCluster ? address_in_peer(address, peer) : address);
        };
        ports_[i] = there(team.shared + kFirst + route.index * kPacketBytes);
        barriers_[i] = there(team.shared);
      });
    }

    JAXRNN_DEVICE void send_if(bool wanted, int port, Turn turn, const Packet& packet,
                               int shift = 0) const {
      const uint32_t address = ports_[port] + turn.slot() * kMailboxBytes + shift * kPacketBytes;
      if constexpr (T::kCluster) {
        store_async_if(wanted, address, packet, barriers_[port] + turn.slot() * kBarrierBytes);
      } else if (wanted) {
        store_shared(address, packet);
      }
    }

   private:
    uint32_t ports_[kPorts], barriers_[kPorts];
  };

  class Inbox {
   public:
    JAXRNN_DEVICE Inbox(const T& team, int byte)
        : first_(team.at(0, kFirst + byte)),
          barriers_(team.at(0, 0)),
          rearm_(pinned(
              team.thread % (T::kBackward ? T::kCrewThreads : kThreads) ? 0 : round_bytes(team))) {}

    JAXRNN_DEVICE uint32_t address(Turn turn) const { return first_ + turn.slot() * kMailboxBytes; }

    JAXRNN_DEVICE void wait(Turn turn) const {
      if constexpr (T::kCluster) await_barrier<true>(barrier(turn), turn.round / 2 % 2);
      if (!T::kDirect) rearm(turn);
    }
    // Readies the barrier for the round after the next. A direct kernel does so after it has sent.
    JAXRNN_DEVICE void rearm(Turn turn) const {
      if constexpr (T::kCluster) {
        if (rearm_) barrier_expect(barrier(turn), rearm_);
      }
    }

   private:
    JAXRNN_DEVICE uint32_t barrier(Turn turn) const {
      return barriers_ + turn.slot() * kBarrierBytes;
    }

    const uint32_t first_, barriers_, rearm_;
  };
};

// Mailboxes in L2, where the data is its own flag: a packet gives up its lowest bit to a tag that
// flips with each use of the mailbox. So no value is reserved, NaN included, and nothing is cleared
// between rounds. The mailboxes start as zeros, and every round must write the same packets.
struct GlobalMailboxes {
  char* first;
  uint32_t mailbox_bytes;
  uint32_t block_bytes;  // from one block's mailboxes to the next block's; 0 if all share the same

  JAXRNN_DEVICE GlobalMailboxes(Packet* first, int packets, int tiles, bool per_block)
      : first(reinterpret_cast<char*>(first)),
        mailbox_bytes(packets * kPacketBytes),
        block_bytes(per_block ? 2 * tiles * mailbox_bytes : 0) {}

  // The mailboxes through which the product's data passes.
  template <class T>
  JAXRNN_DEVICE explicit GlobalMailboxes(const T& team)
      : GlobalMailboxes(team.ring(), T::layout().mailbox_packets(team.blocks, T::kRows), team.tiles,
                        T::kBackward) {}

  static JAXRNN_DEVICE uint32_t tag(uint32_t round) { return ~round / 2 % 2; }
  // A reader may multiply a float16 with the tag still in it. If that `keeps_zeros`, the tag is the
  // lowest bit XOR the sign, so that a zero can carry it and stay zero. Otherwise, a row of zeros
  // would give products that drown inputs under 1e-10.
  static JAXRNN_DEVICE Packet tagged(const Packet& p, uint32_t round, bool keeps_zeros = false) {
    const uint32_t x = p.x & ~1u, flip = (tag_in(x, keeps_zeros) ^ tag(round)) & 1;
    return {keeps_zeros ? x ^ flip << (x & 0x7fff ? 0 : 15) : x | tag(round), p.y, p.z, p.w};
  }
  // It is the result's lowest bit.
  static JAXRNN_DEVICE uint32_t tag_in(uint32_t x, bool keeps_zeros) {
    return keeps_zeros ? x ^ x >> 15 : x;
  }

  JAXRNN_DEVICE Packet* packets(int block, Turn turn) const {
    return reinterpret_cast<Packet*>(first + (block * block_bytes + turn.slot() * mailbox_bytes));
  }
};

class GlobalOutbox {
 public:
  JAXRNN_DEVICE GlobalOutbox(const GlobalMailboxes& mailboxes, Route route,
                             bool keeps_zeros = false)
      : port_(pinned(mailboxes.first + route.peer * mailboxes.block_bytes +
                     route.index * kPacketBytes)),
        mailbox_bytes_(mailboxes.mailbox_bytes),
        port_step_(route.peer_step * mailboxes.block_bytes),
        keeps_zeros_(keeps_zeros) {}

  JAXRNN_DEVICE void send_if(bool wanted, int port, Turn turn, const Packet& packet,
                             int shift = 0) const {
    store_relaxed_if(
        wanted,
        port_ + multiply_add(port, port_step_, turn.slot() * mailbox_bytes_) + shift * kPacketBytes,
        GlobalMailboxes::tagged(packet, turn.round, keeps_zeros_));
  }

 private:
  char* const port_;
  const uint32_t mailbox_bytes_, port_step_;
  const bool keeps_zeros_;
};

class GlobalInbox {
 public:
  JAXRNN_DEVICE GlobalInbox(const GlobalMailboxes& mailboxes, int block, int byte)
      : first_(pinned(mailboxes.first + block * mailboxes.block_bytes + byte)),
        mailbox_bytes_(mailboxes.mailbox_bytes) {}

  JAXRNN_DEVICE const char* address(Turn turn) const {
    return advanced(first_, turn.slot(), mailbox_bytes_);
  }

 private:
  const char* const first_;
  const uint32_t mailbox_bytes_;
};

// Up to N packets, kStride bytes apart in L2, whose loads are all in flight at once.
template <int N, int kStride, bool kKeepsZeros = false>
struct PendingPackets {
  Packet packets[N];

  // Only the first `count` are read. The others keep what they held.
  JAXRNN_DEVICE void request_one(int i, const char* first, int count) {
    load_relaxed_if(i < count, packets[i], first + i * kStride);
  }
  JAXRNN_DEVICE void request(const char* first, int count) {
    for_each<N>([&](int i) { request_one(i, first, count); });
  }

  // Reads them again until all are of this round. The whole warp must call it.
  JAXRNN_DEVICE void settle(const char* first, int count, uint32_t round) {
    const auto stale = [&](int i) {
      return (GlobalMailboxes::tag_in(packets[i].x, kKeepsZeros) ^ GlobalMailboxes::tag(round)) &
             (i < count);
    };
    for (uint32_t polls = 0;; count_poll(polls)) {
      uint32_t any = 0;
      for_each<N>([&](int i) { any |= stale(i); });
      if (!__any_sync(kAllLanes, any)) break;
      for_each<N>([&](int i) { load_relaxed_if(stale(i), packets[i], first + i * kStride); });
    }
  }

  // A user that needs the words side by side passes an opaque zero, which gives all four new
  // registers. Clearing the tag in place would put a copy after every load, which waits for it.
  JAXRNN_DEVICE Packet payload(int i, uint32_t zero = 0) const {
    const Packet& p = packets[i];
    return {p.x & ~1u, p.y | zero, p.z | zero, p.w | zero};
  }
};

template <int kPorts, class T>
JAXRNN_DEVICE auto make_outbox(const T& team, Route route) {
  if constexpr (T::kGrid) {
    return GlobalOutbox(GlobalMailboxes(team), route, T::kBounded);
  } else {
    return typename SharedMailboxes<T>::template Outbox<kPorts>(team, route);
  }
}
template <class T, int kPorts>
using Outbox = std::conditional_t<T::kGrid, GlobalOutbox,
                                  typename SharedMailboxes<T>::template Outbox<kPorts>>;

template <class T>
JAXRNN_DEVICE auto make_inbox(const T& team, int byte) {
  if constexpr (T::kGrid) {
    return GlobalInbox(GlobalMailboxes(team), team.rank, byte);
  } else {
    return typename SharedMailboxes<T>::Inbox(team, byte);
  }
}
template <class T>
using Inbox = std::conditional_t<T::kGrid, GlobalInbox, typename SharedMailboxes<T>::Inbox>;

// The whole block calls this first.
template <class T>
JAXRNN_DEVICE void open_mailboxes(const T& team) {
  if constexpr (T::kCluster) {
    // A team that is smaller than the largest leaves parts of its mailboxes unwritten, yet read.
    for (int i = T::layout().mailboxes_at() + threadIdx.x; i < T::layout().buffers_at(team.tiles);
         i += T::kBlockThreads) {
      store_shared(team.shared + i * kPacketBytes, Packet{});
    }
    const uint32_t barrier = team.shared + threadIdx.x * SharedMailboxes<T>::kBarrierBytes;
    if (threadIdx.x < 2 * team.tiles) barrier_init(barrier);
    __syncthreads();
    if (threadIdx.x < 2 * team.tiles)
      barrier_expect(barrier, SharedMailboxes<T>::round_bytes(team));
    cluster_sync();
  }
}

// No block of a cluster may leave while a store to it or from it is in flight.
template <class T>
JAXRNN_DEVICE void close_mailboxes(const T&) {
  if constexpr (T::kCluster) cluster_sync();
}

}  // namespace jaxrnn::gpu
