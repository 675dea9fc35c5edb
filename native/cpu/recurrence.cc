#include "cpu/recurrence.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <vector>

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
        reduced_(kept(r.translation_.kept)),
        // An odd number of lines, so that the rows fall in different cache sets.
        record_(round_up(reduced(kMostReduced * (p_.cell.segments() - 1)), kCacheLine) |
                kCacheLine),
        scratch_(size() * record_ + r.translation_.fixed * layout_.narrow),
        records_(scratch_.data()) {
    std::memset(records_, 0, size() * record_);
  }

  bool descending = false;  // see Product
  Helper* helper = nullptr;

  int64_t group() const { return group_; }
  int size() const { return static_cast<int>(rows_.size()); }
  int64_t steps() const { return rows_[0].length; }
  char* field(int row, int64_t offset) const { return records_ + row * record_ + offset; }
  int64_t record() const { return record_; }
  int64_t kept(int index) const { return layout_.kept + index * layout_.narrow; }
  int64_t reduced(int index) const { return reduced_ + index * size_of_acc(p_.dtype); }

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
    const auto of_record = [&](int64_t offset, bool shared = false) {
      return Address{field(0, offset), Address::kRow, record_, acc, shared};
    };
    switch (place.kind) {
      case Place::kInput:
        if (p_.features && place.a == 0)
          return of_record(layout_.blocks.back().field + place.b * state_bytes_);
        return of_sequence(a_.inputs[place.a], p_.program->inputs[place.a]);
      case Place::kOutput:
        return of_sequence(a_.outputs[place.a], p_.program->outputs[place.a]);
      case Place::kState:
        return of_record(layout_.state(place.a));
      case Place::kProduct: {
        const Block* block = layout_.blocks.data();
        while (block->first_gate + block->gates <= place.a) ++block;
        return of_record(block->field + (place.a - block->first_gate) * state_bytes_);
      }
      case Place::kReceived:
        return of_record(layout_.received(place.a));
      case Place::kKept:
        return of_record(kept(place.a));
      case Place::kReduced:
        return of_record(reduced(place.a), /*shared=*/true);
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
  int64_t reduced_, record_;
  Scratch scratch_;
  char* records_;
};

Recurrence::Recurrence(const Problem& p, const Arrays& a, const Kernels& kernels, int64_t threads)
    : p_(p),
      a_(a),
      translation_(translation_of(*p.program, p.dtype)),
      packing_(cpu_weights(p)),
      layout_(p),
      kernels_(kernels),
      tasks_per_group_(p.hidden > 0 ? cpu_tasks_per_group(p, threads) : 0),
      helped_(cpu_has_helpers(p, threads)),
      weights_(p_, a_, layout_, kernels, tasks_per_group_ > 1 || helped_) {
  for (int64_t i = 0; helped_ && i < tiles(); ++i) helpers_.emplace_back(kernels, p, layout_);
}

