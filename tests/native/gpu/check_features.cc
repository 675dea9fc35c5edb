// The forward loop that forms x·W itself, against the float64 loop that is given that product.
#include "gpu/checks.h"
#include "plan/backup_plan.h"

namespace jaxrnn {
namespace {

Faults check(const Problem& p, const TensorPlan& plan, const Device& device, bool ragged) {
  std::mt19937 random(1);
  Operands in = draw_operands(p, ragged, random);
  in.inputs[0] = {Dtype::kFloat64, in.inputs[0].size()};
  Factors f = draw_factors(p, in, random);
  Launcher launcher(device), with_tf32_backup(device, [&](const Problem& own, int64_t words) {
    return plan_backup(own, device, words).value();
  });
  const auto run_in = [&](Memory& memory, Launcher& launcher) {
    const auto run = [&](const Problem&, Arrays arrays) {
      arrays.inputs[0] = memory.place_array(f.x);
      arrays.input_weights = memory.place_array(f.weights);
      launcher.launch(p, plan, arrays);
    };
    return run_pass({memory, run}, p, in, false);
  };
  Faults faults;
  const Results results = run_in(card_memory(), launcher);
  find_errors(p, results, evaluate(p, in), {}, faults);
  find_changes(p, results, run_in(sliced_card_memory(), launcher), faults);
  if (launcher.handed_over()) faults.push_back("the backup ran steps of ordinary numbers");
  if (p.dtype != Dtype::kFloat32) return faults;

  // One unit's weights are too faint for float16, so the backup must form x·W too.
  for (int64_t i = 0; i < in.recurrent[0].size(); i += p.hidden)
    in.recurrent[0].set(i, 1e-12 * in.recurrent[0][i]);
  const Results expected = evaluate(p, in);
  for (Launcher* either : {&launcher, &with_tf32_backup}) {
    for (Memory* memory : {&card_memory(), &sliced_card_memory()}) {
      find_errors(p, run_in(*memory, *either), expected, {}, faults);
      if (!either->handed_over()) faults.push_back("the backup did not run");
    }
  }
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
