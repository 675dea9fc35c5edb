// What the planner knows of a GPU.
#pragma once

#include <array>
#include <optional>
#include <set>

namespace jaxrnn {

constexpr int kLargestCluster = 16;

struct Device {
  int multiprocessors;
  int shared_bytes;   // the most that one block may use
  bool tensor_cores;  // whether the tensor-core kernels run here: NVIDIA, sm_80 and later
  bool cooperative;   // whether a launch can demand that all its blocks run at once
  // clusters[n]: how many clusters of n blocks run at once, one block to a multiprocessor.
  std::array<int, kLargestCluster + 1> clusters;
  // Hopper has both. They are apart so that a Hopper can be made to run other cards' kernels.
  bool warpgroups = false;   // whether it has wgmma
  bool roles_apart = false;  // whether it has setmaxnreg, which gives each warp role its own warps
  // For timing a plan that the planner would not choose: the one (shape, tiles) allowed, if any.
  std::optional<std::array<int, 2>> only = {};
  std::set<int> barred = {};  // shapes that are left out, to test or time the others
};

// Assumed when a program is lowered for a platform whose device is not at hand.
inline const Device kTypicalCudaDevice{108, 163 * 1024, true, true, {}};
inline const Device kTypicalRocmDevice{104, 64 * 1024, false, true, {}};

}  // namespace jaxrnn
