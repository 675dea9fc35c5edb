// A random call of the recurrence for any back end, and what the float64 loop makes of it.
#pragma once

#include <map>
#include <string>
#include <tuple>

#include "array.h"
#include "reference.h"

namespace jaxrnn {

using reference::Number;
using reference::Numbers;

struct Shape {
  int sets, directions, batch, steps, hidden;
  bool time_major, reverse;
  bool ragged;    // with lengths and resets
  bool stateful;  // with the optional states and cotangents
};

using Results = std::map<std::string, Array>;
using Expected = std::map<std::string, std::vector<double>>;

class Case {
 public:
  Case(const CellInfo& cell, Dtype real, const Shape& s)
      : s_(s),
        p_{cell,     real,         false,        true,      s.sets * s.directions, s.batch, s.steps,
           s.hidden, s.directions, s.time_major, s.reverse, /*clip=*/0.6},
        acc_(real == Dtype::kFloat64 ? real : Dtype::kFloat32),
        state_(p_.groups * s.batch * s.hidden),
        sequence_(state_ * s.steps),
        gates_(real, sequence_ * cell.gates, 1.5, random_),
        recurrent_(real, p_.groups * s.hidden * cell.gates * s.hidden, 1 / std::sqrt(s.hidden),
                   random_),
        vectors_(acc_, p_.groups * cell.vectors * s.hidden, 0.5, random_),
        h0_(acc_, s.stateful * state_, 1, random_),
        c0_(acc_, s.stateful * cell.has_c * state_, 1, random_),
        dy_(real, s.stateful * sequence_, 1, random_),
        dh_(acc_, state_, 1, random_),
        dc_(acc_, s.stateful * cell.has_c * state_, 1, random_) {
    if (!s.ragged) return;
    for (int i = 0; i < s.sets * s.batch; ++i) lengths_.push_back(random_() % (s.steps + 4) - 1);
    for (int i = 0; i < sequence_ / s.hidden; ++i) resets_.push_back(random_() % 4 == 0);
    for (int group = 0; group < p_.groups; ++group) {
      for (int row = 0; row < s.batch; ++row) {
        for (int t = length(group, row); t < s.steps; ++t) {
          gates_.poison(position(group, row, t) * cell.gates * s.hidden, cell.gates * s.hidden);
          dy_.poison(position(group, row, t) * s.hidden, s.hidden);
        }
      }
    }
  }

  // Calls `pass(problem, arrays)` forward and then backward; it supplies the workspace.
  // `in_place` shares one buffer between the gates, `saved` and `d_gates`.
  template <class Pass>
  Results run(Pass pass, bool in_place) {
    const CellInfo& cell = p_.cell;
    Results out;
    const auto result = [&](const char* name, Dtype dtype, int64_t size) {
      return out.emplace(name, Array(dtype, size)).first->second.data();
    };
    Array saved(p_.dtype, sequence_ * cell.gates), extra(acc_, sequence_ * cell.has_extra);
    if (in_place) saved = gates_;
    const SharedArrays shared{recurrent_.data(), vectors_.data(), lengths_.data(), resets_.data(),
                              nullptr};
    const ForwardArrays forward{shared,
                                in_place ? saved.data() : gates_.data(),
                                h0_.data(),
                                c0_.data(),
                                result("y", p_.dtype, sequence_),
                                result("h", acc_, state_),
                                result("c", acc_, state_ * cell.has_c),
                                saved.data(),
                                extra.data(),
                                result("h_seen", p_.dtype, sequence_)};
    pass(problem(false), forward);
    void* d_gates = result("d_gates", p_.dtype, sequence_ * cell.gates);
    pass(problem(true),
         BackwardArrays{shared, saved.data(), extra.data(), forward.h_seen, dy_.data(), dh_.data(),
                        dc_.data(), in_place ? saved.data() : d_gates,
                        result("d_product", p_.dtype, sequence_ * cell.gates * cell.split_gradient),
                        result("d_vectors", acc_, state_ * cell.vectors),
                        result("dh0", acc_, state_), result("dc0", acc_, state_ * cell.has_c)});
    if (in_place) out.at("d_gates") = saved;
    return out;
  }

