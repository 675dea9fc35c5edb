// Compile this without sanitizers, which cannot follow the jumps between stacks.
#include "emulated/machine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <random>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace emulation {
namespace {

using Context = void* [5];  // as __builtin_setjmp wants it; swapcontext makes two system calls

struct Warp;

struct Thread {
  Context context;
  Warp* warp;
  unsigned lane;
  const char* waits_for;
  std::vector<std::pair<const void*, size_t>> seen;  // addresses, and a hash of what was there
};

struct Barrier {
  unsigned threads = 0;
  std::vector<Warp*> waiting;
};

struct Block {
  unsigned index, alive;
  std::vector<char> shared;
  std::array<Barrier, 16> barriers;
};

struct Warp {
  Block* block;
  unsigned index;
  Thread* threads[kMostLanes];
  uint64_t ready;
  bool scheduled;
  const char* instruction;
  unsigned arrived, exchanges;
  Offer offers[2][kMostLanes];  // a lane can be one exchange ahead of the last
};

std::mt19937 random_bits;
std::function<void()> kernel;
std::deque<Thread> pool;
std::vector<Block> blocks;
Barrier all_blocks;
std::unordered_map<const void*, std::vector<Thread*>> sleepers;

double now;
std::multimap<double, std::function<void()>> agenda;
Context scheduler;
Thread* running;
unsigned alive;
bool progress;

// A caller must not learn what these do, or it would conclude that they change nothing.
__attribute__((noipa)) void jump(Context to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void transfer(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void suspend(const char* waits_for) {
  running->waits_for = waits_for;
  transfer(running->context, scheduler);
}

void serve() {
  for (;; suspend(nullptr)) {
    if (!running->warp) continue;
    kernel();
    --alive;
    --running->warp->block->alive;
    progress = true;
  }
}

// Threads are kept for later launches, each suspended in `serve`.
__attribute__((noipa)) void add_thread() {
  constexpr size_t kStackBytes = 64 << 10;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start.uc_stack.ss_sp == MAP_FAILED) fail("no memory for another stack");
  start.uc_stack.ss_size = kStackBytes - pool.size() % 64 * 320;  // spreads them over the cache
  makecontext(&start, serve, 0);
  running = &pool.emplace_back();
  if (__builtin_setjmp(scheduler)) return;
  setcontext(&start);
  fail("a thread could not start");
}

uint64_t all_lanes() { return ~0ul >> (kMostLanes - lanes); }

void wake(Warp& warp, uint64_t woken);

void take_turn(Warp& warp) {
  blockIdx = warp.block->index;
  own_shared = warp.block->shared.data();
  do {
    const unsigned first = random_bits(), stride = random_bits() | 1;
    for (unsigned i = 0; i < lanes; ++i) {
      const unsigned lane = (first + i * stride) % lanes;
      if (!(warp.ready >> lane & 1)) continue;
      warp.ready ^= 1ul << lane;
      running = warp.threads[lane];
      threadIdx = warp.index * lanes + lane;
      transfer(scheduler, running->context);
    }
  } while (warp.ready && random_bits() % 4);
  warp.scheduled = false;
  if (warp.ready) wake(warp, 0);
}

void wake(Warp& warp, uint64_t woken) {
  warp.ready |= woken;
  if (!std::exchange(warp.scheduled, true)) later([&warp] { take_turn(warp); });
}

void wake(const std::vector<Thread*>& threads) {
  for (const Thread* thread : threads) wake(*thread->warp, 1ul << thread->lane);
}

// True for the last lane to come.
bool arrive(const char* instruction) {
  Warp& warp = *running->warp;
  if (warp.arrived && instruction != warp.instruction &&
      std::string_view(instruction) != warp.instruction)
    fail("the lanes of a warp wait at different instructions");
  warp.instruction = instruction;
  warp.arrived = (warp.arrived + 1) % lanes;
  return warp.arrived == 0;
}

void wait_at(Barrier& barrier, unsigned threads, const char* instruction) {
  running->seen.clear();
  progress = true;
  if (arrive(instruction)) {
    if (threads % lanes || (!barrier.waiting.empty() && barrier.threads != threads))
      fail("the warps at a barrier disagree on how many threads it takes");
    barrier.threads = threads;
    barrier.waiting.push_back(running->warp);
    if (barrier.waiting.size() * lanes == threads) {
      for (Warp* warp : std::exchange(barrier.waiting, {})) wake(*warp, all_lanes());
    }
  }
  suspend(instruction);
}

[[noreturn]] void report_deadlock(const std::vector<Warp>& warps) {
  for (const Warp& warp : warps) {
    if (const char* reason = warp.threads[0]->waits_for)
      std::printf("block %u, warp %u waits for %s\n", warp.block->index, warp.index, reason);
  }
  fail("deadlock");
}

void run_together(const Grid& grid, unsigned first_block) {
  blocks.clear();
  for (unsigned i = 0; i < grid.at_once; ++i)
    blocks.push_back({first_block + i, grid.threads, std::vector<char>(grid.shared_bytes, -1), {}});
  alive = grid.at_once * grid.threads;
  while (pool.size() < alive) add_thread();

  now = 0;
  std::vector<Warp> warps(alive / lanes);
  for (unsigned i = 0; i < alive; ++i) {
    Warp& warp = warps[i / lanes];
    warp.block = &blocks[i / grid.threads];
    warp.index = i % grid.threads / lanes;
    Thread& thread = *(warp.threads[i % lanes] = &pool[i]);
    thread.warp = &warp;
    thread.lane = i % lanes;
    thread.seen.clear();
    wake(warp, 1ul << thread.lane);
  }

  // A poll over many words may sleep on each of them before it ends.
  constexpr int kMostIdleRounds = 256;
  for (int idle_rounds = 0; alive;) {
    for (progress = false; !agenda.empty();) {
      const auto next = agenda.extract(agenda.begin());
      now = next.key();
      next.mapped()();
    }
    idle_rounds = progress ? 0 : idle_rounds + 1;
    if (idle_rounds > kMostIdleRounds) report_deadlock(warps);
    // A load that only looked like a poll gets its answer now.
    for (const auto& [address, threads] : std::exchange(sleepers, {})) wake(threads);
  }
}

}  // namespace

void run(const Grid& grid, std::function<void()> body) {
  lanes = grid.lanes;
  if (!grid.blocks || grid.blocks % grid.at_once || grid.threads % lanes || grid.threads > 1024)
    fail("a launch of that shape is not valid");
  kernel = std::move(body);
  gridDim = grid.blocks;
  blockDim = grid.threads;
  for (unsigned first = 0; first < grid.blocks; first += grid.at_once) run_together(grid, first);
}

void fail(const char* why) {
  std::printf("block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, why);
  std::fflush(stdout);
  std::abort();
}

bool flip_coin() { return random_bits() % 2; }

char* shared_of(unsigned nth) {
  if (nth >= blocks.size()) fail("there is no such block in the cluster");
  return blocks[nth].shared.data();
}

unsigned shared_bytes() { return blocks[0].shared.size(); }

bool owner_has_left(const void* shared) {
  return std::any_of(blocks.begin(), blocks.end(), [&](const Block& block) {
    return !block.alive && &block.shared.front() <= shared && shared <= &block.shared.back();
  });
}

void wait_at_barrier(unsigned id, unsigned threads) {
  wait_at(running->warp->block->barriers.at(id), threads, "a barrier");
}

void wait_for_all_blocks() { wait_at(all_blocks, blocks.size() * blockDim.x, "the cluster"); }

void later(std::function<void()> action) {
  const double chance = std::uniform_real_distribution(1e-4, 1.0)(random_bits);
  agenda.emplace(now + 1 / (chance * chance * chance), std::move(action));
}

void give_way() {
  running->seen.clear();
  running->warp->ready |= 1ul << running->lane;
  suspend("its turn");
}

void sleep_on(const void* address) {
  sleepers[address].push_back(running);
  suspend("a change in memory");
}

void announce(const void* address) {
  progress = true;
  if (const auto found = sleepers.extract(address)) wake(found.mapped());
}

void look_at(const void* address, size_t bytes) {
  const auto contents = [&] {
    return std::pair(address,
                     std::hash<std::string_view>()({static_cast<const char*>(address), bytes}));
  };
  auto& seen = running->seen;
  if (std::count(seen.begin(), seen.end(), contents())) return sleep_on(address);
  seen.push_back(contents());
}

const Offer* exchange(const char* instruction, const void* mine, size_t bytes, bool in_poll) {
  Warp& warp = *running->warp;
  Offer* offers = warp.offers[warp.exchanges % 2];
  if (bytes) std::memcpy(&offers[running->lane], mine, bytes);
  if (!in_poll) running->seen.clear();
  if (arrive(instruction)) {
    ++warp.exchanges;
    warp.ready = all_lanes();
  }
  suspend(instruction);
  return offers;
}

}  // namespace emulation
