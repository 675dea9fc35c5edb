// jaxrnn._cuda and jaxrnn._rocm
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <stdexcept>

#include "ffi/device_dict.h"
#include "ffi/targets.h"
#include "gpu/device_query.h"

namespace jaxrnn {
namespace {

namespace nb = nanobind;

nb::dict device(int ordinal) {
  Device found;
  if (const Failure failure = gpu::describe_device(ordinal, found))
    throw std::runtime_error(*failure);
  return to_dict(found);
}

// `limits` has any of a device's keys. None lifts them all.
void restrict(const std::optional<nb::dict>& limits) {
  gpu::restrict_devices({});
  if (!limits) return;
  nb::dict merged = device(0);
  merged.update(*limits);
  gpu::restrict_devices(to_device(merged));
}

}  // namespace

NB_MODULE(JAXRNN_MODULE, m) {
  m.def("targets", &Targets::capsules);
  m.def("device", &device, nb::arg("ordinal"));
  m.def("restrict", & restrict, nb::arg("limits").none());
}

}  // namespace jaxrnn
