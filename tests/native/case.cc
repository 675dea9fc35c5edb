#include "case.h"

namespace jaxrnn {

std::vector<Problem> problems_of(const TestCell& cell, const Call& call, bool exact, Mode mode) {
  const auto of = [&](const Program* p) { return problem_of(*p, cell.dtype, call, exact); };
  if (mode != Mode::kInference)
    return {of(cell.forward), of(call.stateful ? cell.backward : cell.backward_from_states)};
  Problem inference = of(cell.inference);
  inference.inference = true;
  return {inference};
}

Case::Case(const TestCell& cell, const Call& call, bool exact, Spread spread)
    : cell_(cell),
      call_(call),
      exact_(exact),
      magnitudes_(spread, call.hidden, cell.scale_free, random_) {
  const std::vector<Problem> passes = problems_of(cell, call, exact, Mode::kApart);
  const Problem& p = passes[0];
  forward_ = draw_operands(p, call.ragged, random_);
  backward_ = draw_operands(passes[1], false, random_);
  for (int s = 0; !call.stateful && s < p.cell.states - cell.held; ++s) {
    forward_.initial[s] = {};
    if (s > 0) backward_.initial[s] = {};
  }
  scales_.assign(p.groups * p.batch * p.steps * p.hidden, 1);
  if (spread != Spread::kNone) apply_spread(p);

  // Rounding could move a number across a kink that is near, and its gradient with it. The gates
  // can only keep it clear if they are as large as the product.
  expected_.push_back(evaluate(p, forward_, [&](const UnitStep& step) {
    double& scale = scales_[step.position * p.hidden + step.unit];
    const double product =
        spread == Spread::kNone ? 0 : magnitudes_.of_product(step.operand, step.unit);
    const bool drowned = scale < product;
    if (drowned) scale = product;
    if (!drowned && step.nearest_kink >= 0.05 * scale) return false;
    draw_gates(p, step.position, step.unit, scale);
    return true;
  }));
  expected_.push_back(evaluate(passes[1], backward_operands(expected_[0])));
}

Faults Case::check(const Backend& first, const Backend& second, std::vector<Mode> again) const {
  Faults faults;
  const std::vector<Results> results = run(first, Mode::kInPlace);
  const std::vector<Problem> passes = problems_of(cell_, call_, exact_, Mode::kInPlace);
  for (size_t i = 0; i < passes.size(); ++i)
    find_errors(passes[i], results[i], expected_[i], magnitudes_.of_units(i == 1), faults);
  for (std::string& fault : faults) fault += magnitudes_.note();
  for (Mode mode : again) {
    const std::vector<Results> others = run(second, mode);
    for (size_t i = 0; i < others.size(); ++i)
      find_changes(problems_of(cell_, call_, exact_, mode)[i], results[i], others[i], faults);
  }
  return faults;
}

void Case::apply_spread(const Problem& p) {
  // A bias would drown what is small. One cell divides by its vector.
  for (int64_t i = 0; cell_.name != "divided" && i < forward_.vectors.size(); ++i)
    forward_.vectors.set(i, 0);
  const auto redraw = [&](Array& a, int64_t line, int64_t lines,
                          const std::vector<double>& scales) {
    for (int64_t i = 0; i < lines * p.hidden && a.size(); ++i)
      a.draw(line * lines * p.hidden + i, scales[i % p.hidden], random_);
  };
  for (int64_t i = 0; i < p.groups * p.batch; ++i) {
    const int64_t group = i / p.batch, row = i % p.batch;
    const int64_t length = length_of(p, forward_, group, row);
    const bool reversed = p.reverse || group % p.directions == 1;
    const auto operands = magnitudes_.of_row(p.steps + 1, /*backward=*/false, random_),
               cotangents = magnitudes_.of_row(p.steps + 1, /*backward=*/true, random_);
    for (Array& state : forward_.initial) redraw(state, i, 1, operands[0]);
    for (Array& state : backward_.initial) redraw(state, i, 1, cotangents[0]);
    for (int64_t step = 0; step < length; ++step) {
      const int64_t position = position_of(p, group, row, reversed ? length - 1 - step : step);
      for (int64_t unit = 0; unit < p.hidden; ++unit)
        draw_gates(p, position, unit,
                   scales_[position * p.hidden + unit] = operands[step + 1][unit]);
      for (Array& a : backward_.inputs)
        redraw(a, position, a.size() / scales_.size(), cotangents[step + 1]);
    }
  }
  for (size_t k = 0; k < forward_.recurrent.size(); ++k) {
    const ProductShape& shape = p.program->products[k];
    Array& weights = forward_.recurrent[k];
    for (int64_t i = 0; i < weights.size(); ++i) {
      const int64_t from = i / shape.columns(p.hidden) % shape.rows(p.hidden);
      weights.set(i, weights[i] * magnitudes_.of_weight(from, i % shape.units(p.hidden)));
    }
  }
}

void Case::draw_gates(const Problem& p, int64_t position, int64_t unit, double scale) {
  for (int i = 0; i < p.cell.products; ++i) {
    const int gates = p.program->products[i].gates;
    for (int k = 0; k < gates; ++k)
      forward_.inputs[i].draw((position * gates + k) * p.hidden + unit, kGateScale * scale,
                              random_);
  }
}

// Its inputs are the residuals but the operands, the forward pass's inputs after the gates, and the
// cotangents.
Operands Case::backward_operands(const Results& forward) const {
  Operands in{forward_.recurrent, forward_.vectors, forward_.lengths, backward_.initial,
              backward_.inputs};
  const Program& program = *cell_.forward;
  std::vector<Array> saved(forward.outputs.begin(), forward.outputs.begin() + cell_.residuals());
  const int sums = std::count_if(program.outputs.begin(), program.outputs.end(),
                                 [](const Sequence& s) { return s.blocks == 0; });
  saved.erase(saved.end() - sums - program.operands.size(), saved.end() - sums);
  const auto next = std::copy(saved.begin(), saved.end(), in.inputs.begin());
  std::copy(forward_.inputs.begin() + program.cell.products, forward_.inputs.end(), next);
  std::copy_n(forward_.initial.rbegin(), cell_.held, in.initial.rbegin());
  return in;
}

std::vector<Results> Case::run(const Backend& backend, Mode mode) const {
  std::vector<Results> results;
  for (const Problem& p : problems_of(cell_, call_, exact_, mode)) {
    results.push_back(run_pass(backend, p, p.backward ? backward_operands(results[0]) : forward_,
                               mode == Mode::kInPlace));
  }
  return results;
}

}  // namespace jaxrnn
