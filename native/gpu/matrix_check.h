// Checks a card's matrix cores before the portable kernel relies on them. Most of the cards that
// get that kernel have never run it, and a wrong lane layout would give wrong results in silence.
#pragma once

#include <string>

#include "plan/device.h"

namespace jaxrnn::gpu {

std::string matrix_check_source(MatrixCores cores);

// Whether they multiply two known tiles rightly. The first call for a device runs one small kernel
// on a stream of its own, waits for it, and warns on the standard error if the answer is no.
bool matrix_cores_work(int ordinal);

}  // namespace jaxrnn::gpu
