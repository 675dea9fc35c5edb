#include "cpu/helper.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

namespace jaxrnn::cpu {
namespace {

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Helper::Helper(const Kernels& kernels, const Problem& p, const CpuLayout& layout)
    : kernels_(kernels),
      size_(size_of_acc(p.dtype)),
      room_(p.cell.gates * layout.paneled),
      scratch_(2 * room_),
      shares_(layout.blocks.size()) {}

void Helper::multiply(const Product& p, int64_t block) {
  const int64_t end = ceil_div(p.columns, kernels_.panel_columns);
  if (!answered()) return kernels_.multiply_panels(p, 0, end);

  // The share shrinks by a notch after a late answer, and grows by one after a run of others.
  constexpr int kNotches = 32, kRun = 16;
  const int64_t notch = ceil_div(end, kNotches);
  Share& share = shares_[block];
  if (share.panels < 0) share.panels = end * 3 / 8;
  if (++share.run > kRun) share = {std::min(share.panels + notch, end * 3 / 4), 0};
  if (share.panels == 0) return kernels_.multiply_panels(p, 0, end);

  int64_t next = end - share.panels;
  const auto copy_rest = [&](void* to, const void* from) {
    const int64_t panel = kernels_.panel_columns * size_;
    std::memcpy(at(to, next * panel), at(from, next * panel), (end - next) * panel);
  };
  char *in = scratch_.data(), *out = in + room_;
  std::memcpy(in, p.in, p.depth * size_);
  if (p.accumulate) copy_rest(out, p.out);
  offer_ = p, offer_.in = in, offer_.out = out, first_ = next, end_ = end;
  offered_.store(++offers_, std::memory_order_release);

  kernels_.multiply_panels(p, 0, next);
  if (!answered()) share = {std::max<int64_t>(share.panels - notch, 0), 0};
  while (next < end) {
    if (answered()) return copy_rest(p.out, out);
    const int64_t first = next;
    next = std::min(first + 2 * notch, end);
    kernels_.multiply_panels(p, first, next);
  }
}

void Helper::serve() {
  answered_.store(0, std::memory_order_release);
  for (int64_t offer = 0; (offer = next_offer(offer)) != kDismissed;) {
    for (int64_t i = 0; i < offer_.depth * size_; i += kCacheLine)
      __builtin_prefetch(at(offer_.in, i));
    kernels_.multiply_panels(offer_, first_, end_);
    answered_.store(offer, std::memory_order_release);
  }
}

// A silent leader may be waiting for this very core. Sleeping would free it too, but then the call
// would end only once this thread had been woken again.
int64_t Helper::next_offer(int64_t last) const {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kSpin{20}, kPatience{2000};
  constexpr int kLooks = 64;  // between two readings of the clock
  for (const Clock::time_point start = Clock::now();;) {
    for (int i = 0; i < kLooks; ++i, relax()) {
      const int64_t offer = offered_.load(std::memory_order_acquire);
      if (offer != last) return offer;
    }
    const Clock::duration idle = Clock::now() - start;
    if (idle > kPatience) return kDismissed;
    if (idle > kSpin) std::this_thread::yield();
  }
}

}  // namespace jaxrnn::cpu
