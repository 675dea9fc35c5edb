// jaxrnn._cuda and jaxrnn._rocm
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <climits>
#include <stdexcept>

#include "ffi/capsules.h"
#include "ffi/device_dict.h"
#include "gpu/compile/images.h"
#include "gpu/device_query.h"
#include "gpu/expand/expand.h"
#include "gpu/matrix_check.h"
#include "gpu/to_half/to_half.h"

namespace jaxrnn {
namespace {

namespace nb = nanobind;

// Runs `work`, which may take long, without the GIL, and raises its failure.
template <class Work>
void run(Work work) {
  const nb::gil_scoped_release released;
  if (const Failure failure = work()) throw std::runtime_error(*failure);
}

nb::dict device(int ordinal) {
  Device found;
  run([&] { return gpu::describe_device(ordinal, found); });
  return to_dict(found);
}

// `limits` has any of a device's keys. None lifts them all.
void restrict(const std::optional<nb::dict>& limits) {
  if (!limits) return gpu::restrict_devices({});
  Device unlimited{INT_MAX, INT_MAX, true, true, {}, true, true};
  unlimited.clusters.fill(INT_MAX);
  unlimited.matrix_cores = MatrixCores::kMma;  // any but kNone leaves the device its own
  nb::dict merged = to_dict(unlimited);
  merged.update(*limits);
  gpu::restrict_devices(to_device(merged));
}

// Paths come as bytes, since they need not be UTF-8.
gpu::Toolchain to_toolchain(const nb::tuple& fields) {
  const auto path = [](nb::handle bytes) { return nb::cast<nb::bytes>(bytes).c_str(); };
  gpu::Toolchain toolchain{{}, nb::cast<std::string>(fields[1]), path(fields[2])};
  for (const nb::handle library : fields[0]) toolchain.libraries.push_back(path(library));
  return toolchain;
}

std::string compiler(const nb::tuple& fields) {
  const gpu::Toolchain toolchain = to_toolchain(fields);
  const gpu::Compiler* found = nullptr;
  run([&] { return gpu::Compiler::find(toolchain.libraries, toolchain.advice, found); });
  return found->title;
}

nb::tuple compile(const nb::tuple& fields, const std::string& source,
                  const std::string& architecture, const gpu::Headers& headers) {
  const gpu::Toolchain toolchain = to_toolchain(fields);
  gpu::Compiled compiled;
  bool hit = false;
  // This serves work on the kernels, so unlike a handler's error, its own ends with the whole log.
  run([&] {
    const Failure failure =
        gpu::build_image(toolchain, source, architecture, headers, compiled, hit);
    return failure && !compiled.log.empty() ? *failure + "\n" + compiled.log : failure;
  });
  return nb::make_tuple(nb::bytes(compiled.image.data(), compiled.image.size()), compiled.log, hit);
}

}  // namespace

NB_MODULE(JAXRNN_MODULE, m) {
  m.def("targets", &target_capsules);
  m.def("device", &device, nb::arg("ordinal"));
  m.def("restrict", & restrict, nb::arg("limits").none());
  m.def("finish_prefetching", &gpu::finish_prefetching, nb::call_guard<nb::gil_scoped_release>());
  m.def("expand_sources", &gpu::expand_sources);
  m.def("matrix_check_source",
        [](const std::string& cores) { return gpu::matrix_check_source(to_matrix_cores(cores)); });
  m.attr("to_half_source") = gpu::kToHalfSource;
  m.def("headers", &gpu::embedded_headers);

  m.def("use_toolchain", [](const nb::tuple& fields) { gpu::use_toolchain(to_toolchain(fields)); });
  m.def("compiler", &compiler);
  m.def("compile", &compile);
}

}  // namespace jaxrnn
