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
  bool preferred;      // false where the XLA lowering is faster
  std::string reason;
  std::vector<std::pair<const char*, int64_t>> figures = {};  // `detail` as data
};

}  // namespace jaxrnn
