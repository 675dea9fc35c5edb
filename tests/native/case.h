// A random call of the recurrence for any back end, and what the float64 loop makes of it.
#pragma once

#include <cstdio>
#include <map>
#include <string>
#include <tuple>

#include "array.h"
#include "reference.h"

namespace jaxrnn {

using reference::Number;
using reference::Numbers;

struct Call {
  int sets = 1, directions = 1, batch = 0, steps = 0, hidden = 0;
  bool time_major = false, reverse = false;
  bool ragged = false;    // with lengths and resets
  bool stateful = false;  // with the optional states and cotangents
};

using Results = std::map<std::string, Array>;
using Expected = std::map<std::string, std::vector<double>>;

enum class Mode {
  kApart,
  kInPlace,    // the gates, `saved` and `d_gates` share one buffer
  kInference,  // only the forward pass, which saves nothing
};

// Where a pass finds the arrays. Other kinds copy them in `place`, and back in `fetch`.
struct HostMemory {
  void* place(void* data, size_t /*bytes*/) { return data; }
  void fetch() {}
};

inline Problem problem_of(const CellInfo& cell, Dtype real, const Call& s, bool exact) {
  return {cell,     real,         false,        exact,     s.sets * s.directions, s.batch, s.steps,
          s.hidden, s.directions, s.time_major, s.reverse, /*clip=*/0.6};
}

class Case {
 public:
  Case(const CellInfo& cell, Dtype real, const Call& s, bool exact = true)
      : s_(s),
        p_(problem_of(cell, real, s, exact)),
        acc_(real == Dtype::kFloat64 ? real : Dtype::kFloat32),
        state_(p_.groups * s.batch * s.hidden),
        sequence_(state_ * s.steps),
        gates_(real, sequence_ * cell.gates, kGateScale, random_),
        recurrent_(real, p_.groups * s.hidden * cell.gates * s.hidden, 1 / std::sqrt(s.hidden),
                   random_),
        vectors_(acc_, p_.groups * cell.vectors * s.hidden, 0.5, random_),
        h0_(acc_, s.stateful * state_, 1, random_),
        c0_(acc_, s.stateful * cell.has_c * state_, 1, random_),
        dy_(real, s.stateful * sequence_, 1, random_),
        dh_(acc_, state_, 1, random_),
        dc_(acc_, s.stateful * cell.has_c * state_, 1, random_) {
    if (s.ragged) make_ragged();
    expected_ = expected();
  }

  // Calls `pass(problem, arrays)` forward and then backward; it supplies the workspace.
  template <class Memory = HostMemory, class Pass>
  Results run(Pass pass, Mode mode) {
    const CellInfo& cell = p_.cell;
    const bool in_place = mode == Mode::kInPlace, saves = mode != Mode::kInference;
    Memory memory;
    Results out;
    const auto place = [&](Array& array) { return memory.place(array.data(), array.bytes()); };
    const auto result = [&](const char* name, Dtype dtype, int64_t size) {
      return place(out.emplace(name, Array(dtype, size)).first->second);
    };
    Array saved(p_.dtype, saves * sequence_ * cell.gates);
    Array extra(acc_, saves * sequence_ * cell.has_extra);
    void* gates = place(in_place ? out.emplace("d_gates", gates_).first->second : gates_);
    const SharedArrays shared{
        place(recurrent_), place(vectors_),
        static_cast<int32_t*>(memory.place(lengths_.data(), lengths_.size() * sizeof(int32_t))),
        static_cast<uint8_t*>(memory.place(resets_.data(), resets_.size())), nullptr};
    const ForwardArrays forward{shared,
                                gates,
                                place(h0_),
                                place(c0_),
                                result("y", p_.dtype, sequence_),
                                result("h", acc_, state_),
                                result("c", acc_, state_ * cell.has_c),
                                in_place ? gates : place(saved),
                                place(extra),
                                result("h_seen", p_.dtype, saves * sequence_)};
    pass(problem(false), forward);
    if (saves) {
      const int64_t wide = sequence_ * cell.gates;
      pass(problem(true),
           BackwardArrays{shared, forward.saved, forward.extra, forward.h_seen, place(dy_),
                          place(dh_), place(dc_),
                          in_place ? gates : result("d_gates", p_.dtype, wide),
                          result("d_product", p_.dtype, wide * cell.split_gradient),
                          result("d_vectors", acc_, state_ * cell.vectors),
                          result("dh0", acc_, state_), result("dc0", acc_, state_ * cell.has_c)});
    }
    memory.fetch();
    return out;
  }

