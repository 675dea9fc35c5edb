// Random problems on every shape of the tensor-core kernels, with the roles apart and together.
//
// Each of those gets a small problem with every STRIDEth pair of a cell and a type. Each shape also
// gets half as many large ones. The cells and types that have had the fewest turns go first.
// float32's windows and spread magnitudes take the emulator minutes at a thousand units. So only
// a STRIDE of 1 gives them to the widest problems.
#include <map>

#include "gpu/checks.h"
#include "gpu/trial.h"

namespace jaxrnn {
namespace {

constexpr int kWidestThorough = 512;  // units, with a STRIDE over 1

class Schedule {
 public:
  Schedule(const std::vector<TestCell>& cells, unsigned seed, bool is_share, Jobs& jobs)
      : cells_(cells), random_(seed), is_share_(is_share), jobs_(jobs) {}

  void add(int shape, const Device& device, int stride, bool large) {
    std::vector<const TestCell*> subjects;
    for (const TestCell& plain : cells_) {
      if (plain.resets) continue;
      const TestCell& cell = find_cell(cells_, plain.name, plain.dtype, random_() % 3);
      if (TrialSource(cell, shape, device, 0).serves()) subjects.push_back(&cell);
    }
    std::shuffle(subjects.begin(), subjects.end(), random_);
    for (int left = ceil_div(subjects.size(), stride); left > 0 && !subjects.empty();) {
      const auto next = std::min_element(subjects.begin(), subjects.end(),
                                         [&](auto a, auto b) { return turns(*a) < turns(*b); });
      left -= add_trial(**next, shape, device, large);
      subjects.erase(next);
    }
  }

 private:
  std::tuple<int, int, int> turns(const TestCell& cell) {
    return {turns_[cell.title()], turns_[cell.name], dtype_turns_[cell.dtype]};
  }

  bool add_trial(const TestCell& cell, int shape, const Device& device, bool large) {
    const std::string title = cell.title() + " shape " + std::to_string(shape) +
                              (device.roles_apart ? " apart" : " together") +
                              (large ? " large" : " small");
    const std::optional<Trial> trial = TrialSource(cell, shape, device, random_()).draw(large);
    if (!trial && !large) require("no problem was found for " + title);
    if (!trial) return false;
    ++turns_[cell.title()], ++turns_[cell.name], ++dtype_turns_[cell.dtype];
    const bool thorough = !is_share_ || trial->call.hidden <= kWidestThorough;
    jobs_.push_back({title, trial->detail, [&cell, device, thorough, t = *trial] {
                       return check_on_card(
                           cell, t.call, /*exact=*/false, t.again, device,
                           [&](const Problem& p) { return t.plans.at(p.program); }, thorough);
                     }});
    return true;
  }

  const std::vector<TestCell>& cells_;
  std::mt19937 random_;
  bool is_share_;
  Jobs& jobs_;
  std::map<std::string, int> turns_;
  std::map<Dtype, int> dtype_turns_;
};

}  // namespace

void add_tensor_jobs(const std::vector<TestCell>& cells, const Device& device, int stride,
                     unsigned seed, Jobs& jobs) {
  Device together = device;
  together.roles_apart = together.warpgroups = false;
  Schedule schedule(cells, seed, stride > 1, jobs);
  for (int shape = kShapeCount; shape-- > 0;) {  // the slowest first
    // Their size and the roles change nothing.
    if (kShapes[shape].exchange == Exchange::kStreamed || kShapes[shape].direct) {
      schedule.add(shape, device, stride, false);
      continue;
    }
    const bool bulk = kShapes[shape].exchange == Exchange::kBulk;
    schedule.add(shape, bulk || (shape + seed) % 2 ? device : together, 2 * stride, true);
    if (device.roles_apart) schedule.add(shape, device, stride, false);
    schedule.add(shape, together, stride, false);
  }
}

}  // namespace jaxrnn
