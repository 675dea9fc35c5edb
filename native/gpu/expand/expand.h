// sequence_expand and its gradient, on any CUDA or HIP device. The output must not be empty.
#pragma once

#include <map>
#include <string>

#include "gpu/compile/module.h"
#include "plan/expansion.h"

namespace jaxrnn::gpu {

// The text of the module that a launch needs. Only the gradient's depends on the type.
std::string expand_source(Dtype dtype, bool gradient);

// Every such text, by a title.
std::map<std::string, std::string> expand_sources();

Failure launch_expand(const Module& module, const Expansion& e, Stream stream);
Failure launch_sum_copies(const Module& module, const Expansion& e, Stream stream);

}  // namespace jaxrnn::gpu
