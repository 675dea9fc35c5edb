// What the handlers for CUDA and ROCm share.
//
// `instantiate` starts to compile, so that a program's kernels compile side by side. `initialize`
// waits for that and loads, before a capture or a collective has begun. `execute` launches.
#pragma once

#include "gpu/compile/driver.h"
#include "xla/ffi/api/ffi.h"

namespace jaxrnn {

namespace ffi = xla::ffi;

template <ffi::ExecutionStage kStage>
auto bind_device() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::DeviceOrdinal>()
      .template Ctx<ffi::PlatformStream<gpu::Stream>>();
}

// Runs `work` with the device current, and turns its Failure into XLA's.
template <class Work>
ffi::Error on_device(int ordinal, const char* prefix, Work work) {
  const gpu::driver::Scope scope(ordinal);
  const Failure failure = scope.failure ? scope.failure : work();
  return failure ? ffi::Error::Internal(prefix + *failure) : ffi::Error::Success();
}

}  // namespace jaxrnn
