#include "cpu/weights.h"

#include <algorithm>
#include <utility>

#include "cpu/memory.h"
#include "program/program.h"

namespace jaxrnn::cpu {

Weights::Weights(const Problem& p, const Arrays& arrays, const CpuLayout& layout,
                 const Kernels& kernels, bool shared)
    : p_(p), a_(arrays), layout_(layout), kernels_(kernels) {
  int64_t slabs = 0;
  if (shared) for_each_slab([&](const Block&, int64_t) { ++slabs; });
  claims_ = std::vector<Claim>(p.groups * slabs);
}

Matrix Weights::matrix(int64_t group, const Block& block) const {
  if (block.product == CpuLayout::kInput) {
    const int64_t columns = block.gates * p_.hidden, stride = p_.directions * columns;
    const int64_t first =
        group / p_.directions * p_.features * stride + group % p_.directions * columns;
    return {at(a_.input_weights, first * size_of(p_.dtype)), p_.features, columns, stride};
  }
  const ProductShape& shape = p_.program->products[block.product];
  const int64_t rows = shape.rows(p_.hidden), units = shape.units(p_.hidden),
                stride = shape.columns(p_.hidden);
  const int64_t first = group * rows * stride + (block.first_gate - shape.first_gate) * units;
  return {at(a_.recurrent[block.product], first * size_of(p_.dtype)), rows, block.gates * units,
          stride};
}

char* Weights::packed(int64_t group, const Block& block) const {
  return aligned(a_.workspace, kCacheLine) + group * layout_.packed + block.packed;
}

// A task first packs the slabs that no other holds, and then waits for the rest. Their holders are
// running and wait for nothing, so this ends however few threads there are.
void Weights::pack(int64_t group) const {
  if (claims_.empty())
    return for_each_slab([&](const Block& block, int64_t k) { pack_slab(group, block, k); });
  for (const bool waits : {false, true}) {
    Claim* claim = &claims_[claims_.size() / p_.groups * group];
    for_each_slab([&](const Block& block, int64_t k) {
      std::unique_lock lock(claim->mutex, std::try_to_lock);
      if (waits && !lock) lock.lock();
      if (lock && !std::exchange(claim->packed, true)) pack_slab(group, block, k);
      ++claim;
    });
  }
}

template <class Visit>
void Weights::for_each_slab(Visit visit) const {
  if (layout_.packed == 0 || p_.steps == 0) return;
  for (const Block& block : layout_.blocks) {
    const Matrix m = matrix(0, block);
    for (int64_t k = 0; k < (p_.backward ? m.columns : m.rows); k += kernels_.slab_depth)
      visit(block, k);
  }
}

void Weights::pack_slab(int64_t group, const Block& block, int64_t k) const {
  Matrix m = matrix(group, block);
  m.data = at(m.data, k * (p_.backward ? 1 : m.stride) * size_of(p_.dtype));
  int64_t& depth = p_.backward ? m.columns : m.rows;
  depth = std::min(kernels_.slab_depth, depth - k);
  const int64_t columns = round_up(p_.backward ? m.rows : m.columns, kernels_.panel_columns);
  char* slab = packed(group, block) + k * columns * size_of_acc(p_.dtype);
  (p_.backward ? kernels_.pack_transposed : kernels_.pack)(m, slab);
}

}  // namespace jaxrnn::cpu
