// Programs that no cell would give, which the interpreter must schedule and fuse all the same.
#include <deque>

#include "checks.h"
#include "cpu/backend.h"
#include "program/schedule.h"

namespace jaxrnn {
namespace {

constexpr int kPrograms = 300;

// Rounding moves none of these by much. Sums and products come oftener, since they are fused.
constexpr Code kContinuous[] = {
    Code::kAdd,       Code::kAdd,      Code::kAdd,     Code::kMultiply,   Code::kMultiply,
    Code::kMultiply,  Code::kSubtract, Code::kSigmoid, Code::kComplement, Code::kTanh,
    Code::kTanhSlope, Code::kMin,      Code::kMax,     Code::kAbs,        Code::kNegate,
    Code::kErf,       Code::kSum,      Code::kLargest};

std::mt19937 random_bits;

int below(size_t count) { return random_bits() % count; }

// Mostly one of the last, so that chains form.
int earlier(int count) { return count - 1 - below(below(2) ? 2 : count); }

// It may read any product up to the one of that phase.
Operation draw_leaf(const Program& p, int phase) {
  const int kind = below(5), input = below(p.inputs.size());
  if (kind == 0) return {Code::kConstant, 0, 0, 0, below(2001) / 1000.0 - 1};
  if (kind == 1) return {Code::kInput, input, below(p.inputs[input].slots()), 0, 0};
  if (kind == 2 && p.cell.vectors) return {Code::kVector, below(p.cell.vectors), 0, 0, 0};
  if (kind == 3 && p.backward && phase)
    return {Code::kProduct, p.product_in(below(phase)), 0, 0, 0};
  if (kind == 3 && !p.backward && p.cell.products)
    return {Code::kProduct, below(p.products[phase].first_gate + p.products[phase].gates), 0, 0, 0};
  return {Code::kState, below(p.cell.states), 0, 0, 0};
}

Program draw_program(int hidden) {
  Program p{};
  p.backward = below(2);
  p.cell.states = 1 + below(3), p.cell.vectors = below(3),
  p.cell.totals = p.backward ? below(3) : 0;
  for (p.cell.products = below(4); p.products.size() < size_t(p.cell.products);) {
    const auto size = [&] { return below(2) ? 0 : 1 + below(hidden); };
    const int gates =
        p.products.emplace_back(ProductShape{p.cell.gates, 1 + below(3), size(), size()}).gates;
    p.cell.gates += gates;
    p.inputs.push_back({Storage::kReal, gates});
  }
  p.outputs = p.inputs;
  for (int i = 1 + below(2); i > 0; --i) p.inputs.push_back({Storage(below(3)), below(3)});
  for (int i = below(3); i > 0; --i) p.outputs.push_back({Storage(below(2)), below(3)});
  const auto values = [&](int wanted) {
    std::vector<int> drawn(wanted);
    for (int& value : drawn) value = earlier(p.operations.size());
    return drawn;
  };
  for (int phase = 0; phase < p.cell.phases(); ++phase) {
    for (int left = 3 + below(30 / p.cell.phases()); left > 0; --left) {
      const int i = p.operations.size();
      p.operations.push_back(i < 2 || below(3) == 0
                                 ? draw_leaf(p, phase)
                                 : Operation{kContinuous[below(std::size(kContinuous))], earlier(i),
                                             earlier(i), 0, 0});
    }
    if (p.backward && p.cell.products) {
      const std::vector<int> own = values(p.products[p.product_in(phase)].gates);
      p.gradient.insert(p.gradient.begin(), own.begin(), own.end());
    } else if (phase + 1 < p.cell.products) {
      p.operands.push_back(values(1)[0]);
    }
  }
  p.states = values(p.cell.states);
  for (const Sequence& s : p.outputs) p.stores.push_back(values(s.slots()));
  p.totals = values(p.cell.totals);
  p.cell.reductions = Schedule(p).segments.size() - p.cell.phases();
  return p;
}

}  // namespace

int check_random_programs() {
  static std::deque<Program> programs;  // the interpreter knows a program by its address
  constexpr int kHidden[] = {3, 8, 13, 32, 37, 64, 150};
  int failures = 0;
  for (int i = 0; i < kPrograms; ++i) {
    const int hidden = kHidden[below(std::size(kHidden))];
    const int batch = 1 + below(hidden > 40 || below(4) ? 4 : 60);
    const Call call{1, 1, batch, 1 + below(3), hidden, below(2) == 1, below(2) == 1};
    const Problem p =
        problem_of(programs.emplace_back(draw_program(hidden)), Dtype::kFloat64, call, true);
    const Operands operands = draw_operands(p, /*ragged=*/true, random_bits);
    const Results expected = evaluate(p, operands);
    failures += on_every_set("random program " + std::to_string(i), call, [&](const auto& set) {
      Faults faults;
      const Results results = run_pass(cpu_backend(set, 1 + i % 3), p, operands, i % 2);
      find_errors(p, results, expected, {}, faults);
      return faults;
    });
  }
  return failures;
}

}  // namespace jaxrnn