  // Says which of `results` are wrong, or have other bits in `again`.
  std::vector<std::string> faults(const Results& results, const Results& again) const {
    std::vector<std::string> found;
    for (const auto& [name, array] : results) {
      if (!array.bytes()) continue;
      const double error = relative_error(array, expected_.at(name));
      if (!(error <= tolerance_of(p_.dtype, p_.exact))) {
        char text[64];
        std::snprintf(text, sizeof text, "%s has error %.2g", name.c_str(), error);
        found.push_back(text);
      }
      const auto other = again.find(name);
      if (other != again.end() && other->second.bytes() && !array.same_bits(other->second))
        found.push_back(name + " has other bits in a second run");
    }
    return found;
  }

 private:
  static constexpr double kGateScale = 1.5;

  void make_ragged() {
    const int wide = p_.cell.gates * s_.hidden;
    for (int i = 0; i < s_.sets * s_.batch; ++i) lengths_.push_back(random_() % (s_.steps + 4) - 1);
    for (int i = 0; i < sequence_ / s_.hidden; ++i) resets_.push_back(random_() % 4 == 0);
    for (int group = 0; group < p_.groups; ++group) {
      for (int row = 0; row < s_.batch; ++row) {
        for (int t = length(group, row); t < s_.steps; ++t) {
          gates_.poison(position(group, row, t) * wide, wide);
          dy_.poison(position(group, row, t) * s_.hidden, s_.hidden);
        }
      }
    }
  }

  Expected expected() {
    Expected out;
    out["y"] = out["h_seen"] = std::vector<double>(sequence_);
    out["d_gates"] = out["d_product"] = std::vector<double>(sequence_ * p_.cell.gates);
    out["h"] = out["c"] = out["dh0"] = out["dc0"] = std::vector<double>(state_);
    out["d_vectors"].resize(state_ * p_.cell.vectors);
    for (int group = 0; group < p_.groups; ++group) {
      std::vector<double> weights(s_.hidden * p_.cell.gates * s_.hidden);
      for (size_t i = 0; i < weights.size(); ++i)
        weights[i] = recurrent_[group * weights.size() + i];
      for (int row = 0; row < s_.batch; ++row) expect_row(group, row, weights, out);
    }
    return out;
  }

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

  static Numbers slice(const Array& array, int at, int width) {
    Numbers numbers;
    for (int j = 0; j < width; ++j) numbers.push_back(array[at * width + j]);
    return numbers;
  }

  // Draws a unit's gates again until it is clear, and returns the gates that the step took.
  Numbers step_clear_of_kinks(int at, const Numbers& product, const Numbers& vectors, Numbers& h,
                              Numbers& c) {
    const int wide = p_.cell.gates * s_.hidden;
    for (const auto before = std::pair(h, c);; std::tie(h, c) = before) {
      const Numbers x = slice(gates_, at, wide);
      const auto units = reference::step(p_.cell.name, x, product, vectors, p_.clip, h, c);
      if (units.empty()) return x;
      for (int unit : units) {
        for (int i = unit; i < wide; i += s_.hidden)
          gates_.draw(at * wide + i, kGateScale, random_);
      }
    }
  }

  void expect_row(int group, int row, const std::vector<double>& weights, Expected& out) {
    const int H = s_.hidden, index = group * s_.batch + row;
    std::vector<std::tuple<std::string, int, Numbers>> records;

    Number::forget_all();
    const Numbers vectors = slice(vectors_, group, p_.cell.vectors * H);
    Numbers h = slice(h0_, index, H), c = slice(c0_, index, H);
    records = {{"d_vectors", index, vectors}, {"dh0", index, h}, {"dc0", index, c}};
    Number loss;
    const bool reversed = s_.reverse || group % s_.directions == 1;
    for (int n = length(group, row), i = 0; i < n; ++i) {
      const int at = position(group, row, reversed ? n - 1 - i : i);
      if (s_.ragged && resets_[at]) h = c = Numbers(H);
      const Numbers product = Number::times(h, weights);
      records.insert(records.end(), {{"h_seen", at, h}, {"d_product", at, product}});
      const Numbers x = step_clear_of_kinks(at, product, vectors, h, c);
      records.insert(records.end(), {{"d_gates", at, x}, {"y", at, h}});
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
  Call s_;
  Problem p_;
  Dtype acc_;
  int64_t state_, sequence_;
  Array gates_, recurrent_, vectors_, h0_, c0_, dy_, dh_, dc_;
  std::vector<int32_t> lengths_;
  std::vector<uint8_t> resets_;
  Expected expected_;
};

}  // namespace jaxrnn
