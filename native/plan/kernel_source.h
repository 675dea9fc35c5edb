// The text that compiles to a plan's kernels: a printed cell, a few constants, and a time loop.
#pragma once

#include <string>

#include "plan/hand_over.h"

namespace jaxrnn {

// It depends on the program, the type, H and the plan's shape, and on no other size.
std::string kernel_source(const Problem& p, const GpuPlan& plan, const Device& device);
std::string kernel_source(const Problem& p, const HandOver& hand_over, const Device& device);

}  // namespace jaxrnn
