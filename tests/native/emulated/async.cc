#include "emulated/async.h"

#include <deque>
#include <map>
#include <utility>
#include <vector>

namespace emulation {
namespace {

constexpr int kPeerShift =
    24;  // an address in a cluster has its block's rank, plus one, above this

// An mbarrier, in its eight bytes of shared memory.
struct Barrier {
  uint16_t arrivals : 15, parity : 1;
  int16_t missing_arrivals;
  int32_t missing_bytes;

  void count(int arrived, int bytes) {
    missing_arrivals -= arrived;
    missing_bytes -= bytes;
    if (missing_arrivals < 0) fail("too many arrivals at an mbarrier, or it was never initialised");
    if (missing_arrivals || missing_bytes) return;
    missing_arrivals = arrivals;
    parity ^= 1;
    announce(this);
  }
};

struct Copy {
  char* to;
  size_t bytes;
  uint4 data;

  void land() const { std::memcpy(to, &data, bytes); }
};

// What each thread has copied and not yet waited for, in groups.
struct Copies {
  std::vector<Copy> open;
  std::deque<std::vector<Copy>> ended;
};
std::map<std::pair<unsigned, unsigned>, Copies> copies;

Copies& own_copies() { return copies[{blockIdx.x, threadIdx.x}]; }

}  // namespace

char* shared_at(uint32_t address, size_t bytes, size_t alignment) {
  const uint32_t peer = address >> kPeerShift;
  const uint32_t offset = address % (1 << kPeerShift) - kFirstSharedAddress;
  if (offset + bytes > shared_bytes()) fail("an access to shared memory is out of bounds");
  if (offset % alignment) fail("an access to shared memory is misaligned");
  return (peer ? shared_of(peer - 1) : own_shared) + offset;
}

uint32_t address_in_peer(uint32_t address, int peer) { return (peer + 1) << kPeerShift | address; }

void barrier_init(uint32_t barrier, int arrivals) {
  shared_at<Barrier>(barrier) = {static_cast<uint16_t>(arrivals), 0, static_cast<int16_t>(arrivals),
                                 0};
}

void barrier_arrive(uint32_t barrier) { barrier_expect(barrier, 0); }

void barrier_expect(uint32_t barrier, int bytes) {
  shared_at<Barrier>(barrier).count(1, -bytes);
  give_way();
}

// By the time that a sleeper runs, the barrier may be two phases on. It then waits for ever.
bool barrier_passed(uint32_t address, uint32_t parity) {
  const Barrier& barrier = shared_at<Barrier>(address);
  if (barrier.parity == parity) sleep_on(&barrier);
  return barrier.parity != parity;
}

void store_async(uint32_t address, const uint4& packet, uint32_t barrier) {
  if (!(address >> kPeerShift) || address >> kPeerShift != barrier >> kPeerShift)
    fail("st.async needs its data and its barrier in one block of a cluster");
  later([&to = shared_at<uint4>(address), packet, &counter = shared_at<Barrier>(barrier),
         sender = own_shared] {
    if (owner_has_left(&to) || owner_has_left(sender))
      fail("a block left before st.async was over");
    to = packet;
    counter.count(0, sizeof packet);
  });
  give_way();
}

// It reads its source at the first or the last moment. Until it is over, its target holds NaN.
void copy_bulk(uint32_t address, const void* pointer, int bytes, uint32_t barrier) {
  exchange("a bulk copy", nullptr, 0);
  if (lane_index() != 0) return;
  if ((bytes | reinterpret_cast<uintptr_t>(pointer)) % 16) fail("a bulk copy is misaligned");
  char* to = shared_at(address, bytes, 16);
  const auto* from = static_cast<const char*>(pointer);
  std::memset(to, 0xff, bytes);
  later([=, early = std::vector(from, from + bytes), &counter = shared_at<Barrier>(barrier)] {
    std::memcpy(to, flip_coin() ? early.data() : from, bytes);
    counter.count(0, bytes);
  });
  barrier_expect(barrier, bytes);
}

// It lands at once, or when the thread waits for it.
void copy_async(uint32_t address, const void* data, size_t bytes) {
  Copy copy{shared_at(address, bytes, bytes), bytes, {}};
  std::memcpy(&copy.data, data, bytes);
  if (flip_coin()) {
    copy.land();
  } else {
    own_copies().open.push_back(copy);
  }
}

void end_copy_group() {
  Copies& own = own_copies();
  own.ended.push_back(std::exchange(own.open, {}));
}

void await_copy_groups(size_t pending) {
  for (auto& ended = own_copies().ended; ended.size() > pending; ended.pop_front()) {
    for (const Copy& copy : ended.front()) copy.land();
  }
}

void await_copies() {
  end_copy_group();
  await_copy_groups(0);
}

}  // namespace emulation
