#include "plan/kernel_source.h"

#include "plan/ragged_plan.h"
#include "program/print.h"

namespace jaxrnn {
namespace {

std::string constant(const char* type, const char* name, int64_t value) {
  return std::string("constexpr ") + type + " " + name + " = " + std::to_string(value) + ";\n";
}

}  // namespace

std::string kernel_source(const Problem& p, const GpuPlan& plan, const Device& device) {
  constexpr const char* kReals[] = {"Half", "Bfloat16", "float", "double"};  // by Dtype
  const auto* tensor = std::get_if<TensorPlan>(&plan);
  const std::string constants =
      tensor ? constant("int", "kShape", tensor->shape) + constant("int", "kHidden", p.hidden) +
                   constant("bool", "kRolesApart", device.roles_apart)
             : constant("int", "kKind", static_cast<int>(std::get<PortablePlan>(plan).kind));
  const std::string family = tensor ? "tensor" : "portable";
  const bool ordered = tensor && orders_rows(p, *tensor, plan_spare(p, device, plan).has_value());
  // The loop's name tells the passes apart in a profile.
  return "#define JAXRNN_LOOP " + family + (p.backward ? "_backward" : "_forward") +
         "\n#define JAXRNN_ORDERED " + std::to_string(ordered) +
         "\n#include \"gpu/cell.cuh\"\nnamespace jaxrnn::gpu::chosen {\nusing Real = " +
         kReals[static_cast<int>(p.dtype)] + ";\n" + constants + print_cell(*p.program, p.dtype) +
         "}\n#include \"gpu/" + family + "/kernels.cuh\"\n";
}

}  // namespace jaxrnn
