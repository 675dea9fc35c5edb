// The cells in float64, with gradients from a tape. It shares no code with the kernels.
#pragma once

#include <cmath>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace reference {

// A number that records how it was computed, for reverse-mode differentiation.
class Number {
 public:
  Number(double value = 0) : Number(value, 0, 0, 0, 0) {}

  double value() const { return tape_[id_].value; }
  double gradient() const { return tape_[id_].gradient; }

  // Fills in the gradient of this number with respect to every earlier one.
  void differentiate() const {
    tape_[id_].gradient = 1;
    for (size_t i = id_; i > 0; --i) {
      if (const auto found = products_.find(i); found != products_.end()) found->second.undo(i);
      const Node& node = tape_[i];
      tape_[node.a].gradient += node.gradient * node.slope_a;
      tape_[node.b].gradient += node.gradient * node.slope_b;
    }
  }

  static void forget_all() {
    tape_.resize(1);
    products_.clear();
  }

  // row · matrix, for a constant matrix that outlives the tape. A node for each weight would take
  // gigabytes.
  static std::vector<Number> times(const std::vector<Number>& row,
                                   const std::vector<double>& matrix) {
    std::vector<double> sums(matrix.size() / row.size());
    Product& product = products_[tape_.size()] = {{}, matrix.data(), sums.size()};
    for (size_t k = 0; k < row.size(); ++k) {
      product.inputs.push_back(row[k].id_);
      const double factor = row[k].value();
      for (size_t j = 0; j < sums.size(); ++j) sums[j] += factor * matrix[k * sums.size() + j];
    }
    return {sums.begin(), sums.end()};
  }

  friend Number operator+(Number a, Number b) {
    return {a.value() + b.value(), a.id_, 1, b.id_, 1};
  }
  friend Number operator*(Number a, Number b) {
    return {a.value() * b.value(), a.id_, b.value(), b.id_, a.value()};
  }
  friend Number tanh(Number a) {
    const double t = std::tanh(a.value());
    return {t, a.id_, 1 - t * t, 0, 0};
  }
  friend Number sigmoid(Number a) {
    const double s = 1 / (1 + std::exp(-a.value()));
    return {s, a.id_, s * (1 - s), 0, 0};
  }

 private:
  struct Node {
    double value, gradient, slope_a, slope_b;
    size_t a, b;
  };

  struct Product {
    std::vector<size_t> inputs;
    const double* matrix;
    size_t width;

    void undo(size_t first_output) const {
      for (size_t k = 0; k < inputs.size(); ++k) {
        double sum = 0;
        for (size_t j = 0; j < width; ++j)
          sum += matrix[k * width + j] * tape_[first_output + j].gradient;
        tape_[inputs[k]].gradient += sum;
      }
    }
  };

  Number(double value, size_t a, double slope_a, size_t b, double slope_b) : id_(tape_.size()) {
    tape_.push_back({value, 0, slope_a, slope_b, a, b});
  }

  static inline std::vector<Node> tape_{Node{}};      // node 0 stands for no operand
  static inline std::map<size_t, Product> products_;  // by their first output
  size_t id_;
};

using Numbers = std::vector<Number>;

// One step of one row, from x·W and h·R. Returns the units that came so near the kink of a ReLU or
// a clip that rounding could move them across it, and their gradient with them.
inline std::vector<int> step(const std::string& cell, const Numbers& x, const Numbers& product,
                             const Numbers& vectors, double clip, Numbers& h, Numbers& c) {
  const size_t H = h.size();
  std::vector<int> near_kink;
  for (size_t j = 0; j < H; ++j) {
    const auto beyond = [&](double value, double kink) {
      if (std::abs(value - kink) < 0.05) near_kink.push_back(j);
      return value > kink;
    };
    const auto vector = [&](int k) { return vectors[k * H + j]; };
    const auto gate = [&](int k) { return x[k * H + j] + product[k * H + j] + vector(k); };
    if (cell == "lstm") {
      c[j] = sigmoid(gate(1)) * c[j] + sigmoid(gate(0)) * tanh(gate(2));
      h[j] = sigmoid(gate(3)) * tanh(c[j]);
    } else if (cell == "peephole_lstm") {
      c[j] = sigmoid(gate(1) + vector(5) * c[j]) * c[j] +
             sigmoid(gate(0) + vector(4) * c[j]) * tanh(gate(2));
      if (beyond(std::abs(c[j].value()), clip)) c[j] = std::copysign(clip, c[j].value());
      h[j] = sigmoid(gate(3) + vector(6) * c[j]) * tanh(c[j]);
    } else if (cell == "gru") {
      const Number recurrent = product[2 * H + j] + vector(3);
      const Number n = tanh(x[2 * H + j] + vector(2) + sigmoid(gate(0)) * recurrent);
      h[j] = n + sigmoid(gate(1)) * (h[j] + n * -1);
    } else if (cell == "rnn_tanh") {
      h[j] = tanh(gate(0));
    } else if (cell == "rnn_relu") {
      h[j] = beyond(gate(0).value(), 0) ? gate(0) : 0;
    } else {
      throw std::invalid_argument("tests/native/reference.h has no equations for " + cell);
    }
  }
  return near_kink;
}

}  // namespace reference
