// Checks the recurrence's XLA buffers and turns them into a Problem and its arrays.
#pragma once

#include <optional>

#include "plan/problem.h"
#include "xla/ffi/api/ffi.h"

namespace jaxrnn {

namespace ffi = xla::ffi;

struct Call {
  Problem problem;
  Arrays arrays;
};

// Adds the operands, results and attributes that every platform's handlers take.
template <class Binding>
auto bind_recurrence(Binding&& binding) {
  return std::move(binding).RemainingArgs().RemainingRets().Attrs();
}

// Says how much workspace a back end needs.
using WorkspaceRule = Workspace (*)(const Problem&);

// Serves both passes: the program says which this is.
ffi::ErrorOr<Call> decode(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attrs,
                          WorkspaceRule workspace);

// The problem as it was lowered, for a stage that sees no buffers. Nothing if a size was symbolic
// or is 0, or if the call is malformed, which `decode` then reports.
std::optional<Problem> problem_from_attributes(ffi::Dictionary attrs);

}  // namespace jaxrnn
