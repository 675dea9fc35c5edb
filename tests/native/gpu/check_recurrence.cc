#include "gpu/alignment.h"
#include "gpu/checks.h"
#include "gpu/recurrence.h"

namespace jaxrnn {

void launch_on_card(const Problem& p, const GpuPlan& plan, const Device& device, Arrays arrays,
                    std::vector<uint8_t>& workspace) {
  const bool tensor = std::holds_alternative<TensorPlan>(plan);
  workspace =
      std::vector<uint8_t>((tensor ? tensor_workspace : portable_workspace)(p).bytes(p), 0xff);
  arrays.workspace = card_memory().place(workspace.data(), workspace.size());
  const gpu::Module* module = nullptr;
  const gpu::Misaligned misaligned = gpu::find_misaligned(p, arrays);
  require(gpu::load_module(0, gpu::variant_source(p, plan, device, misaligned), module));
  require(gpu::launch_recurrence(*module, p, plan, device, arrays, nullptr));
}

Faults check_on_card(const TestCell& cell, const Call& call, bool exact, Mode again,
                     const Device& device, const std::function<GpuPlan(const Problem&)>& plan_of) {
  bool has_variants = false;
  for (Mode mode : {Mode::kInPlace, again}) {
    for (const Problem& p : problems_of(cell, call, exact, mode)) {
      const std::string source = kernel_source(p, plan_of(p), device);
      gpu::prefetch_module(0, source);
      has_variants |= gpu::variant_source(p, plan_of(p), device, {true, true}) != source;
    }
  }
  std::vector<uint8_t> workspace;
  const auto run = [&](const Problem& p, Arrays arrays) {
    launch_on_card(p, plan_of(p), device, arrays, workspace);
  };
  const Backend card{card_memory(), run}, sliced{sliced_card_memory(), run};
  Faults faults = Case(cell, call, exact).check(card, has_variants ? card : sliced, {again});
  if (cell.scale_free && cell.dtype == Dtype::kFloat32) {
    for (const auto& fault : Case(cell, call, exact, true).check(card, card, {}))
      faults.push_back(fault);
  }
  return faults;
}

}  // namespace jaxrnn
