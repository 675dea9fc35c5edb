// A module's FFI handlers, as `jax.ffi.register_ffi_target` takes them.
#pragma once

#include <nanobind/nanobind.h>

#include "ffi/targets.h"

namespace jaxrnn {

inline nanobind::dict target_capsules() {
  nanobind::dict targets;
  for (const auto& [name, stages] : Targets::table()) {
    nanobind::dict capsules;
    for (const auto& [stage, handler] : {std::pair{"execute", stages.execute},
                                         {"initialize", stages.initialize},
                                         {"instantiate", stages.instantiate}}) {
      if (handler) capsules[stage] = nanobind::capsule(reinterpret_cast<void*>(handler));
    }
    targets[name.c_str()] = capsules;
  }
  return targets;
}

}  // namespace jaxrnn
