#include "plan/kernel_source.h"

#include <type_traits>

#include "plan/ragged_plan.h"
#include "program/print.h"

namespace jaxrnn {
namespace {

std::string constant(const char* type, const char* name, int64_t value) {
  return std::string("constexpr ") + type + " " + name + " = " + std::to_string(value) + ";\n";
}

// The constants that a kernel takes besides its cell, and the folder of its time loop.
struct Loop {
  std::string constants, folder;
  std::string includes = "";  // what the constants need
};

// A struct whose one function returns a constant, as a template takes it. For example,
// `struct Tiling { static constexpr BackupTile tile() { return {128, 64, 6, 0}; } };`.
std::string holder(const std::string& name, const std::string& function, std::string first,
                   std::initializer_list<int> others) {
  for (const int field : others) first += ", " + std::to_string(field);
  return "struct " + name + " {\n  static constexpr " + function + "() { return {" + first +
         "}; }\n};\n";
}

std::string layout_text(const MatrixLayout& m) {
  return holder(
      "Matrix", "MatrixLayout layout", std::string("MatrixCores::k") + name_of(m.cores),
      {m.backward, m.reduces, m.hidden, m.gates, m.units, m.rows, m.slices, m.held, m.cached});
}

Loop loop_of(const Problem& p, const PortablePlan& plan, const Device&) {
  const std::string forms_gates = constant("bool", "kFormsGates", p.features > 0);
  if (plan.kind == PortableKind::kMatrix)
    return {forms_gates + layout_text(plan.matrix), "portable/matrix",
            "#include \"plan/matrix_layout.h\"\n"};
  return {constant("int", "kKind", static_cast<int>(plan.kind)) +
              constant("int", "kHeldPatches", plan.held_patches) +
              constant("int", "kStepsAhead", plan.steps_ahead) + forms_gates,
          "portable"};
}

Loop loop_of(const Problem& p, const TensorPlan& plan, const Device& device) {
  return with_layout(p, plan.shape, [&](const auto& layout) {
    std::string text;
    const auto define = [&](const char* name, auto value) {
      text += constant(std::is_same_v<decltype(value), bool> ? "bool" : "int", name, value);
    };
    define("kShape", plan.shape);
    define("kHidden", p.hidden);
    define("kWindow", p.is_window);
    layout.constants(define, plan.shared_bytes, device.roles_apart);
    return Loop{text, layout.kFolder};
  });
}

Loop loop_of(const Problem& p, const BackupTile& tile) {
  return {constant("int", "kHidden", p.hidden) + constant("bool", "kFormsGates", p.features > 0) +
              holder("Tiling", "BackupTile tile", std::to_string(tile.outputs),
                     {tile.rows, tile.stages, tile.compensated}),
          "backup", "#include \"plan/backup_launch.h\"\n"};
}

std::string source_of(const Problem& p, const Loop& loop, const std::string& family, bool ordered) {
  constexpr const char* kReals[] = {"Half", "Bfloat16", "float", "double"};  // by Dtype
  // The loop's name tells the passes apart in a profile.
  return "#define JAXRNN_LOOP " + family + (p.backward ? "_backward" : "_forward") +
         "\n#define JAXRNN_ORDERED " + std::to_string(ordered) + "\n#include \"gpu/cell.cuh\"\n" +
         loop.includes +
         "namespace jaxrnn::gpu::chosen {\nusing Real = " + kReals[static_cast<int>(p.dtype)] +
         ";\n" + loop.constants + print_cell(*p.program, p.dtype) + "}\n#include \"gpu/" +
         loop.folder + "/kernels.cuh\"\n";
}

}  // namespace

std::string kernel_source(const Problem& p, const GpuPlan& plan, const Device& device) {
  const Loop loop = std::visit([&](const auto& own) { return loop_of(p, own, device); }, plan);
  const auto* tensor = std::get_if<TensorPlan>(&plan);
  const bool ordered = tensor && orders_rows(p, *tensor, plan_spare(p, device, plan).has_value());
  return source_of(p, loop, tensor ? "tensor" : "portable", ordered);
}

std::string kernel_source(const Problem& p, const HandOver& hand_over, const Device& device) {
  if (const auto* portable = std::get_if<PortablePlan>(&hand_over.plan))
    return kernel_source(p, *portable, device);
  return source_of(p, loop_of(p, std::get<BackupPlan>(hand_over.plan).tile), "backup", false);
}

}  // namespace jaxrnn
