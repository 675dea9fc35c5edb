// Launches the kernels of call.h on a CUDA device with tensor cores. No size may be 0.
#pragma once

#include "gpu/compile/module.h"
#include "gpu/to_half/call.h"

namespace jaxrnn::gpu {

// The text of the module that a launch needs.
constexpr const char* kToHalfSource = "#include \"gpu/to_half/kernels.cuh\"\n";

Failure launch_to_half(const Module& module, const ToHalf& arrays, Stream stream);

Failure launch_to_half(const Module& module, const ColumnsToHalf& arrays, Stream stream);

Failure launch_finish(const Module& module, const Finish& arrays, Stream stream);

}  // namespace jaxrnn::gpu
