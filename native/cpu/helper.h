// A second thread for the products of one row, which wait for the cache rather than for arithmetic.
//
// The row's own task, the *leader*, never waits for its helper. It offers the last panels of each
// product, computes the first, and goes on into the offered ones until the answer is there. So a
// helper that starts late, loses its core or never runs changes nothing but the time.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "plan/cpu_plan.h"

namespace jaxrnn::cpu {

class Helper {
 public:
  Helper(const Kernels& kernels, const Problem& p, const CpuLayout& layout);

  // For the leader. `block` is the index in the layout of these packed weights.
  void multiply(const Product& product, int64_t block);
  void dismiss() { offered_.store(kDismissed, std::memory_order_relaxed); }

  // For the helper: returns when it is dismissed, or has had no offer for a while.
  void serve();

 private:
  // How many of a block's panels are offered. It follows the speeds of the two threads.
  struct Share {
    int64_t panels = -1;
    int run = 0;  // of products since it changed
  };

  static constexpr int64_t kApart = 2 * kCacheLine;  // processors fetch lines in pairs
  static constexpr int64_t kAbsent = -1, kDismissed = -2;

  bool answered() const { return answered_.load(std::memory_order_acquire) == offers_; }
  int64_t next_offer(int64_t last) const;

  const Kernels& kernels_;
  const int64_t size_, room_;  // bytes of a value, and of an operand or a result
  const Scratch scratch_;

  // Offers are numbered from 1. The helper owns the offer and the scratch until it has answered.
  alignas(kApart) std::atomic<int64_t> offered_{0};
  Product offer_;
  int64_t first_, end_;
  alignas(kApart) std::atomic<int64_t> answered_{kAbsent};
  alignas(kApart) int64_t offers_ = 0;  // the leader's own count
  std::vector<Share> shares_;
};

}  // namespace jaxrnn::cpu
