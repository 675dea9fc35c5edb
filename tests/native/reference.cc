#include "reference.h"

#include <numeric>

namespace jaxrnn {
namespace {

using Numbers = std::vector<double>;

double apply(Code code, double a, double b, double c) {
  // clang-format off
  switch (code) {
    case Code::kLess: return a < b;
    case Code::kLessEqual: return a <= b;
    case Code::kEqual: return a == b;
    case Code::kNot: return !a;
    case Code::kAnd: return a && b;
    case Code::kOr: return a || b;
    case Code::kAdd: return a + b;
    case Code::kSubtract: return a - b;
    case Code::kMultiply: return a * b;
    case Code::kDivide: return a / b;
    case Code::kNegate: return -a;
    case Code::kAbs: return std::abs(a);
    case Code::kMin: return std::isunordered(a, b) ? NAN : std::min(a, b);
    case Code::kMax: return std::isunordered(a, b) ? NAN : std::max(a, b);
    case Code::kSelect: return a ? b : c;
    case Code::kSigmoid: return 1 / (1 + std::exp(-a));
    case Code::kComplement: return 1 / (1 + std::exp(a));
    case Code::kTanh: return std::tanh(a);
    case Code::kTanhSlope: return std::pow(std::cosh(a), -2);
    case Code::kExp: return std::exp(a);
    case Code::kSqrt: return std::sqrt(a);
#define ARGUMENTS_1 (a)
#define ARGUMENTS_2 (a, b)
#define CALL(code, function, operands) case Code::code: return std::function ARGUMENTS_##operands;
    JAXRNN_LIBRARY(CALL)
    default: std::abort();
  }
  // clang-format on
}

// One batch row on its way through time.
class RowLoop {
 public:
  RowLoop(const Problem& p, const Operands& in, const Numbers& weights, int64_t group, int64_t row)
      : program_(*p.program),
        in_(in),
        weights_(weights),
        H_(p.hidden),
        group_(group),
        index_(group * p.batch + row),
        values_(program_.operations.size()),
        product_(p.cell.gates * H_),
        totals_(p.cell.totals * H_) {
    for (const Array& initial : in.initial) {
      for (int64_t u = 0; u < H_; ++u) states_.push_back(initial[index_ * H_ + u]);
    }
  }

  void step(int64_t position, const std::function<bool(const UnitStep&)>& redraw, Results& out) {
    const size_t width = product_.size();
    double largest = 0;
    std::fill(product_.begin(), product_.end(), 0);
    for (int64_t k = 0; !program_.backward && k < H_; ++k) {
      const double factor = states_[k];
      largest = std::max(largest, std::abs(factor));
      for (size_t j = 0; j < width; ++j) product_[j] += factor * weights_[k * width + j];
    }
    for (int64_t u = 0; u < H_; ++u) {
      for (bool again = true; again;) {
        const double nearest_kink = compute(position, u);
        again = redraw && redraw({position, u, largest, nearest_kink});
      }
      store(position, u, out);
    }
    for (int64_t k = 0; program_.backward && k < H_; ++k)
      states_[k] += std::inner_product(product_.begin(), product_.end(), &weights_[k * width], 0.0);
  }

  void finish(Results& out) const {
    for (size_t i = 0; i < states_.size(); ++i)
      out.final[i / H_].set(index_ * H_ + i % H_, states_[i]);
    for (size_t i = 0; i < totals_.size(); ++i)
      out.totals.set(index_ * totals_.size() + i, totals_[i]);
  }

 private:
  double leaf(const Operation& op, int64_t position, int64_t u) const {
    if (op.code == Code::kConstant) return op.number;
    if (op.code == Code::kState) return states_[op.a * H_ + u];
    if (op.code == Code::kProduct) return product_[op.a * H_ + u];
    if (op.code == Code::kVector)
      return in_.vectors[(group_ * program_.cell.vectors + op.a) * H_ + u];
    const int blocks = program_.inputs[op.a].blocks;
    return in_.inputs[op.a][blocks ? (position * blocks + op.b) * H_ + u : position];
  }

  double compute(int64_t position, int64_t u) {
    double nearest_kink = INFINITY;
    for (size_t v = 0; v < values_.size(); ++v) {
      const Operation& op = program_.operations[v];
      if (!info(op.code).operands) {
        values_[v] = leaf(op, position, u);
        continue;
      }
      values_[v] = apply(op.code, values_[op.a], values_[op.b], values_[op.c]);
      if (op.code == Code::kLess || op.code == Code::kLessEqual || op.code == Code::kMin ||
          op.code == Code::kMax) {
        nearest_kink = std::min(nearest_kink, std::abs(values_[op.a] - values_[op.b]));
      }
    }
    return nearest_kink;
  }

  void store(int64_t position, int64_t u, Results& out) {
    const Program& p = program_;
    for (size_t i = 0; i < p.states.size(); ++i) states_[i * H_ + u] = values_[p.states[i]];
    for (size_t i = 0; i < p.gradient.size(); ++i) product_[i * H_ + u] = values_[p.gradient[i]];
    for (size_t i = 0; i < p.totals.size(); ++i) totals_[i * H_ + u] += values_[p.totals[i]];
    for (size_t i = 0; i < p.stores.size(); ++i) {
      const size_t blocks = p.stores[i].size();
      for (size_t b = 0; b < blocks; ++b)
        out.outputs[i].set((position * blocks + b) * H_ + u, values_[p.stores[i][b]]);
    }
  }

  const Program& program_;
  const Operands& in_;
  const Numbers& weights_;
  const int64_t H_, group_, index_;
  Numbers values_, states_, product_, totals_;  // the last three as [block][unit]
};

Array zeros(int64_t size) {
  Array array(Dtype::kFloat64, size);
  for (int64_t i = 0; i < size; ++i) array.set(i, 0);
  return array;
}

}  // namespace

int64_t length_of(const Problem& p, const Operands& in, int64_t group, int64_t row) {
  if (in.lengths.empty()) return p.steps;
  return std::clamp<int64_t>(in.lengths[group / p.directions * p.batch + row], 0, p.steps);
}

int64_t position_of(const Problem& p, int64_t group, int64_t row, int64_t time) {
  const int64_t inner = p.time_major ? time * p.batch + row : row * p.steps + time;
  return (group / p.directions * p.batch * p.steps + inner) * p.directions + group % p.directions;
}

Results evaluate(const Problem& p, const Operands& in,
                 const std::function<bool(const UnitStep&)>& redraw) {
  const int64_t state = p.groups * p.batch * p.hidden;
  Results out{{}, std::vector(p.cell.states, zeros(state)), zeros(state * p.cell.totals)};
  for (const Sequence& s : p.program->outputs)
    out.outputs.push_back(zeros(state * p.steps * s.blocks));
  Numbers weights(p.hidden * p.cell.gates * p.hidden);
  for (int64_t group = 0; group < p.groups; ++group) {
    for (size_t i = 0; i < weights.size(); ++i)
      weights[i] = in.recurrent[group * weights.size() + i];
    const bool reversed = (p.reverse || group % p.directions == 1) != p.backward;
    for (int64_t row = 0; row < p.batch; ++row) {
      RowLoop loop(p, in, weights, group, row);
      for (int64_t n = length_of(p, in, group, row), i = 0; i < n; ++i)
        loop.step(position_of(p, group, row, reversed ? n - 1 - i : i), redraw, out);
      loop.finish(out);
    }
  }
  return out;
}

}  // namespace jaxrnn
