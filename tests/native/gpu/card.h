// The GPU that the checks run on: cuda_card.cc for a real one, or emulated/card.cc.
#pragma once

#include "placement.h"
#include "plan/device.h"

namespace jaxrnn {

// Comes before any other use of it.
Device open_card();

// The emulated card has every vendor's instruction.
bool card_runs(MatrixCores cores);

// Each array is an allocation with no slack, so that a sanitizer sees its ends. `fetch` waits for
// the kernels, reports their errors, and frees what was placed.
Memory& card_memory();

inline Memory& sliced_card_memory() {
  static SlicedMemory sliced(card_memory());
  return sliced;
}

}  // namespace jaxrnn
