// Checks the GPU's kernels against float64, without XLA, on a GPU or on the emulated one.
//
//   check_gpu PROGRAMS CLAIMS [STRIDE [SEED [PATTERN]]]
//
// Processes that share the folder CLAIMS share the work. check_tensor.cc explains STRIDE. PATTERN
// is a regular expression that picks among the titles, such as "gru float32 shape 12 apart small"
// or "portable", and does not change what is drawn.
#include <sys/stat.h>

#include <cerrno>
#include <cstdio>
#include <regex>

#include "gpu/checks.h"

int main(int count, char** arguments) try {
  using namespace jaxrnn;
  const int stride = count > 3 ? std::atoi(arguments[3]) : 1;
  if (count < 3 || stride < 1)
    require("usage: check_gpu PROGRAMS CLAIMS [STRIDE [SEED [PATTERN]]]");
  const std::vector<TestCell> cells = read_cells(arguments[1]);
  const std::regex pattern(count > 5 ? arguments[5] : "");
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  Jobs jobs;
  const unsigned seed = count > 4 ? std::atoi(arguments[4]) : 0;
  const Device device = open_card();
  add_tensor_jobs(cells, device, stride, seed, jobs);
  add_feature_jobs(cells, device, stride, seed, jobs);
  add_ragged_jobs(cells, device, jobs);
  add_sliced_jobs(cells, device, jobs);
  add_backup_jobs(cells, device, stride, jobs);
  add_portable_jobs(cells, jobs);
  add_matrix_jobs(cells, stride, seed, jobs);
  add_expand_jobs(jobs);
  add_to_half_jobs(jobs);

  int matches = 0, wrong = 0;
  for (const Job& job : jobs) {
    if (!std::regex_search(job.title, pattern)) continue;
    if (mkdir((arguments[2] + ("/" + std::to_string(matches++))).c_str(), 0700)) {
      if (errno == EEXIST) continue;
      require(arguments[2] + (": " + std::string(std::strerror(errno))));
    }
    std::printf("%s: %s\n", job.title.c_str(), job.detail.c_str());
    for (const std::string& fault : job.run()) {
      std::printf("WRONG: %s: %s\n", job.title.c_str(), fault.c_str());
      ++wrong;
    }
  }
  if (!matches) require("no title matches the pattern");
  return wrong > 0;
} catch (const std::exception& error) {
  std::printf("error: %s\n", error.what());
  return 1;
}