  Expected expected() const {
    Expected out;
    out["y"] = out["h_seen"] = std::vector<double>(sequence_);
    out["d_gates"] = out["d_product"] = std::vector<double>(sequence_ * p_.cell.gates);
    out["h"] = out["c"] = out["dh0"] = out["dc0"] = std::vector<double>(state_);
    out["d_vectors"].resize(state_ * p_.cell.vectors);
    for (int group = 0; group < p_.groups; ++group) {
      for (int row = 0; row < s_.batch; ++row) expect_row(group, row, out);
    }
    return out;
  }

  double tolerance(const std::string& result) const {
    // In 16 bits, rounding moves some units across the kink of a ReLU or a clip.
    const std::string cell = p_.cell.name;
    const bool kinked = size_of(p_.dtype) == 2 && (cell == "rnn_relu" || cell == "peephole_lstm");
    return kinked && result[0] == 'd' ? 0.2 : tolerance_of(p_.dtype);
  }

 private:
  int length(int group, int row) const {
    if (!s_.ragged) return s_.steps;
    return std::clamp(lengths_[group / s_.directions * s_.batch + row], 0, s_.steps);
  }

  int position(int group, int row, int t) const {
    const int inner = s_.time_major ? t * s_.batch + row : row * s_.steps + t;
    return (group / s_.directions * s_.batch * s_.steps + inner) * s_.directions +
           group % s_.directions;
  }

  Problem problem(bool backward) const {
    Problem p = p_;
    p.backward = backward;
    return p;
  }

  void expect_row(int group, int row, Expected& out) const {
    const int H = s_.hidden, wide = p_.cell.gates * H, index = group * s_.batch + row;
    const auto slice = [](const Array& array, int at, int width) {
      Numbers numbers;
      for (int j = 0; j < width; ++j) numbers.push_back(array[at * width + j]);
      return numbers;
    };
    std::vector<std::tuple<std::string, int, Numbers>> records;

    Number::forget_all();
    const Numbers weights = slice(recurrent_, group, H * wide);
    const Numbers vectors = slice(vectors_, group, p_.cell.vectors * H);
    Numbers h = slice(h0_, index, H), c = slice(c0_, index, H);
    records = {{"d_vectors", index, vectors}, {"dh0", index, h}, {"dc0", index, c}};
    Number loss;
    const bool reversed = s_.reverse || group % s_.directions == 1;
    for (int n = length(group, row), i = 0; i < n; ++i) {
      const int at = position(group, row, reversed ? n - 1 - i : i);
      if (s_.ragged && resets_[at]) h = c = Numbers(H);
      const Numbers x = slice(gates_, at, wide);
      Numbers product(wide);
      for (int k = 0; k < H * wide; ++k)
        product[k % wide] = product[k % wide] + h[k / wide] * weights[k];
      records.insert(records.end(),
                     {{"h_seen", at, h}, {"d_gates", at, x}, {"d_product", at, product}});
      reference::step(p_.cell.name, x, product, vectors, p_.clip, h, c);
      records.push_back({"y", at, h});
      for (int j = 0; j < H; ++j) loss = loss + h[j] * dy_[at * H + j];
    }
    records.insert(records.end(), {{"h", index, h}, {"c", index, c}});
    for (int j = 0; j < H; ++j) loss = loss + h[j] * dh_[index * H + j] + c[j] * dc_[index * H + j];

    loss.differentiate();
    for (const auto& [name, at, numbers] : records) {
      double* to = &out[name][at * numbers.size()];
      for (const Number& number : numbers)
        *to++ = name[0] == 'd' ? number.gradient() : number.value();
    }
  }

  std::mt19937 random_{1};
  Shape s_;
  Problem p_;
  Dtype acc_;
  int64_t state_, sequence_;
  Array gates_, recurrent_, vectors_, h0_, c0_, dy_, dh_, dc_;
  std::vector<int32_t> lengths_;
  std::vector<uint8_t> resets_;
};

}  // namespace jaxrnn
