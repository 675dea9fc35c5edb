// Draws a problem for one shape, small enough to emulate, and the plans that run it there.
#pragma once

#include <map>
#include <optional>
#include <random>

#include "case.h"
#include "plan/tensor_plan.h"

namespace jaxrnn {

struct Trial {
  Call call;
  Mode again;  // of the second run
  std::map<const Program*, TensorPlan> plans;
  std::string detail;
};

class TrialSource {
 public:
  TrialSource(const TestCell& cell, int shape, const Device& device, unsigned seed)
      : cell_(cell), shape_(shape), device_(device), random_(seed) {}

  // Whether this cell and type have that kernel in either pass, and this device can run it.
  // A deep cell has room for its weights only if they are large, and then not in every pass.
  bool serves() const {
    const bool forward = serves(*cell_.forward), backward = serves(*cell_.backward);
    return is_deep(cell_.forward->cell) ? forward && backward : forward || backward;
  }

  // A `large` problem has more than half the shape's largest hidden size, where some weights are
  // in shared memory. A small card has no room for one.
  std::optional<Trial> draw(bool large) {
    for (int attempt = 0; attempt < 1000; ++attempt) {
      if (const auto trial = try_to_draw(large)) return trial;
    }
    return {};
  }

 private:
  static constexpr int kSmallHidden = 280;
  static constexpr double kSmallWork = 3e6, kLargeWork = 4e7;  // in rows times H², over all groups

  bool serves(const Program& program) const {
    Problem p = problem_of(program, cell_.dtype, {1, 1, /*batch=*/16, /*steps=*/1}, false);
    const Tiling tiling = tiling_of(p, shape_);
    const bool needs_more =
        (tiling.direct && tiling.tiles > 1) || (tiling.deep && tiling.cluster());
    p.hidden = tiling.grid() || needs_more ? 2 * kLargestBlock : tiling.units;
    return fit_shape(p, device_, shape_, std::max(tiling.tiles, 1)).has_value();
  }

  int between(int least, int most) { return least + random_() % (most - least + 1); }

  std::optional<Trial> try_to_draw(bool large) {
    Problem p = problem_of(*cell_.forward, cell_.dtype, {}, false);
    auto [largest, tiling] = with_layout(
        p, shape_, [](const auto& l) { return std::pair<int, Tiling>(l.largest_hidden(), l); });
    if (tiling.deep) largest = std::min(largest, 1024);  // past that it has no room
    // Fewer units than this would make a relative error a matter of luck.
    int hidden = large ? between(largest / 2 + 1, largest)
                       : between(12, tiling.direct ? largest : std::min(largest, kSmallHidden));
    const int tiles = tiling.tiles ? tiling.tiles : between(1, tiling.most_tiles());
    const auto coin = [&] { return between(0, 1) == 1; };
    // Only such weights are streamed as they lie.
    const bool streamed = tiling.exchange == Exchange::kStreamed;
    if (streamed && coin()) hidden = round_up(hidden, 8);
    const int sets = large ? 1 : between(1, 4) / 4 + 1, directions = large ? 1 : between(1, 2);
    const int batch = between(1, tiling.rows() * tiles * between(2, 3) / 2);
    // After five steps, each box has been used under both of its tags, and again.
    int steps = large ? 3 : between(0, 3) ? between(5, 6) : between(1, 4);
    // So that a direct shape's ring goes round. With no gate, rounding would add up, and a gradient
    // that comes from the final state alone would fade out of float16.
    if (tiling.direct && steps > 4 && tiling.gates > 1 && !cell_.scale_free) steps += 4 * kUnrolled;
    const Call call{
        sets,   directions,       batch, steps, hidden, coin(), directions == 1 && coin(),
        coin(), between(0, 3) > 0};
    if (1.0 * sets * directions * batch * hidden * hidden > (large ? kLargeWork : kSmallWork))
      return {};

    // On a whole card, the plan would give every row a team of its own.
    Device device = device_;
    const int teams = large ? 1 : between(1, 2);
    const int team_blocks = tiling.grid() ? round_up(ceil_div(hidden, tiling.units), 4) : 1;
    device.multiprocessors = std::min(device.multiprocessors, teams * team_blocks);
    for (int& clusters : device.clusters) clusters = std::min(clusters, teams);
    if (coin()) device.shared_bytes = between(48 << 10, device.shared_bytes);

    if (streamed) {  // a ring that is shorter than the slab
      const auto bytes = [&](const Program& program) {
        return StreamedLayout{tiling, program.cell, cell_.dtype, program.backward, hidden}
            .bytes_with(between(2, 3));
      };
      device.shared_bytes =
          std::min(device_.shared_bytes, std::max(bytes(*cell_.forward), bytes(*cell_.backward)));
    }

    // Inference is one more kernel to compile.
    Trial trial{call, between(0, 3) ? Mode::kApart : Mode::kInference, {}, {}};
    trial.detail = "H " + std::to_string(hidden) + ", B " + std::to_string(batch) + ", T " +
                   std::to_string(steps) + (cell_.resets ? ", resets" : "");
    for (Mode mode : {Mode::kInPlace, trial.again}) {
      for (const Problem& pass : problems_of(cell_, call, false, mode)) {
        // A shape that serves only one pass leaves the other to the planner.
        const auto plan = serves(pass.backward ? *pass.program : *cell_.forward)
                              ? fit_shape(pass, device, shape_, tiles)
                              : plan_tensor(pass, device);
        if (!plan) return {};
        if (pass.inference && plan->shape != trial.plans[cell_.forward].shape) return {};
        if (trial.plans.empty()) trial.detail += "; " + describe(*plan, pass).detail;
        trial.plans[pass.program] = *plan;
      }
    }
    return trial;
  }

  const TestCell& cell_;
  int shape_;
  Device device_;
  std::mt19937 random_;
};

}  // namespace jaxrnn
