// Every pass of every cell and dtype, against the float64 loop.
#include "case.h"
#include "checks.h"
#include "cpu/backend.h"

namespace jaxrnn {
namespace {

// Widths on both sides of a vector, a panel and a slab, and batches for every height of tile.
constexpr Call kCalls[] = {
    {1, 1, 8, 3, 1, false, false, false, true},   {1, 1, 1, 1, 37, false, false, false, true},
    {2, 2, 2, 2, 18, true, false, true, true},    {1, 1, 1, 33, 64, false, true, false, false},
    {1, 2, 2, 35, 35, false, false, false, true}, {2, 2, 11, 6, 13, false, false, true, true},
    {1, 1, 9, 5, 33, true, true, true, true},     {1, 1, 101, 3, 5, true, false, true, false},
    {1, 1, 3, 2, 259, true, false, false, true},  {1, 2, 3, 0, 7, false, false, true, true},
    {1, 2, 4, 1, 133, false, false, true, true},  {1, 1, 0, 4, 7, false, false, true, true},
};

int check(const TestCell& cell, const Call& call, bool mixed_scales) {
  const Case test(cell, call, /*exact=*/true, mixed_scales ? Spread::kRowsAndSteps : Spread::kNone);
  return on_every_set(cell.title(), call, [&](const auto& set) {
    return test.check(cpu_backend(set, 1), cpu_backend(set, 5), {Mode::kApart, Mode::kInference});
  });
}

// The inference that forms x·W itself, against the float64 loop that is given that product.
int check_features(const TestCell& cell, const Call& call, int features) {
  Problem p = problem_of(*cell.inference, cell.dtype, call, /*exact=*/true);
  p.features = features;
  std::mt19937 random(1);
  Operands in = draw_operands(p, call.ragged, random);
  in.inputs[0] = {Dtype::kFloat64, in.inputs[0].size()};
  Factors f = draw_factors(p, in, random);
  const Results expected = evaluate(p, in);
  return on_every_set(cell.title() + " features", call, [&](const auto& set) {
    const auto run = [&](int threads) {
      const Backend backend = cpu_backend(set, threads);
      const auto with_factors = [&](const Problem&, Arrays arrays) {
        arrays.inputs[0] = backend.memory.place_array(f.x);
        arrays.input_weights = backend.memory.place_array(f.weights);
        backend.run(p, arrays);
      };
      return run_pass({backend.memory, with_factors}, p, in, false);
    };
    Faults faults;
    const Results results = run(1);
    find_errors(p, results, expected, {}, faults);
    find_changes(p, results, run(5), faults);
    return faults;
  });
}

}  // namespace

int check_recurrence(const std::vector<TestCell>& cells) {
  int failures = 0;
  for (const TestCell& cell : cells) {
    for (const Call& call : kCalls) {
      if (&cell != &find_cell(cells, cell.name, cell.dtype, /*resets=*/call.ragged)) continue;
      if (!cell.forward->fits(call.hidden)) continue;
      failures += check(cell, call, false);
      if (cell.scale_free && cell.dtype == Dtype::kFloat32 && call.ragged)
        failures += check(cell, call, true);
    }
    if (cell.forward->cell.products != 1 || size_of(cell.dtype) < 4) continue;
    failures += check_features(cell, {2, 2, 7, 3, 37, false, false, true, true}, 5);
    failures += check_features(cell, {1, 1, 3, 2, 9, true, true, false, true}, 261);
  }
  return failures;
}

}  // namespace jaxrnn
