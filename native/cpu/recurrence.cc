#include "cpu/recurrence.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/flush_subnormals.h"
#include "cpu/memory.h"

namespace jaxrnn::cpu {

// The rows of one task. They take its records longest first, so those still running are a prefix.
class Recurrence::Tile {
 public:
  Tile(const Recurrence& r, const SharedArrays& a, int64_t task)
      : p_(r.p_),
        layout_(r.layout_),
        resets_(a.resets),
        group_(task / r.tasks_per_group_),
        state_bytes_(p_.hidden * size_of_acc(p_.dtype)),
        vectors_(at(a.vectors, group_ * p_.cell.vectors * state_bytes_)) {
    const int64_t part = task % r.tasks_per_group_;
    const int64_t first = p_.batch * part / r.tasks_per_group_;
    const int64_t end = p_.batch * (part + 1) / r.tasks_per_group_;
    rows_.reserve(end - first);
    for (int64_t b = first; b < end; ++b) {
      rows_.push_back({Row(p_, a.lengths, group_, b), group_ * p_.batch + b});
    }
    std::sort(rows_.begin(), rows_.end(),
              [](const Member& x, const Member& y) { return x.length > y.length; });
    records_ = r.records_ + (group_ * p_.batch + first) * layout_.record;
    std::memset(records_, 0, size() * layout_.record);
  }

  int64_t group() const { return group_; }
  int size() const { return static_cast<int>(rows_.size()); }
  int64_t steps() const { return rows_[0].length; }
  char* field(int row, int64_t offset) const { return records_ + row * layout_.record + offset; }

  int running(int64_t step) const {
    int count = size();
    while (rows_[count - 1].length <= step) --count;
    return count;
  }

  // The step of the last running row prefetches the first row's `next_step`.
  RowStep row_step(int row, int running, int64_t step, int64_t next_step) const {
    const int64_t upcoming =
        row + 1 < running ? rows_[row + 1].position(step)
                          : rows_[0].position(std::clamp<int64_t>(next_step, 0, steps() - 1));
    return {p_.hidden,
            p_.clip,
            vectors_,
            rows_[row].position(step),
            upcoming,
            field(row, layout_.h),
            field(row, layout_.c),
            field(row, layout_.product),
            field(row, layout_.vectors),
            layout_.narrow};
  }

  // Zeroes the state, or its gradient, in the rows that reset before `step`.
  void apply_resets(int running, int64_t step) const {
    if (!resets_) return;
    for (int row = 0; row < running; ++row) {
      if (!resets_[rows_[row].position(step)]) continue;
      std::memset(field(row, layout_.h), 0, layout_.product - layout_.h);
    }
  }

  // Copies an optional [V, D, B, H] array into a field.
  void read(const void* array, int64_t offset) const {
    for (int row = 0; array && row < size(); ++row) {
      std::memcpy(field(row, offset), at(array, rows_[row].index * state_bytes_), state_bytes_);
    }
  }

  // Copies `count` adjacent fields into an optional [V, D, B, count, H] array.
  void write(void* array, int64_t offset, int count = 1) const {
    for (int row = 0; array && row < size(); ++row) {
      for (int k = 0; k < count; ++k) {
        std::memcpy(at(array, (rows_[row].index * count + k) * state_bytes_),
                    field(row, offset + k * layout_.narrow), state_bytes_);
      }
    }
  }

  // Zeroes an optional sequence past each row's length. A position has `unit_bytes` for each unit.
  void clear_padding(void* sequence, int64_t unit_bytes) const {
    if (!sequence) return;
    const int64_t bytes = unit_bytes * p_.hidden;
    for (const Member& row : rows_) {
      for (int64_t step = row.length; step < p_.steps; ++step) {
        std::memset(at(sequence, row.position(step) * bytes), 0, bytes);
      }
    }
  }

 private:
  struct Member : Row {
    int64_t index;  // among the rows of all groups
  };

