// Random problems on every compiled shape of the tensor-core kernels, against the float64 loop.
// It runs on a GPU, or on the emulated one: see run.sh.
//
//   check_tensor [STRIDE [SEED [PATTERN]]]
//
// Each shape gets a small problem with every STRIDEth pair of a cell and a type, and a large one
// with one pair. PATTERN is a regular expression that picks among their titles, such as
// "gru float32 shape 12 small", and does not change what is drawn.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <regex>

#include "device_memory.h"
#include "gpu/device_query.h"
#include "gpu/tensor/launch.h"
#include "trial.h"

namespace {

using namespace jaxrnn;

constexpr std::pair<Dtype, const char*> kDtypes[] = {
    {Dtype::kBfloat16, "bfloat16"}, {Dtype::kFloat16, "float16"}, {Dtype::kFloat32, "float32"}};

// Prints whatever is wrong, and returns how many things are.
int check(const CellInfo& cell, Dtype dtype, const Trial& trial, Mode second_run) {
  const auto pass = [&](const Problem& p, auto arrays) {
    launch_with_workspace(tensor_workspace(p).bytes(p), arrays, [&] {
      return gpu::launch_tensor(p, trial.plans[p.backward], arrays, nullptr);
    });
  };
  Case test(cell, dtype, trial.call, /*exact=*/false);
  const auto faults = test.faults(test.run<DeviceMemory>(pass, Mode::kInPlace),
                                  test.run<DeviceMemory>(pass, second_run));
  for (const std::string& fault : faults) std::printf("  WRONG: %s\n", fault.c_str());
  return faults.size();
}

void announce(const std::string& title, const CellInfo& cell, Dtype dtype, const Trial& trial) {
  const Call& call = trial.call;
  const Choice choice = describe(trial.plans[0], problem_of(cell, dtype, call, false));
  std::printf("%s: H %d, B %d, T %d; %s, %s\n", title.c_str(), call.hidden, call.batch, call.steps,
              choice.kernel.c_str(), choice.detail.c_str());
  std::fflush(stdout);
}

struct Subject {
  CellInfo cell;
  Dtype dtype;
  std::string name;
};

// The cells and types that have this shape on this device.
std::vector<Subject> subjects_of(int shape, const Device& device) {
  std::vector<Subject> subjects;
  for (const char* name : std::apply([](auto... c) { return std::array{c.kName...}; }, Cells{})) {
    const CellInfo cell = *find_cell(name);
    for (const auto& [dtype, dtype_name] : kDtypes) {
      const TrialSource source(cell, dtype, shape, device, 0);
      if (source.serves(false) || source.serves(true))
        subjects.push_back({cell, dtype, std::string(name) + " " + dtype_name});
    }
  }
  return subjects;
}

}  // namespace

int main(int count, char** arguments) try {
  const int stride = count > 1 ? std::atoi(arguments[1]) : 1;
  if (stride < 1) throw std::invalid_argument("usage: check_tensor [STRIDE [SEED [PATTERN]]]");
  std::mt19937 seeds(count > 2 ? std::atoi(arguments[2]) : 0);
  const std::regex pattern(count > 3 ? arguments[3] : "");
  Device device;
  require(gpu::describe_device(0, device));

  int trials = 0, faults = 0;
  for (int shape = 0; shape < kShapeCount; ++shape) {
    const auto attempt = [&](const Subject& subject, bool large) {
      const auto& [cell, dtype, name] = subject;
      const unsigned seed = seeds();
      const std::string title =
          name + " shape " + std::to_string(shape) + (large ? " large" : " small");
      if (!std::regex_search(title, pattern)) return;
      const auto trial = TrialSource(cell, dtype, shape, device, seed).draw(large);
      if (!trial && !large) throw std::logic_error("no problem was found for " + title);
      if (!trial) return;
      announce(title, cell, dtype, *trial);
      faults += check(cell, dtype, *trial, large || seed % 2 ? Mode::kInference : Mode::kApart);
      ++trials;
    };
    std::vector<Subject> subjects = subjects_of(shape, device);
    std::shuffle(subjects.begin(), subjects.end(), seeds);
    for (size_t i = 0; i < subjects.size(); i += stride) attempt(subjects[i], false);
    if (!subjects.empty()) attempt(subjects.back(), true);
  }
  std::printf("tensor-core kernels: %d cases, %d faults\n", trials, faults);
  return faults > 0 || trials == 0;
} catch (const std::exception& error) {
  std::printf("error: %s\n", error.what());
  return 1;
}
