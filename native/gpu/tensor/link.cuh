// The three ways in which a team's blocks pass packets, behind one interface.
//
// Each tile has two boxes, used in alternate rounds. Two are enough: a peer can send round n + 2
// only after it has our round n + 1, which we sent after our last read of round n.
//
//   Link(boxes, route)            each thread has kPorts places that it sends to
//   send_if(..., port, turn, ...) and `flush()` once the whole block has sent
//   wait(turn)                    before any read of the turn
//   inbox(byte) + offset(turn)    where packets lie
//   request(...), settle(...)     read several, with all their loads in flight at once
//   payload(packet)               what was sent
#pragma once

#include "gpu/tensor/ptx.cuh"
#include "plan/tensor_layout.h"

namespace jaxrnn::gpu {

struct Turn {
  int tile;
  uint32_t round;
};

// Port i leads to packet `index` in the boxes of block `peer + i * peer_step`.
struct Route {
  int peer, peer_step, index;
};

struct SharedBoxes {
  uint32_t shared;
  Layout layout;
  int packets;  // that come to one box in one round
  int blocks;
};

struct GlobalBoxes {
  Packet* first;
  int tiles, packets;  // in one box
  bool per_block;      // or else all blocks read the same boxes
  int rank;
  uint32_t zero;
};

// A wait that could never end would hang the GPU, so it traps instead. Polls are counted, because
// a clock runs on while the kernel is preempted. This many take well over ten seconds.
JAXRNN_DEVICE void count_poll(uint32_t& polls) {
  if (++polls == 1u << 30) __trap();
}

class SharedLink {
 public:
  using Address = uint32_t;

  JAXRNN_DEVICE explicit SharedLink(const SharedBoxes& boxes) : boxes_(boxes) {}

  JAXRNN_DEVICE Address inbox(int byte) const { return pinned(first_box() + byte); }
  JAXRNN_DEVICE uint32_t offset(Turn turn) const {
    return half(turn) + turn.tile * boxes_.layout.shared_box_packets() * kPacketBytes;
  }

  // Packets that nobody sends stay zero, so there is no harm in reading them.
  static JAXRNN_DEVICE void read_if(bool /*wanted*/, Packet& packet, Address address) { packet = load_shared<Packet>(address); }
  template <int N, class Places>
  static JAXRNN_DEVICE void settle(Packet (&)[N], uint32_t /*round*/, Places) {}
  static JAXRNN_DEVICE Packet payload(const Packet& packet) { return packet; }

 protected:
  JAXRNN_DEVICE uint32_t first_box() const { return boxes_.shared + boxes_.layout.boxes_at() * kPacketBytes; }
  JAXRNN_DEVICE uint32_t half(Turn turn) const { return turn.round % 2 * boxes_.layout.half_packets() * kPacketBytes; }

  const SharedBoxes boxes_;
};

template <Exchange kExchange, int kPorts>
class Link;

template <int kPorts>
class Link<Exchange::kBlock, kPorts> : public SharedLink {
 public:
  JAXRNN_DEVICE Link(const SharedBoxes& boxes, Route route) : SharedLink(boxes), port_(inbox(route.index * kPacketBytes)) {}

  JAXRNN_DEVICE void send_if(bool wanted, int /*port*/, Turn turn, const Packet& packet, int shift) const {
    if (wanted) store_shared(port_ + offset(turn) + shift * kPacketBytes, packet);
  }
  JAXRNN_DEVICE void flush() const { __syncthreads(); }
  JAXRNN_DEVICE void wait(Turn) const {}
  JAXRNN_DEVICE void close() const {}

 private:
  const Address port_;
};

// Stores go straight into the peer's shared memory, and a barrier for each box counts their bytes.
template <int kPorts>
class Link<Exchange::kCluster, kPorts> : public SharedLink {
 public:
  JAXRNN_DEVICE Link(const SharedBoxes& boxes, Route route) : SharedLink(boxes), barriers_(pinned(boxes.shared)) {
#pragma unroll
    for (int i = 0; i < kPorts; ++i) {
      const int peer = (route.peer + i * route.peer_step) % boxes.blocks;
      ports_[i] = pinned(address_in_peer(first_box() + route.index * kPacketBytes, peer));
      peer_barriers_[i] = pinned(address_in_peer(boxes.shared, peer));
    }
    // A team that is smaller than the largest leaves parts of its boxes unwritten, yet read.
    for (int i = threadIdx.x; i < boxes.layout.slab_at(); i += kThreads) store_shared(boxes.shared + i * kPacketBytes, Packet{});
    __syncthreads();
    if (threadIdx.x < 2 * boxes.layout.tiles) {
      const uint32_t barrier = barriers_ + barrier_offset({static_cast<int>(threadIdx.x / 2), threadIdx.x});
      barrier_init(barrier);
      barrier_expect(barrier, boxes.packets * kPacketBytes);
    }
    cluster_sync();
  }