void Recurrence::multiply(const Tile& tile, int rows, const Block& of, int64_t in, int64_t out,
                          bool accumulate) const {
  const Matrix m = weights_.matrix(tile.group(), of);
  const int64_t size = size_of_acc(p_.dtype), stride = tile.record() / size;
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
                   accumulate || k > 0,
                   tile.descending};
  };
  if (packing_ == CpuWeights::kPacked) {
    const Product whole = product(weights_.packed(tile.group(), of), 0, depth, 0, columns);
    if (tile.helper) return tile.helper->multiply(whole, &of - layout_.blocks.data());
    return kernels_.multiply(whole, rows);
  }
  if (packing_ == CpuWeights::kInPlace && m.stride == m.columns) {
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

void Recurrence::multiply_input(const Tile& tile, int rows, const int64_t* positions) const {
  const int64_t bytes = p_.features * size_of(p_.dtype);
  for (int row = 0; row < rows; ++row) {
    std::memcpy(tile.field(row, layout_.x),
                at(a_.inputs[0], positions[row] / p_.directions * bytes), bytes);
  }
  const Block& block = layout_.blocks.back();
  multiply(tile, rows, block, layout_.x, block.field, false);
}

void Recurrence::multiply_forward(const Tile& tile, int rows, int product) const {
  int64_t operand = product ? tile.kept(0) : layout_.state(0);
  if (size_of(p_.dtype) < size_of_acc(p_.dtype)) {
    for (int row = 0; row < rows; ++row)
      kernels_.round(tile.field(row, operand), p_.hidden, tile.field(row, layout_.rounded));
    operand = layout_.rounded;
  }
  for (const Block& block : layout_.blocks) {
    if (block.product == product) multiply(tile, rows, block, operand, block.field, false);
  }
}

// The gradient is not rounded: float16 would lose one that has faded over many steps.
void Recurrence::multiply_backward(const Tile& tile, int rows, int product) const {
  for (const Block& block : layout_.blocks) {
    const bool adds = product == 0 || block.first_gate > p_.program->products[product].first_gate;
    if (block.product == product)
      multiply(tile, rows, block, block.field, layout_.received(product), adds);
  }
}

void Recurrence::reduce(const Tile& tile, int rows, int s) const {
  const Segment& segment = translation_.segments[s];
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < segment.reduced(); ++i) {
      kernels_.reduce(i < segment.sums, tile.field(row, tile.kept(i)), p_.hidden,
                      tile.field(row, tile.reduced(kMostReduced * s + i)));
    }
  }
}

void Recurrence::run_steps(Tile& tile) const {
  const auto locate = [&tile](const Place& place) { return tile.locate(place); };
  int64_t positions[kTaskRows + 1] = {};
  if (translation_.fixed)
    Interpreter(translation_.before, kernels_, p_, 1, locate).run(positions, 1);

  std::deque<Interpreter> cells;
  for (const Routine& routine : translation_.routines)
    cells.emplace_back(routine, kernels_, p_, tile.size(), locate);
  const bool forward = p_.cell.products && !p_.backward, backward = p_.cell.products && p_.backward;
  for (int64_t i = 0; i < tile.steps(); ++i) {
    const int64_t step = p_.backward ? tile.steps() - 1 - i : i;
    const int running = tile.running(step);
    tile.descending = i % 2;
    tile.find_positions(running, step, p_.backward ? step - 1 : step + 1, positions);
    if (p_.features) multiply_input(tile, running, positions);
    for (int phase = 0, s = 0; phase < p_.cell.phases(); ++phase, ++s) {
      if (forward) multiply_forward(tile, running, phase);
      for (; translation_.segments[s].reduced(); ++s) {
        cells[s].run(positions, running);
        reduce(tile, running, s);
      }
      cells[s].run(positions, running);
      if (backward) multiply_backward(tile, running, p_.program->product_in(phase));
    }
  }
}

void Recurrence::run(int64_t task) const {
  weights_.pack(task % tiles() / tasks_per_group_);
  if (task >= tiles()) return helpers_[task - tiles()].serve();
  Tile tile(*this, task);
  if (!helpers_.empty()) tile.helper = &helpers_[task];

  for (int i = 0; i < p_.cell.states; ++i) tile.read(a_.initial[i], layout_.state(i));
  if (tile.steps() > 0) run_steps(tile);
  if (tile.helper) tile.helper->dismiss();
  for (int i = 0; i < p_.cell.states; ++i) tile.write(a_.final[i], layout_.state(i));
  tile.write(a_.totals, layout_.totals, p_.cell.totals);
  for (size_t i = 0; i < p_.program->outputs.size(); ++i) {
    const Sequence& s = p_.program->outputs[i];
    tile.clear_padding(a_.outputs[i], s.width(p_.hidden) * s.item_bytes(p_.dtype));
  }
}

}  // namespace jaxrnn::cpu
