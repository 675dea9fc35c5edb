#include "cpu/recurrence.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/flush_subnormals.h"
#include "cpu/interpreter.h"
#include "cpu/memory.h"
#include "program/program.h"

namespace jaxrnn::cpu {

// The rows of one task. They take its records longest first, so those still running are a prefix.
class Recurrence::Tile {
 public:
  Tile(const Recurrence& r, int64_t task)
      : p_(r.p_),
        a_(r.a_),
        layout_(r.layout_),
        group_(task / r.tasks_per_group_),
        state_bytes_(p_.hidden * size_of_acc(p_.dtype)),
        rows_(members(task % r.tasks_per_group_, r.tasks_per_group_)),
        scratch_(size() * layout_.record + r.translation_.fixed * layout_.narrow),
        records_(scratch_.data()) {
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

  // The positions of the running rows, and then that of the first row at `next_step`.
  void find_positions(int running, int64_t step, int64_t next_step, int64_t* positions) const {
    for (int row = 0; row < running; ++row) positions[row] = rows_[row].position(step);
    positions[running] = rows_[0].position(std::clamp<int64_t>(next_step, 0, steps() - 1));
  }

  Address locate(const Place& place) const {
    const int64_t acc = size_of_acc(p_.dtype);
    const auto of_sequence = [&](const void* array, const Sequence& s) {
      const int64_t item = s.item_bytes(p_.dtype);
      return Address{at(const_cast<void*>(array), place.b * p_.hidden * item), Address::kPosition,
                     s.width(p_.hidden) * item, item, /*shared=*/s.blocks == 0};
    };
    const auto of_record = [&](int64_t offset) {
      return Address{field(0, offset), Address::kRow, layout_.record, acc};
    };
    switch (place.kind) {
      case Place::kInput:
        return of_sequence(a_.inputs[place.a], p_.program->inputs[place.a]);
      case Place::kOutput:
        return of_sequence(a_.outputs[place.a], p_.program->outputs[place.a]);
      case Place::kState:
        return of_record(layout_.state(place.a));
      case Place::kProduct:
        return of_record(layout_.product + place.a * state_bytes_);
      case Place::kTotal:
        return of_record(layout_.totals + place.a * layout_.narrow);
      case Place::kVector: {
        const int64_t vector = group_ * p_.cell.vectors + place.a;
        return {at(const_cast<void*>(a_.vectors), vector * state_bytes_), Address::kRow, 0, acc};
      }
      default:  // the fixed values follow the records
        return {field(size(), place.a * layout_.narrow), Address::kRow, 0, acc};
    }
  }

  // Copies an optional [V, D, B, H] array into a field.
  void read(const void* array, int64_t offset) const {
    for (int row = 0; array && row < size(); ++row) {
      std::memcpy(field(row, offset), at(array, rows_[row].index * state_bytes_), state_bytes_);
    }
  }

  // Copies `count` adjacent fields into a [V, D, B, count, H] array.
  void write(void* array, int64_t offset, int count = 1) const {
    for (int row = 0; row < size(); ++row) {
      for (int k = 0; k < count; ++k) {
        std::memcpy(at(array, (rows_[row].index * count + k) * state_bytes_),
                    field(row, offset + k * layout_.narrow), state_bytes_);
      }
    }
  }

  // Zeroes a sequence past each row's length. A position has that many bytes.
  void clear_padding(void* sequence, int64_t bytes) const {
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

  std::vector<Member> members(int64_t part, int64_t parts) const {
    const int64_t first = p_.batch * part / parts, end = p_.batch * (part + 1) / parts;
    std::vector<Member> rows;
    rows.reserve(end - first);
    for (int64_t b = first; b < end; ++b) {
      rows.push_back({Row(p_, a_.lengths, group_, b), group_ * p_.batch + b});
    }
    const auto longer = [](const Member& x, const Member& y) { return x.length > y.length; };
    if (a_.lengths) std::sort(rows.begin(), rows.end(), longer);
    return rows;
  }

  const Problem& p_;
  const Arrays& a_;
  const CpuLayout& layout_;
  int64_t group_, state_bytes_;
  std::vector<Member> rows_;
  Scratch scratch_;
  char* records_;
};

Recurrence::Recurrence(const Problem& p, const Arrays& a, const Kernels& kernels, int64_t threads)
    : p_(p),
      a_(a),
      translation_(translation_of(*p.program, p.dtype)),
      weights_(cpu_weights(p)),
      layout_(p),
      kernels_(kernels),
      tasks_per_group_(p.hidden > 0 ? cpu_tasks_per_group(p, threads) : 0),
      packed_(aligned(a.workspace, kCacheLine)) {
  for (int64_t group = 0; tasks_per_group_ > 1 && group < p.groups; ++group) pack(group);
}

void Recurrence::pack(int64_t group) const {
  if (weights_ != CpuWeights::kPacked || p_.steps == 0) return;
  const auto kernel = p_.backward ? kernels_.pack_transposed : kernels_.pack;
  kernel(recurrent(group), packed_ + group * layout_.packed);
}

Matrix Recurrence::recurrent(int64_t group) const {
  const int64_t wide = p_.cell.gates * p_.hidden;
  return {at(a_.recurrent, group * p_.hidden * wide * size_of(p_.dtype)), p_.hidden, wide, wide};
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

void Recurrence::run_steps(const Tile& tile) const {
  const auto locate = [&tile](const Place& place) { return tile.locate(place); };
  int64_t positions[kTaskRows + 1] = {};
  if (translation_.fixed)
    Interpreter(translation_.before, kernels_, p_, 1, locate).run(positions, 1);

  Interpreter cell(translation_.step, kernels_, p_, tile.size(), locate);
  const bool rounds = size_of(p_.dtype) < size_of_acc(p_.dtype);
  for (int64_t i = 0; i < tile.steps(); ++i) {
    const int64_t step = p_.backward ? tile.steps() - 1 - i : i;
    const int running = tile.running(step);
    tile.find_positions(running, step, p_.backward ? step - 1 : step + 1, positions);
    if (p_.backward) {
      cell.run(positions, running);
      // The gradient is not rounded: float16 would lose one that has faded over many steps.
      multiply(tile, running, layout_.product, layout_.state(0));
    } else {
      for (int row = 0; rounds && row < running; ++row) {
        kernels_.round(tile.field(row, layout_.state(0)), p_.hidden,
                       tile.field(row, layout_.rounded));
      }
      multiply(tile, running, rounds ? layout_.rounded : layout_.state(0), layout_.product);
      cell.run(positions, running);
    }
  }
}

void Recurrence::run(int64_t task) const {
  const FlushSubnormals flush;
  const Tile tile(*this, task);
  if (tasks_per_group_ == 1) pack(tile.group());

  for (int i = 0; i < p_.cell.states; ++i) tile.read(a_.initial[i], layout_.state(i));
  if (tile.steps() > 0) run_steps(tile);
  for (int i = 0; i < p_.cell.states; ++i) tile.write(a_.final[i], layout_.state(i));
  tile.write(a_.totals, layout_.totals, p_.cell.totals);
  for (size_t i = 0; i < p_.program->outputs.size(); ++i) {
    const Sequence& s = p_.program->outputs[i];
    tile.clear_padding(a_.outputs[i], s.width(p_.hidden) * s.item_bytes(p_.dtype));
  }
}

}  // namespace jaxrnn::cpu
