// The checks of the GPU's kernels, as jobs that any process can take.
#pragma once

#include "case.h"
#include "gpu/card.h"
#include "plan/gpu_plan.h"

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
void add_portable_jobs(const std::vector<TestCell>& cells, Jobs& jobs);
void add_ragged_jobs(const std::vector<TestCell>& cells, const Device& device, Jobs& jobs);
void add_sliced_jobs(const std::vector<TestCell>& cells, const Device& device, Jobs& jobs);
void add_expand_jobs(Jobs& jobs);
void add_to_half_jobs(Jobs& jobs);

// `workspace` must outlive the next `fetch`.
void launch_on_card(const Problem& p, const GpuPlan& plan, const Device& device, Arrays arrays,
                    std::vector<uint8_t>& workspace);

// Runs each pass by the plan that `plan_of` gives it, in place and then in the mode `again`. That
// second run takes slices, unless they would need more kernels to be compiled.
Faults check_on_card(const TestCell& cell, const Call& call, bool exact, Mode again,
                     const Device& device, const std::function<GpuPlan(const Problem&)>& plan_of);

}  // namespace jaxrnn
