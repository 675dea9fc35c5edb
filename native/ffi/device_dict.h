// A Device as Python sees it: a plain dict, which passes between the extension modules.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>

#include "plan/device.h"

namespace jaxrnn {

// Calls `visit(name, figure)` for the numbers that a dict may leave at their defaults.
template <class MaybeConstDevice, class Visit>
void for_optional_figures(MaybeConstDevice& device, Visit visit) {
  visit("weight_registers", device.weight_registers);
  visit("megahertz", device.rates.megahertz);
  visit("gigabytes_per_second", device.rates.gigabytes_per_second);
  visit("l2_bytes", device.rates.l2_bytes);
  visit("float64_ratio", device.rates.float64_ratio);
}

inline nanobind::dict to_dict(const Device& device) {
  nanobind::dict dict;
  dict["multiprocessors"] = device.multiprocessors;
  dict["shared_bytes"] = device.shared_bytes;
  dict["tensor_cores"] = device.tensor_cores;
  dict["cooperative"] = device.cooperative;
  dict["clusters"] = device.clusters;
  dict["warpgroups"] = device.warpgroups;
  dict["roles_apart"] = device.roles_apart;
  dict["matrix_cores"] = name_of(device.matrix_cores);
  for_optional_figures(device, [&](const char* name, int figure) { dict[name] = figure; });
  if (!device.barred.empty()) dict["barred"] = device.barred;
  if (device.only) dict["only"] = *device.only;
  return dict;
}

inline MatrixCores to_matrix_cores(const std::string& name) {
  for (const char* const& known : kMatrixCoresNames) {
    if (name == known) return static_cast<MatrixCores>(&known - kMatrixCoresNames);
  }
  throw nanobind::value_error(("no matrix cores are called " + name).c_str());
}

inline Device to_device(const nanobind::dict& dict) {
  using nanobind::cast;
  Device device{cast<int>(dict["multiprocessors"]),
                cast<int>(dict["shared_bytes"]),
                cast<bool>(dict["tensor_cores"]),
                cast<bool>(dict["cooperative"]),
                cast<decltype(Device::clusters)>(dict["clusters"]),
                cast<bool>(dict["warpgroups"]),
                cast<bool>(dict[dict.contains("roles_apart") ? "roles_apart" : "warpgroups"])};
  if (dict.contains("matrix_cores"))
    device.matrix_cores = to_matrix_cores(cast<std::string>(dict["matrix_cores"]));
  if (dict.contains("only")) device.only = cast<std::array<int, 2>>(dict["only"]);
  if (dict.contains("barred")) device.barred = cast<std::set<int>>(dict["barred"]);
  for_optional_figures(device, [&](const char* name, int& figure) {
    if (dict.contains(name)) figure = cast<int>(dict[name]);
  });
  return device;
}

}  // namespace jaxrnn
