// A Device as Python sees it: a plain dict, which passes between the extension modules.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/set.h>

#include "plan/device.h"

namespace jaxrnn {

inline nanobind::dict to_dict(const Device& device) {
  nanobind::dict dict;
  dict["multiprocessors"] = device.multiprocessors;
  dict["shared_bytes"] = device.shared_bytes;
  dict["tensor_cores"] = device.tensor_cores;
  dict["cooperative"] = device.cooperative;
  dict["clusters"] = device.clusters;
  dict["warpgroups"] = device.warpgroups;
  dict["roles_apart"] = device.roles_apart;
  if (!device.barred.empty()) dict["barred"] = device.barred;
  if (device.only) dict["only"] = *device.only;
  return dict;
}

inline Device to_device(const nanobind::dict& dict) {
  using nanobind::cast;
  return {
      cast<int>(dict["multiprocessors"]),
      cast<int>(dict["shared_bytes"]),
      cast<bool>(dict["tensor_cores"]),
      cast<bool>(dict["cooperative"]),
      cast<decltype(Device::clusters)>(dict["clusters"]),
      cast<bool>(dict["warpgroups"]),
      cast<bool>(dict[dict.contains("roles_apart") ? "roles_apart" : "warpgroups"]),
      dict.contains("only") ? std::optional(cast<std::array<int, 2>>(dict["only"])) : std::nullopt,
      dict.contains("barred") ? cast<std::set<int>>(dict["barred"]) : std::set<int>()};
}

}  // namespace jaxrnn
