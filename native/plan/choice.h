// A plan, as `jaxrnn.explain` and the lowering see it.
#pragma once

#include <string>

namespace jaxrnn {

struct Choice {
  std::string kernel;  // "block", "cluster", "grid", "portable" or "cpu"
  std::string detail;  // its tiles
  bool preferred;      // false where the XLA lowering is faster
  std::string reason;
};

}  // namespace jaxrnn