  JAXRNN_DEVICE void send_if(bool wanted, int port, Turn turn, const Packet& packet, int shift) const {
    if (wanted) store_async(ports_[port] + offset(turn) + shift * kPacketBytes, packet, peer_barriers_[port] + barrier_offset(turn));
  }
#if VARIANT == 2
  JAXRNN_DEVICE void bulk(int port, Turn turn, uint32_t from, int bytes) const {
    bulk_copy(ports_[port] + offset(turn), from, bytes, peer_barriers_[port] + barrier_offset(turn));
  }
#endif
  JAXRNN_DEVICE void flush() const {}

  JAXRNN_DEVICE void wait(Turn turn) const {
    const uint32_t barrier = barriers_ + barrier_offset(turn);
    for (uint32_t polls = 0; !barrier_passed(barrier, turn.round / 2 % 2);) count_poll(polls);
    if (first_) barrier_expect(barrier, boxes_.packets * kPacketBytes);
  }

  JAXRNN_DEVICE void close() const { cluster_sync(); }

 private:
  JAXRNN_DEVICE uint32_t barrier_offset(Turn turn) const { return half(turn) + 8 * turn.tile; }

  const bool first_ = pinned(threadIdx.x) == 0;
  const uint32_t barriers_;
  uint32_t ports_[kPorts], peer_barriers_[kPorts];
};

// The boxes lie in L2, and the data is its own flag: a packet gives up its lowest bit to a tag that
// flips with each use of the box. So no value is reserved, NaN included, and nothing is cleared
// between rounds. The boxes start as zeros, and every round must write the same packets.
template <int kPorts>
class Link<Exchange::kGrid, kPorts> {
 public:
  using Address = const char*;

  JAXRNN_DEVICE Link(const GlobalBoxes& boxes, Route route)
      : boxes_(boxes),
        box_bytes_(boxes.packets * kPacketBytes),
        port_step_(route.peer_step * block_bytes()),
        port_(pinned(reinterpret_cast<char*>(boxes.first + route.index) + route.peer * block_bytes())) {}

  // From one block's boxes to the next block's.
  JAXRNN_DEVICE uint32_t block_bytes() const { return boxes_.per_block ? 2 * boxes_.tiles * box_bytes_ : 0; }
  JAXRNN_DEVICE Address inbox(int byte) const {
    return pinned(reinterpret_cast<char*>(boxes_.first) + (boxes_.rank * block_bytes() + static_cast<uint32_t>(byte)));
  }
  JAXRNN_DEVICE uint32_t offset(Turn turn) const { return (turn.tile * 2 + turn.round % 2) * box_bytes_; }

  JAXRNN_DEVICE void send_if(bool wanted, int port, Turn turn, Packet packet, int shift) const {
    packet.x = (packet.x & ~1u) | tag(turn.round);
    store_relaxed_if(wanted, port_ + (offset(turn) + port * port_step_) + shift * kPacketBytes, packet);
  }
  JAXRNN_DEVICE void flush() const {}
  JAXRNN_DEVICE void wait(Turn) const {}
  JAXRNN_DEVICE void close() const {}

  static JAXRNN_DEVICE void read_if(bool wanted, Packet& packet, Address address) { load_relaxed_if(wanted, packet, address); }

  // Reads again until all are of this round.
  template <int N, class Places>
  static JAXRNN_DEVICE void settle(Packet (&packets)[N], uint32_t round, Places places) {
    for (uint32_t polls = 0;; count_poll(polls)) {
      uint32_t stale = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) stale |= places.wanted(i) ? packets[i].x ^ tag(round) : 0;
      if (!__any_sync(kAllLanes, stale & 1)) break;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        read_if(places.wanted(i) & (packets[i].x ^ tag(round)), packets[i], places.at(i));
      }
    }
  }

  // y gets a new register too, from a zero that the assembler cannot see. An MMA needs x and y side
  // by side, and clearing the tag in place would put a waiting copy after every load.
  JAXRNN_DEVICE Packet payload(const Packet& packet) const {
    return {packet.x & ~1u, packet.y | boxes_.zero, packet.z, packet.w};
  }

 private:
  static JAXRNN_DEVICE uint32_t tag(uint32_t round) { return ~round / 2 % 2; }

  const GlobalBoxes boxes_;
  const uint32_t box_bytes_, port_step_;
  char* const port_;
};

// A list of packets to read: where each is, and whether it is wanted at all.
template <class At, class Wanted>
struct Places {
  At at;
  Wanted wanted;
};
template <class At, class Wanted>
JAXRNN_DEVICE Places<At, Wanted> places(At at, Wanted wanted) {
  return {at, wanted};
}

template <class AnyLink, int N, class Places>
JAXRNN_DEVICE void request(Packet (&packets)[N], Places places) {
#pragma unroll
  for (int i = 0; i < N; ++i) AnyLink::read_if(places.wanted(i), packets[i] = {}, places.at(i));
}

}  // namespace jaxrnn::gpu
