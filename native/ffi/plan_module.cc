// jaxrnn._plan: every back end's planner. It needs no GPU, so any machine can lower for any other.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "ffi/device_dict.h"
#include "plan/cpu_plan.h"
#include "plan/gpu_plan.h"

namespace jaxrnn {
namespace {

namespace nb = nanobind;

Dtype to_dtype(const std::string& name) {
  if (name == "float16") return Dtype::kFloat16;
  if (name == "bfloat16") return Dtype::kBfloat16;
  if (name == "float32") return Dtype::kFloat32;
  if (name == "float64") return Dtype::kFloat64;
  throw nb::value_error(("no kernel computes in " + name).c_str());
}

Problem to_problem(const nb::dict& dict) {
  const auto name = nb::cast<std::string>(dict["cell"]);
  const auto cell = find_cell(name);
  if (!cell) throw nb::value_error(("no kernel has a cell named " + name).c_str());
  Problem p{*cell,
            to_dtype(nb::cast<std::string>(dict["dtype"])),
            nb::cast<bool>(dict["backward"]),
            nb::cast<bool>(dict["exact"]),
            nb::cast<int64_t>(dict["groups"]),
            nb::cast<int64_t>(dict["batch"]),
            nb::cast<int64_t>(dict["steps"]),
            nb::cast<int64_t>(dict["hidden"])};
  p.inference = dict.contains("inference") && nb::cast<bool>(dict["inference"]);
  return p;
}

nb::tuple workspace(const nb::dict& problem, const std::string& platform) {
  const Workspace w = (platform == "cpu" ? cpu_workspace : gpu_workspace)(to_problem(problem));
  return nb::make_tuple(w.fixed, w.per_group, w.per_row);
}

nb::dict plan(const nb::dict& problem, const std::string& platform,
              const std::optional<nb::dict>& device) {
  const Problem p = to_problem(problem);
  const Device typical = platform == "rocm" ? kTypicalRocmDevice : kTypicalCudaDevice;
  const Choice choice =
      platform == "cpu" ? cpu_choice(p) : gpu_choice(p, device ? to_device(*device) : typical);
  nb::dict dict;
  dict["kernel"] = choice.kernel;
  dict["detail"] = choice.detail;
  dict["preferred"] = choice.preferred;
  dict["reason"] = choice.reason;
  return dict;
}

}  // namespace

NB_MODULE(_plan, m) {
  m.def("workspace", &workspace, nb::arg("problem"), nb::arg("platform"));
  m.def("plan", &plan, nb::arg("problem"), nb::arg("platform"),
        nb::arg("device").none() = nb::none());
}

}  // namespace jaxrnn
