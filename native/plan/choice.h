// A plan, as `jaxrnn.explain` and the lowering see it.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace jaxrnn {

struct Choice {
  std::string kernel;  // "block", "cluster", "grid", "portable", "pointwise" or "cpu"
  std::string detail;  // its tiles, in words
  bool preferred;      // false where the XLA lowering is known to be faster without an estimate
  std::string reason;
  std::vector<std::pair<const char*, int64_t>> figures = {};  // `detail` as data
  // If it is not 0, the kernel's estimated time, which the caller weighs against XLA's scan.
  double microseconds = 0;
};

}  // namespace jaxrnn
