// What the GPU kernels need of their arrays' addresses.
//
// XLA may pass a slice of a larger array in place, as an operand or as a result. Its address is
// then a multiple of the element's size and no more. A card stops at a vector access to such an
// address, and the process loses its context. So a call with such an array keeps its plan, and
// runs a variant of the kernel that moves those arrays one element at a time.
#pragma once

#include <string>

#include "plan/gpu_plan.h"
#include "program/failure.h"

namespace jaxrnn::gpu {

// Which kinds of array have one whose address is not a multiple of 16 bytes. Every kernel reads and
// writes the other kinds, such as states and lengths, one element at a time.
struct Misaligned {
  bool sequences = false;  // the inputs and outputs that have a number for each unit
  bool weights = false;    // the recurrent ones
};

Misaligned find_misaligned(const Problem& p, const Arrays& arrays);

// The source text of the plan's kernel, in the variant that takes such arrays. If the plan's kernel
// never moves them in vectors, that is the usual text, and nothing more is compiled.
std::string variant_source(const Problem& p, const GpuPlan& plan, const Device& device,
                           Misaligned misaligned);

// The kernels exchange 16-byte packets through a workspace, which has no room to spare for moving
// its start. XLA places a result inside another array only where the program copies it there, and
// nothing reads a workspace. So only a custom call that jaxrnn did not write can fail this check.
Failure check_workspace(const void* workspace);

}  // namespace jaxrnn::gpu
