// jaxrnn._plan: every back end's planner. It needs no GPU, so any machine can lower for any other.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ffi/device_dict.h"
#include "plan/amd_families.h"
#include "plan/cpu_plan.h"
#include "plan/kernel_source.h"
#include "plan/matrix_plan.h"
#include "plan/tensor_cost.h"
#include "program/program.h"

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

const Program* to_program(const std::vector<int64_t>& words) {
  const Program* program;
  if (const Failure failure = intern_program(words.data(), words.size(), program))
    throw nb::value_error(failure->c_str());
  return program;
}

Problem to_problem(const nb::dict& dict) {
  const Program* program = to_program(nb::cast<std::vector<int64_t>>(dict["program"]));
  Problem p{program,
            program->cell,
            to_dtype(nb::cast<std::string>(dict["dtype"])),
            program->backward,
            nb::cast<bool>(dict["exact"]),
            nb::cast<int64_t>(dict["groups"]),
            nb::cast<int64_t>(dict["batch"]),
            nb::cast<int64_t>(dict["steps"]),
            nb::cast<int64_t>(dict["hidden"])};
  p.inference = dict.contains("inference") && nb::cast<bool>(dict["inference"]);
  p.ragged = dict.contains("ragged") && nb::cast<bool>(dict["ragged"]);
  p.is_window = dict.contains("window") && nb::cast<bool>(dict["window"]);
  p.features = dict.contains("features") ? nb::cast<int64_t>(dict["features"]) : 0;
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
  const Device gpu = device ? to_device(*device) : typical;
  const Choice choice = platform == "cpu" ? cpu_choice(p) : gpu_choice(p, gpu);
  nb::dict dict;
  if (choice.microseconds) {  // with the sizes and the device that the estimate assumes
    const Problem a = with_typical_sizes(p);
    dict["microseconds"] = choice.microseconds;
    dict["sizes"] = nb::make_tuple(a.groups, a.batch, a.steps, a.hidden);
    dict["device"] = to_dict(gpu);
  }
  dict["kernel"] = choice.kernel;
  dict["detail"] = choice.detail;
  dict["preferred"] = choice.preferred;
  dict["reason"] = choice.reason;
  nb::dict figures;
  for (const auto& [name, figure] : choice.figures) figures[name] = figure;
  dict["figures"] = figures;
  return dict;
}

// The source of every kernel that can take the problem on the device, by its title.
nb::dict sources(const nb::dict& problem, const nb::dict& limits) {
  const Problem p = to_problem(problem);
  const Device device = to_device(limits);
  nb::dict found;
  for (int shape = 0; shape < kShapeCount; ++shape) {
    if (const auto plan = fit_shape(p, device, shape, std::max(kShapes[shape].tiles, 1)))
      found[("shape " + std::to_string(shape)).c_str()] = kernel_source(p, *plan, device);
  }
  if (const auto hand_over = plan_hand_over(p, device, plan_gpu(p, device))) {
    if (std::holds_alternative<BackupPlan>(hand_over->plan))
      found["backup"] = kernel_source(p, *hand_over, device);
  }
  if (p.features && (found.size() == 0 || p.dtype != Dtype::kFloat32)) return found;  // no backup
  const PortablePlan plan = plan_portable(p, device);
  constexpr const char* kTitles[] = {"portable general", "portable resident", "pointwise",
                                     "portable matrix"};
  found[kTitles[static_cast<int>(plan.kind)]] = kernel_source(p, plan, device);
  return found;
}

// The microseconds of every tensor-core plan, by (shape, tiles), with the constants in `table`. On
// a device without those, of every portable plan on matrix cores, by (units, slices).
nb::dict estimates(const nb::dict& problem, const nb::dict& device, const nb::dict& table) {
  StepCosts costs;
#define COST(name, value) costs.name = nb::cast<double>(table[#name]);
#include "plan/step_costs.h"
#undef COST
  const Problem p = to_problem(problem);
  nb::dict found;
  const Device gpu = to_device(device);
  for (const TensorPlan& plan : tensor_plans(p, gpu))
    found[nb::make_tuple(plan.shape, plan.tiles)] = tensor_microseconds(p, plan, gpu.rates, costs);
  if (gpu.tensor_cores) return found;
  for (const PortablePlan& plan : matrix_plans(p, gpu, costs))
    found[nb::make_tuple(plan.units, plan.matrix.slices)] =
        p.steps * plan.step_clocks / kClocksPerMicrosecond;
  return found;
}

