// float32 rows as float16 and a power of two each, on a CUDA device. No size may be 0.
#pragma once

#include "gpu/compile/module.h"
#include "gpu/to_half/call.h"

namespace jaxrnn::gpu {

// The text of the module that a launch needs.
constexpr const char* kToHalfSource = "#include \"gpu/to_half/kernels.cuh\"\n";

Failure launch_to_half(const Module& module, const ToHalf& arrays, Stream stream);

}  // namespace jaxrnn::gpu
