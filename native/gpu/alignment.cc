#include "gpu/alignment.h"

#include "plan/kernel_source.h"
#include "program/program.h"

namespace jaxrnn::gpu {
namespace {

bool is_misaligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kPacketBytes != 0;
}

bool any_misaligned(const std::vector<Sequence>& forms, const void* const* addresses) {
  for (size_t i = 0; i < forms.size(); ++i) {
    if (forms[i].blocks > 0 && is_misaligned(addresses[i])) return true;
  }
  return false;
}

}  // namespace

Misaligned find_misaligned(const Problem& p, const Arrays& arrays) {
  // Only a streamed kernel reads the weights in vectors, and it has a single product.
  return {any_misaligned(p.program->inputs, arrays.inputs) ||
              any_misaligned(p.program->outputs, arrays.outputs),
          is_misaligned(arrays.recurrent[0])};
}

// gpu/tensor/alignment.cuh reads the two macros.
std::string variant_source(const Problem& p, const GpuPlan& plan, const Device& device,
                           Misaligned misaligned) {
  std::string macros;
  if (const auto* tensor = std::get_if<TensorPlan>(&plan)) {
    with_layout(p, tensor->shape, [&](const auto& layout) {
      if (misaligned.sequences && layout.kVectorSequences)
        macros += "#define JAXRNN_MISALIGNED_SEQUENCES\n";
      if (misaligned.weights && layout.kVectorWeights)
        macros += "#define JAXRNN_MISALIGNED_WEIGHTS\n";
    });
  }
  return macros + kernel_source(p, plan, device);
}

Failure check_workspace(const void* workspace) {
  if (!is_misaligned(workspace)) return {};
  return "the workspace's address is not a multiple of 16 bytes. It must be a result that the "
         "program does not use, so that XLA gives it a buffer of its own.";
}

}  // namespace jaxrnn::gpu