  const Problem& p_;
  const CpuLayout& layout_;
  const uint8_t* resets_;
  int64_t group_, state_bytes_;
  const void* vectors_;
  char* records_;
  std::vector<Member> rows_;
};

Recurrence::Recurrence(const Problem& p, const SharedArrays& a, const Kernels& kernels,
                       int64_t threads)
    : p_(p),
      weights_(cpu_weights(p)),
      layout_(p),
      kernels_(kernels),
      tasks_per_group_(p.hidden > 0 ? cpu_tasks_per_group(p, threads) : 0),
      recurrent_(a.recurrent),
      packed_(aligned(a.workspace, kCacheLine)),
      records_(packed_ + p.groups * layout_.packed) {
  for (int64_t group = 0; tasks_per_group_ > 1 && group < p.groups; ++group) pack(group);
}

void Recurrence::pack(int64_t group) const {
  if (weights_ != CpuWeights::kPacked || p_.steps == 0) return;
  const auto kernel = p_.backward ? kernels_.pack_transposed : kernels_.pack;
  kernel(recurrent(group), packed_ + group * layout_.packed);
}

Matrix Recurrence::recurrent(int64_t group) const {
  const int64_t wide = p_.cell.gates * p_.hidden;
  return {at(recurrent_, group * p_.hidden * wide * size_of(p_.dtype)), p_.hidden, wide, wide};
}

void Recurrence::multiply(const Tile& tile, int rows, int64_t in, int64_t out) const {
  const Matrix m = recurrent(tile.group());
  const int64_t size = size_of_acc(p_.dtype), stride = layout_.record / size;
  const int64_t depth = p_.backward ? m.columns : m.rows,
                columns = p_.backward ? m.rows : m.columns;
  const auto product = [&](const void* weights, int64_t k, int64_t deep, int64_t n, int64_t wide) {
    return Product{weights,
                   deep,
                   wide,
                   tile.field(0, in + k * size),
                   tile.field(0, out + n * size),
                   stride,
                   stride,
                   /*padded=*/true,
                   /*accumulate=*/p_.backward || k > 0};
  };
  if (weights_ == CpuWeights::kPacked) {
    const char* packed = packed_ + tile.group() * layout_.packed;
    return kernels_.multiply(product(packed, 0, depth, 0, columns), rows);
  }
  if (weights_ == CpuWeights::kInPlace) {
    return kernels_.multiply_unpacked(product(m.data, 0, depth, 0, columns), rows);
  }

  // Blocks that fit L2, and that run along the rows of the weights.
  constexpr int64_t kAlong = 512, kAcross = 64;
  const Scratch block(kAlong * kAcross * size);
  for (int64_t i = 0; i < m.rows; i += kAcross) {
    for (int64_t j = 0; j < m.columns; j += kAlong) {
      const Matrix part{at(m.data, (i * m.stride + j) * size_of(p_.dtype)),
                        std::min(kAcross, m.rows - i), std::min(kAlong, m.columns - j), m.stride};
      (p_.backward ? kernels_.pack_transposed : kernels_.pack)(part, block.data());
      kernels_.multiply(p_.backward ? product(block.data(), j, part.columns, i, part.rows)
                                    : product(block.data(), i, part.rows, j, part.columns),
                        rows);
    }
  }
}

void Recurrence::run(const ForwardArrays& a, int64_t task) const {
  const FlushSubnormals flush;
  const Tile tile(*this, a, task);
  if (tasks_per_group_ == 1) pack(tile.group());
  const int real = size_of(p_.dtype), acc = size_of_acc(p_.dtype);
  const bool rounds = real < acc;

  tile.read(a.h0, layout_.h);
  tile.read(a.c0, layout_.c);
  for (int64_t step = 0; step < tile.steps(); ++step) {
    const int running = tile.running(step);
    tile.apply_resets(running, step);
    for (int row = 0; rounds && row < running; ++row) {
      kernels_.round(tile.field(row, layout_.h), p_.hidden, tile.field(row, layout_.rounded));
    }
    multiply(tile, running, rounds ? layout_.rounded : layout_.h, layout_.product);
    for (int row = 0; row < running; ++row) {
      kernels_.forward(a, tile.row_step(row, running, step, step + 1));
    }
  }
  tile.write(a.h, layout_.h);
  tile.write(a.c, layout_.c);
  tile.clear_padding(a.y, real);
  tile.clear_padding(a.saved, real * p_.cell.gates);
  tile.clear_padding(a.extra, acc);
  tile.clear_padding(a.h_seen, real);
}

void Recurrence::run(const BackwardArrays& a, int64_t task) const {
  const FlushSubnormals flush;
  const Tile tile(*this, a, task);
  if (tasks_per_group_ == 1) pack(tile.group());

  tile.read(a.dh, layout_.h);
  tile.read(a.dc, layout_.c);
  for (int64_t step = tile.steps() - 1; step >= 0; --step) {
    const int running = tile.running(step);
    for (int row = 0; row < running; ++row) {
      kernels_.backward(a, tile.row_step(row, running, step, step - 1));
    }
    multiply(tile, running, layout_.product, layout_.h);
    tile.apply_resets(running, step);
  }
  tile.write(a.dh0, layout_.h);
  tile.write(a.dc0, layout_.c);
  tile.write(a.d_vectors, layout_.vectors, p_.cell.vectors);
  tile.clear_padding(a.d_gates, size_of(p_.dtype) * p_.cell.gates);
  tile.clear_padding(a.d_product, size_of(p_.dtype) * p_.cell.gates);
}

}  // namespace jaxrnn::cpu
