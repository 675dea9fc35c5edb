// A loop's weights: where the caller holds them, and their packed copy in the workspace.
#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "cpu/kernels.h"
#include "plan/cpu_plan.h"

namespace jaxrnn::cpu {

class Weights {
 public:
  using Block = CpuLayout::Block;

  // It refers to its arguments. `shared` says that several tasks will pack the same group.
  Weights(const Problem& p, const Arrays& arrays, const CpuLayout& layout, const Kernels& kernels,
          bool shared);

  Matrix matrix(int64_t group, const Block& block) const;
  char* packed(int64_t group, const Block& block) const;

  // Returns when the group is packed, if the plan packs it. Callers share the work.
  void pack(int64_t group) const;

 private:
  struct Claim {
    std::mutex mutex;
    bool packed = false;
  };

  // Calls `visit(block, k)` for each slab of a group, where k is its first row in the product.
  template <class Visit>
  void for_each_slab(Visit visit) const;
  void pack_slab(int64_t group, const Block& block, int64_t k) const;

  const Problem& p_;
  const Arrays& a_;
  const CpuLayout& layout_;
  const Kernels& kernels_;
  mutable std::vector<Claim> claims_;  // if they are shared: one for each slab of each group
};

}  // namespace jaxrnn::cpu
