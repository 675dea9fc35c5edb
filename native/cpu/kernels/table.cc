// Every kernel of one instruction set. The table is constant data, so loading it runs no code that
// the host may lack.
#include "cpu/kernels.h"
#include "cpu/kernels/pointwise.h"
#include "cpu/kernels/product.h"

namespace jaxrnn::cpu::JAXRNN_ISA {
namespace {

template <class Cell, class Real>
constexpr Kernels kKernels = {
    {kSlabDepth, pack<Real>, pack_transposed<Real>, transpose<Real>, multiply<typename Real::Acc>,
     multiply_unpacked<Real>, round_values<Real>},
    forward_step<Cell, Real>,
    backward_step<Cell, Real>};

template <class List>
constexpr KernelTable kTableOf = {};

template <class... Cell>
constexpr KernelTable kTableOf<std::tuple<Cell...>> = {
    {{Cell::kName,
      {kKernels<Cell, Float16>, kKernels<Cell, Bfloat16>, kKernels<Cell, Float32>,
       kKernels<Cell, Float64>}}...}};

}  // namespace

extern const KernelTable kTable = kTableOf<Cells>;

}  // namespace jaxrnn::cpu::JAXRNN_ISA
