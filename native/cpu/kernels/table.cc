// Every kernel of one instruction set. The table is constant data, so loading it runs no code that
// the host may lack.
#include "cpu/kernels.h"
#include "cpu/kernels/interpret.h"
#include "cpu/kernels/product.h"

namespace jaxrnn::cpu::JAXRNN_ISA {
namespace {

template <class Real>
constexpr Kernels kKernels = {Real::kLanes,
                              kSlabDepth,
                              kPanelColumns<Real>,
                              pack<Real>,
                              pack_transposed<Real>,
                              transpose<Real>,
                              multiply<typename Real::Acc>,
                              multiply_panels<typename Real::Acc>,
                              multiply_unpacked<Real>,
                              round_values<Real>,
                              interpret<Real>,
                              reduce<typename Real::Acc>,
                              copy_pieces<true>,
                              copy_pieces<false>};

}  // namespace

extern const KernelTable kTable = {
    {kKernels<Float16>, kKernels<Bfloat16>, kKernels<Float32>, kKernels<Float64>}};

}  // namespace jaxrnn::cpu::JAXRNN_ISA
