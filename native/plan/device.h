// What the planner knows of a GPU.
#pragma once

#include <array>
#include <optional>
#include <set>

#include "plan/matrix_layout.h"

namespace jaxrnn {

constexpr int kLargestCluster = 16;

// As Python and a kernel's source text spell them.
constexpr const char* kMatrixCoresNames[] = {"None", "MmaFloat16", "Mma",
                                             "Mfma", "Wmma11",     "Wmma12"};

inline const char* name_of(MatrixCores cores) { return kMatrixCoresNames[static_cast<int>(cores)]; }

// How fast a card is. The defaults are those of the *rated* card, an H200, on which the constants
// of all estimates were measured.
struct CardRates {
  int megahertz = 1980;
  int gigabytes_per_second = 4814;  // of its memory
  int l2_bytes = 60 << 20;
  int float64_ratio = 2;  // the time of a multiply-add in float64 over that in float32

  // The time of a clock, and of a byte of memory, over the rated card's.
  double slowness() const { return 1.0 * CardRates{}.megahertz / megahertz; }
  double memory_slowness() const {
    return 1.0 * CardRates{}.gigabytes_per_second / gigabytes_per_second;
  }
};

// From what a driver reports. A figure that it does not know, and gives as 0, stays the rated
// card's.
inline CardRates reported_rates(int kilohertz, int memory_kilohertz, int bits_per_memory_clock,
                                int l2_bytes, int float64_ratio) {
  const auto known = [](double figure, int rated) {
    return figure >= 1 ? static_cast<int>(figure) : rated;
  };
  const CardRates rated;
  return {known(kilohertz / 1e3, rated.megahertz),
          known(memory_kilohertz / 8e6 * bits_per_memory_clock, rated.gigabytes_per_second),
          known(l2_bytes, rated.l2_bytes), known(float64_ratio, rated.float64_ratio)};
}

struct Device {
  int multiprocessors;
  int shared_bytes;   // the most that one block may use
  bool tensor_cores;  // whether the tensor-core kernels run here: NVIDIA, sm_80 and later
  bool cooperative;   // whether a launch can demand that all its blocks run at once
  // clusters[n]: how many clusters of n blocks run at once, one block to a multiprocessor.
  std::array<int, kLargestCluster + 1> clusters;
  // Hopper has both. They are apart so that a Hopper can be made to run other cards' kernels.
  // Blackwell has setmaxnreg too, but there NVRTC 13.5 spills registers in kernels that use it.
  bool warpgroups = false;   // whether it has wgmma
  bool roles_apart = false;  // whether it has setmaxnreg, which gives each warp role its own warps
  MatrixCores matrix_cores = MatrixCores::kNone;  // what the portable kernel multiplies with
  int weight_registers = 128;  // of a thread, in which the portable kernel may keep weights
  CardRates rates = {};
  // For timing a plan that the planner would not choose: the one (shape, tiles) allowed, if any.
  // For the portable kernel on matrix cores, it is (units, slices).
  std::optional<std::array<int, 2>> only = {};
  std::set<int> barred = {};  // shapes that are left out, to test or time the others
};

// Assumed when a program is lowered for a platform whose device is not at hand.
inline const Device kTypicalCudaDevice{108, 163 * 1024, true,  true,
                                       {},  false,      false, MatrixCores::kMma};
inline const Device kTypicalRocmDevice{104,   64 * 1024,          false, true, {}, false,
                                       false, MatrixCores::kMfma, 256};

}  // namespace jaxrnn
