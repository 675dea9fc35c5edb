#include "reference.h"

#include <numeric>

namespace jaxrnn {
namespace {

using Numbers = std::vector<double>;

double shortened(double a, double after_one) {
  int exponent;
  const double fraction = std::frexp(a, &exponent), spacing = (after_one - 1) / 2;
  return std::ldexp(std::rint(fraction / spacing) * spacing, exponent);
}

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
    case Code::kShorten: return shortened(a, b);
#define ARGUMENTS_1 (a)
#define ARGUMENTS_2 (a, b)
#define CALL(code, function, operands) case Code::code: return std::function ARGUMENTS_##operands;
    JAXRNN_LIBRARY(CALL)
    default: std::abort();
  }
  // clang-format on
}

// One batch row on its way through time. It knows no segments: it computes each value, for all
// units, when another first asks for it.
class RowLoop {
 public:
  RowLoop(const Problem& p, const Operands& in, const std::vector<Numbers>& weights, int64_t group,
          int64_t row)
      : p_(*p.program),
        in_(in),
        weights_(weights),
        H_(p.hidden),
        group_(group),
        index_(group * p.batch + row),
        totals_(p.cell.totals * H_) {
    for (const Array& initial : in.initial) {
      Numbers& state = states_.emplace_back();
      for (int64_t u = 0; u < H_; ++u) state.push_back(initial[index_ * H_ + u]);
    }
  }

  void step(int64_t position, const std::function<bool(const UnitStep&)>& redraw, Results& out) {
    position_ = position, products_.clear();
    for (bool again = true; again;) {
      values_.assign(p_.operations.size(), {});
      products_.resize(std::min<size_t>(products_.size(), 1));  // the first has no gates in it
      products_.resize(p_.products.size());
      kinks_.assign(H_, INFINITY);
      for (size_t v = 0; v < values_.size(); ++v) value(v);
      again = false;
      for (int64_t u = 0; redraw && u < H_; ++u)
        again |= redraw({position, u, states_[0], kinks_[u]});
    }
    store(out);
  }

  void finish(Results& out) const {
    for (size_t s = 0; s < states_.size(); ++s) {
      for (int64_t u = 0; u < H_; ++u) out.final[s].set(index_ * H_ + u, states_[s][u]);
    }
    for (size_t i = 0; i < totals_.size(); ++i)
      out.totals.set(index_ * totals_.size() + i, totals_[i]);
  }

 private:
  // Forward, its gates as [gate][unit]. Backward, the gradient of its operand.
  const Numbers& product(int k) {
    if (!products_[k].empty()) return products_[k];
    const ProductShape& shape = p_.products[k];
    const int64_t units = shape.units(H_);
    Numbers result((p_.backward ? 1 : shape.gates) * H_);
    for (int g = 0; g < shape.gates; ++g) {
      const Numbers& factor = p_.backward ? value(p_.gradient[shape.first_gate + g])
                              : k         ? value(p_.operands[k - 1])
                                          : states_[0];
      for (int64_t i = 0; i < shape.rows(H_); ++i) {
        const double* line = &weights_[k][(i * shape.gates + g) * units];
        if (p_.backward) result[i] += std::inner_product(line, line + units, factor.begin(), 0.0);
        for (int64_t u = 0; !p_.backward && u < units; ++u)
          result[g * H_ + u] += factor[i] * line[u];
      }
    }
    return products_[k] = result;
  }

  double leaf(const Operation& op, int64_t u) {
    if (op.code == Code::kConstant) return op.number;
    if (op.code == Code::kState) return states_[op.a][u];
    if (op.code == Code::kProduct) {
      if (p_.backward) return product(op.a)[u];
      int k = 0;
      while (!p_.products[k].has(op.a)) ++k;
      return product(k)[(op.a - p_.products[k].first_gate) * H_ + u];
    }
    if (op.code == Code::kVector) return in_.vectors[(group_ * p_.cell.vectors + op.a) * H_ + u];
    const int blocks = p_.inputs[op.a].blocks;
    return in_.inputs[op.a][blocks ? (position_ * blocks + op.b) * H_ + u : position_];
  }

  const Numbers& value(int v) {
    if (!values_[v].empty()) return values_[v];
    const Operation& op = p_.operations[v];
    const int count = info(op.code).operands;
    Numbers result(H_);
    if (is_reduction(op.code)) {
      const Code join = op.code == Code::kSum ? Code::kAdd : Code::kMax;
      const Numbers& terms = value(op.a);
      result.assign(H_, std::accumulate(terms.begin() + 1, terms.end(), terms[0],
                                        [&](double a, double b) { return apply(join, a, b, 0); }));
    }
    for (int64_t u = 0; !is_reduction(op.code) && u < H_; ++u) {
      double x[3] = {};
      for (int i = 0; i < count; ++i) x[i] = value(op.operand(i))[u];
      result[u] = count ? apply(op.code, x[0], x[1], x[2]) : leaf(op, u);
      if (op.code == Code::kLess || op.code == Code::kLessEqual || op.code == Code::kMin ||
          op.code == Code::kMax) {
        kinks_[u] = std::min(kinks_[u], std::abs(x[0] - x[1]));
      }
    }
    return values_[v] = result;
  }

  void store(Results& out) {
    for (size_t s = 0; s < states_.size(); ++s) states_[s] = values_[p_.states[s]];
    for (int64_t u = 0; u < H_; ++u) {
      if (p_.backward && p_.cell.products) states_[0][u] += product(0)[u];
      for (size_t i = 0; i < p_.totals.size(); ++i) totals_[i * H_ + u] += values_[p_.totals[i]][u];
      for (size_t i = 0; i < p_.stores.size(); ++i) {
        const int blocks = p_.outputs[i].blocks;
        if (blocks == 0 && u == 0) out.outputs[i].set(position_, values_[p_.stores[i][0]][0]);
        for (int b = 0; b < blocks; ++b)
          out.outputs[i].set((position_ * blocks + b) * H_ + u, values_[p_.stores[i][b]][u]);
      }
    }
  }

  const Program& p_;
  const Operands& in_;
  const std::vector<Numbers>& weights_;
  const int64_t H_, group_, index_;
  int64_t position_ = 0;
  std::vector<Numbers> values_, states_, products_;
  Numbers kinks_, totals_;  // the totals as [total][unit]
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
    out.outputs.push_back(zeros(p.groups * p.batch * p.steps * s.width(p.hidden)));
  for (int64_t group = 0; group < p.groups; ++group) {
    std::vector<Numbers> weights;
    for (const Array& matrices : in.recurrent) {
      Numbers& own = weights.emplace_back(matrices.size() / p.groups);
      for (size_t i = 0; i < own.size(); ++i) own[i] = matrices[group * own.size() + i];
    }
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
