// Checks the XLA buffers of sequence_expand, or of its gradient, and turns them into an Expansion.
#pragma once

#include <utility>

#include "plan/expansion.h"
#include "xla/ffi/api/ffi.h"

namespace jaxrnn {

namespace ffi = xla::ffi;

// Operands: input, repeats, offsets (shape [0] if absent). Results: output, starts, scratch.
template <class Binding>
auto bind_expansion(Binding&& binding) {
  return std::move(binding).RemainingArgs().RemainingRets();
}

ffi::ErrorOr<Expansion> decode_expansion(ffi::RemainingArgs args, ffi::RemainingRets rets,
                                         bool gradient, bool on_gpu);

}  // namespace jaxrnn
