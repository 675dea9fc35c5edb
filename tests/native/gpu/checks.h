// The checks of the GPU's kernels, as jobs that any process can take.
#pragma once

#include "case.h"
#include "gpu/card.h"
#include "plan/hand_over.h"

namespace jaxrnn {

struct Job {
  std::string title, detail;
  std::function<Faults()> run;
};
using Jobs = std::vector<Job>;

void add_tensor_jobs(const std::vector<TestCell>& cells, const Device& device, int stride,
                     unsigned seed, Jobs& jobs);
void add_feature_jobs(const std::vector<TestCell>& cells, const Device& device, int stride,
                      unsigned seed, Jobs& jobs);
void add_backup_jobs(const std::vector<TestCell>& cells, const Device& device, int stride,
                     Jobs& jobs);
void add_portable_jobs(const std::vector<TestCell>& cells, Jobs& jobs);
void add_matrix_jobs(const std::vector<TestCell>& cells, int stride, unsigned seed, Jobs& jobs);
void add_ragged_jobs(const std::vector<TestCell>& cells, const Device& device, Jobs& jobs);
void add_sliced_jobs(const std::vector<TestCell>& cells, const Device& device, Jobs& jobs);
void add_expand_jobs(Jobs& jobs);
void add_to_half_jobs(Jobs& jobs);

// Launches passes, and keeps the last one's workspace, which must outlive the next `fetch`.
class Launcher {
 public:
  // Given a problem and the words of its room, it plans the backup in the planner's place.
  using BackupPlanner = std::function<BackupPlan(const Problem&, int64_t)>;

  explicit Launcher(const Device& device, BackupPlanner backup_of = {})
      : device_(device), backup_of_(backup_of) {}

  void launch(const Problem& p, const GpuPlan& plan, Arrays arrays,
              const std::optional<TensorPlan>& spare = {});

  // Runs a forward pass as a window of one step and a window of the rest. A third window, which is
  // told that rows were left, must then change nothing.
  void launch_windows(Problem p, const GpuPlan& plan, Arrays arrays);

  // After a `fetch`: whether any pass since the last such call left steps to its backup.
  bool handed_over();
  const std::vector<int32_t>& workspace() const { return workspace_; }

 private:
  const Device device_;
  const BackupPlanner backup_of_;
  std::vector<int32_t> workspace_;
  std::optional<int64_t> unfinished_at_;
  bool handed_over_ = false;
};

// Runs each pass by the plan that `plan_of` gives it, in place and then in the mode `again`. That
// second run takes slices, unless they would need more kernels to be compiled. If `thorough`,
// float32 on the tensor cores then runs in windows, and at every spread of magnitudes.
Faults check_on_card(const TestCell& cell, const Call& call, bool exact, Mode again,
                     const Device& device, const std::function<GpuPlan(const Problem&)>& plan_of,
                     bool thorough = true);

}  // namespace jaxrnn
