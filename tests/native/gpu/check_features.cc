// The forward loop that forms x·W itself, against the float64 loop that is given that product.
#include "gpu/checks.h"

namespace jaxrnn {
namespace {

struct Factors {
  Array x, weights;
};

// Replaces the gates in `in` with the product of these.
Factors draw_factors(const Problem& p, Operands& in, std::mt19937& random) {
  const int64_t columns = p.cell.gates * p.hidden, sets = p.groups / p.directions;
  Factors f{{p.dtype, sets * p.batch * p.steps * p.features},
            {p.dtype, p.groups * p.features * columns, 2 / std::sqrt(p.features), random}};
  // Features of very different sizes must all keep their digits.
  std::vector<double> scales(p.features, 1);
  if (p.dtype != Dtype::kFloat16) scales[0] = 0x1p60, scales[1] = 0x1p-60;
  for (int64_t i = 0; i < f.weights.size(); ++i)
    f.weights.set(i, f.weights[i] / scales[i / (p.directions * columns) % p.features]);
  for (int64_t i = 0; i < p.groups * p.batch; ++i) {
    const int64_t group = i / p.batch, set = group / p.directions, direction = group % p.directions;
    for (int64_t t = 0; t < length_of(p, in, group, i % p.batch); ++t) {
      const int64_t position = position_of(p, group, i % p.batch, t);
      const int64_t first = position / p.directions * p.features;
      for (int64_t k = 0; direction == 0 && k < p.features; ++k)
        f.x.draw(first + k, scales[k], random);
      for (int64_t column = 0; column < columns; ++column) {
        double sum = 0;
        for (int64_t k = 0; k < p.features; ++k) {
          sum += f.x[first + k] *
                 f.weights[((set * p.features + k) * p.directions + direction) * columns + column];
        }
        in.inputs[0].set(position * columns + column, sum);
      }
    }
  }
  return f;
}

Faults check(const Problem& p, const TensorPlan& plan, const Device& device, bool ragged) {
  std::mt19937 random(1);
  Operands in = draw_operands(p, ragged, random);
  in.inputs[0] = {Dtype::kFloat64, in.inputs[0].size()};
  Factors f = draw_factors(p, in, random);
  const Results expected = evaluate(p, in);
  std::vector<uint8_t> workspace;
  const auto run = [&](const Problem&, Arrays arrays) {
    arrays.inputs[0] = card_memory().place(f.x.data(), f.x.bytes());
    arrays.input_weights = card_memory().place(f.weights.data(), f.weights.bytes());
    launch_on_card(p, plan, device, arrays, workspace);
  };
  Faults faults;
  const Results results = run_pass({card_memory(), run}, p, in, false);
  find_errors(p, results, expected, false, faults);
  find_changes(p, results, run_pass({card_memory(), run}, p, in, false), faults);
  return faults;
}

}  // namespace

void add_feature_jobs(const std::vector<TestCell>& cells, const Device& device, int stride,
                      unsigned seed, Jobs& jobs) {
  std::mt19937 random(seed);
  const auto between = [&](int least, int most) -> int {
    return least + random() % (most - least + 1);
  };
  Device small = device;  // a whole card would give every row a block of its own
  small.multiprocessors = 2;
  Jobs all;
  for (const TestCell& cell : cells) {
    for (int attempt = 0; attempt < 10; ++attempt) {
      const int directions = between(1, 2);
      const Call call{between(1, 2),
                      directions,
                      between(1, 24),
                      between(1, 6),
                      4 * between(3, 32),
                      between(0, 1) == 1,
                      directions == 1 && between(0, 1),
                      between(0, 1) == 1};
      Problem p =
          problem_of(between(0, 1) ? *cell.forward : *cell.inference, cell.dtype, call, false);
      p.features = 8 * between(1, 16);
      const std::optional<TensorPlan> plan = plan_tensor(p, small);
      if (!plan) continue;
      all.push_back({cell.title() + " features",
                     "H " + std::to_string(p.hidden) + ", " + describe(*plan, p).detail,
                     [=] { return check(p, *plan, small, call.ragged); }});
      break;
    }
  }
  std::shuffle(all.begin(), all.end(), random);
  jobs.insert(jobs.end(), all.begin(), all.begin() + ceil_div(all.size(), stride));
}

}  // namespace jaxrnn
