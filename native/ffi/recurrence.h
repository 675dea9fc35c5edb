// Checks the recurrence's XLA buffers and turns them into a Problem and its arrays.
#pragma once

#include <string_view>

#include "plan/problem.h"
#include "xla/ffi/api/ffi.h"

namespace jaxrnn {

namespace ffi = xla::ffi;

template <class Arrays>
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

ffi::ErrorOr<Call<ForwardArrays>> decode_forward(ffi::RemainingArgs args, ffi::RemainingRets rets,
                                                 ffi::Dictionary attrs, WorkspaceRule workspace);

ffi::ErrorOr<Call<BackwardArrays>> decode_backward(ffi::RemainingArgs args, ffi::RemainingRets rets,
                                                   ffi::Dictionary attrs, WorkspaceRule workspace);

}  // namespace jaxrnn
