// What HIP does not report of AMD's cards.
#pragma once

#include <string_view>

#include "plan/matrix_layout.h"

namespace jaxrnn {

struct AmdFamily {
  std::string_view prefix;  // of its architectures, such as "gfx90a:sramecc+:xnack-"
  MatrixCores matrix_cores;
  // A thread has 256 registers, and from gfx90a on CDNA as many again that the matrix cores can
  // read.
  int weight_registers;
  // For the estimates alone, from the data sheets of a typical card.
  int transfers;  // of its memory, in one of the clocks that HIP reports
  int float64_ratio;
};

// An architecture that is not listed, older or newer, has no matrix instruction or another one.
constexpr AmdFamily kAmdFamilies[] = {
    {"gfx90a", MatrixCores::kMfma, 256, 2, 1},   {"gfx94", MatrixCores::kMfma, 256, 4, 1},
    {"gfx950", MatrixCores::kMfma, 256, 4, 1},   {"gfx110", MatrixCores::kWmma11, 64, 16, 32},
    {"gfx115", MatrixCores::kWmma11, 64, 8, 32}, {"gfx120", MatrixCores::kWmma12, 80, 16, 32},
    {"gfx9", MatrixCores::kNone, 64, 2, 2},      {"", MatrixCores::kNone, 64, 16, 16},
};

inline AmdFamily amd_family(std::string_view architecture) {
  const AmdFamily* family = kAmdFamilies;
  while (architecture.substr(0, family->prefix.size()) != family->prefix) ++family;
  return *family;
}

}  // namespace jaxrnn
