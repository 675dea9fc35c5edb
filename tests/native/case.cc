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

Case::Case(const TestCell& cell, const Call& call, bool exact, bool mixed_scales)
    : cell_(cell), call_(call), exact_(exact), mixed_scales_(mixed_scales) {
  const std::vector<Problem> passes = problems_of(cell, call, exact, Mode::kApart);
  const Problem& p = passes[0];
  forward_ = draw_operands(p, call.ragged, random_);
  backward_ = draw_operands(passes[1], false, random_);
  for (int s = 0; !call.stateful && s < p.cell.states - cell.held; ++s) {
    forward_.initial[s] = {};
    if (s > 0) backward_.initial[s] = {};
  }
  scales_.assign(p.groups * p.batch * p.steps * p.hidden, 1);
  if (mixed_scales) mix_scales(p);

  // Rounding could move a number across a kink that is near, and its gradient with it. The gates
  // can only keep it clear if they are as large as the product.
  expected_.push_back(evaluate(p, forward_, [&](const UnitStep& step) {
    double& scale = scales_[step.position * p.hidden + step.unit];
    const bool drowned = mixed_scales && scale < step.largest_operand;
    if (drowned) scale = step.largest_operand;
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
    find_errors(passes[i], results[i], expected_[i], mixed_scales_, faults);
  for (Mode mode : again) {
    const std::vector<Results> others = run(second, mode);
    for (size_t i = 0; i < others.size(); ++i)
      find_changes(problems_of(cell_, call_, exact_, mode)[i], results[i], others[i], faults);
  }
  return faults;
}

// Each row and step has a magnitude, and each run of eight units lies somewhat below that.
void Case::mix_scales(const Problem& p) {
  const auto power = [&](double least, double most) {
    return std::pow(10, std::uniform_real_distribution(least, most)(random_));
  };
  double row = 0, run = 0;
  const auto scale_of = [&](int64_t unit) {
    if (unit == 0) row = power(-20, 20);
    if (unit % 8 == 0) run = random_() % 2 ? power(-1, 0) : power(-12, 0);
    return row * run;
  };
  for (int64_t i = 0; i < forward_.vectors.size(); ++i) forward_.vectors.set(i, 0);
  for (Array& state : forward_.initial) {
    for (int64_t i = 0; i < state.size(); ++i) state.draw(i, scale_of(i % p.hidden), random_);
  }
  for (size_t i = 0; i < scales_.size(); ++i)
    draw_gates(p, i / p.hidden, i % p.hidden, scales_[i] = scale_of(i % p.hidden));
  for (auto* cotangents : {&backward_.initial, &backward_.inputs}) {
    for (Array& a : *cotangents) {
      for (int64_t i = 0; i < a.size(); ++i) a.draw(i, scale_of(i % p.hidden), random_);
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