// What a pass has to do, from which jaxrnn/_cost/time_loops.py estimates its time. A GPU's `device`
// adds the planner's own estimate, for the kernels that have one. All sizes must be positive.
nb::dict work(const nb::dict& problem, const std::optional<nb::dict>& limits) {
  const Problem p = to_problem(problem);
  std::vector<std::string> operations;
  for (const Operation& operation : p.program->operations) {
    if (info(operation.code).operands) operations.push_back(info(operation.code).name);
  }
  std::vector<std::vector<int64_t>> matrices;
  for (const ProductShape& shape : p.program->products)
    matrices.push_back({shape.rows(p.hidden), shape.columns(p.hidden)});
  nb::dict dict;
  dict["operations"] = operations;
  dict["matrices"] = matrices;
  dict["reductions"] = p.cell.reductions;
  dict["sequences"] = p.cell.slots + p.cell.stores;
  dict["cpu_nanoseconds"] = cpu_nanoseconds(p);
  if (!limits) return dict;
  const Device device = to_device(*limits);
  const GpuPlan plan = plan_gpu(p, device);
  if (const auto* tensor = std::get_if<TensorPlan>(&plan)) {
    dict["tensor_microseconds"] = tensor->microseconds;
    with_layout(p, tensor->shape, [&](const auto& layout) {
      dict["launches"] = layout.grid() ? tensor->waves : 1;
      // Whether the kernel may spend its whole time and still leave work to the backup: it stops
      // single rows, or runs one group and refuses another's weights.
      dict["hands_over_part"] = stops_rows(layout) || p.groups > 1;
    });
    if (const auto hand_over = plan_hand_over(p, device, plan))
      dict["backup_microseconds"] = p.steps * hand_over->step_clocks / kClocksPerMicrosecond;
  } else if (const auto& other = std::get<PortablePlan>(plan); other.step_clocks > 0) {
    dict["resident_clocks"] = p.steps * other.step_clocks;
  }
  return dict;
}

}  // namespace

NB_MODULE(_plan, m) {
  nb::dict operations, limits, costs;
#define COST(name, value) costs[#name] = StepCosts{}.name;
#include "plan/step_costs.h"
#undef COST
  for (const CodeInfo& code : kCodes) operations[code.name] = &code - kCodes;
  limits["gates"] = kMostGates, limits["states"] = kMostStates, limits["vectors"] = kMostVectors;
  limits["sequences"] = kMostSequences, limits["operations"] = kMostOperations;
  limits["products"] = kMostProducts, limits["gates in one product"] = kMostProductGates;
  m.attr("format") = kProgramFormat;
  m.attr("operations") = operations;
  m.attr("limits") = limits;
  m.attr("costs") = costs;
  m.def("estimates", &estimates, nb::arg("problem"), nb::arg("device"), nb::arg("costs"));
  m.def("gains_by_features", [](const nb::dict& problem, const nb::dict& device) {
    return gains_by_features(to_problem(problem), to_device(device));
  });
  m.def("amd_limits", [](const std::string& architecture) {
    const AmdFamily family = amd_family(architecture);
    nb::dict dict;
    dict["matrix_cores"] = name_of(family.matrix_cores);
    dict["weight_registers"] = family.weight_registers;
    return dict;
  });
  m.def("reads", [](const std::vector<int64_t>& words, size_t input) {
    return to_program(words)->reads(input);
  });
  m.def("sources", &sources, nb::arg("problem"), nb::arg("device"));
  m.def("work", &work, nb::arg("problem"), nb::arg("device").none());
  m.def("workspace", &workspace, nb::arg("problem"), nb::arg("platform"));
  m.def("plan", &plan, nb::arg("problem"), nb::arg("platform"),
        nb::arg("device").none() = nb::none());
}

}  // namespace jaxrnn
