"""The work of one launch: of a fusion, of a product, or of a call to some library."""

import math

import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxrnn._core import tuning
from jaxrnn._cost import fusion, rates
from jaxrnn._cost.flat import Instruction, local_bytes, local_shape, local_size, type_of
from jaxrnn._cost.fusion import REDUCTIONS, UPDATES, Cost, Fusion
from jaxrnn._cost.rates import Card, Machine, Work
from jaxrnn._dense import half_matmul

_DRAWS = ("random_", "threefry")


def library_cost(eqn: JaxprEqn, machine: Machine) -> Cost:
    """The cost of a product, a convolution or a random draw, apart from reading and writing.

    Any other equation that XLA cannot fuse costs only those.
    """
    name, cost = eqn.primitive.name, Cost()
    operands, result = list(map(type_of, eqn.invars)), type_of(eqn.outvars[0])
    if name == "dot_general":
        return _dot_cost(eqn, machine)
    if name == "own_matmul":
        settings = eqn.params["call"].settings
        sizes = settings.einsum.sizes(*operands)
        rate = "own_multiply_add" if machine.is_cpu else "multiply_add"
        cost.work[rate] = math.prod(sizes.values()) * _multiply_add(eqn, machine)
        if settings.method == "scaled":
            cost.peak = sum(map(local_bytes, operands)) // 2
            as_half = half_matmul.fits(machine.platform, settings.einsum, *operands)
            cost.work["redone_multiply_add"] = math.prod(sizes.values()) * (
                as_half and machine.worst_values
            )
    elif name == "conv_general_dilated":
        weights = local_shape(operands[1])
        depth = math.prod(weights) / max(weights[eqn.params["dimension_numbers"].rhs_spec[0]], 1)
        cost.work["multiply_add"] = local_size(result) * depth * _multiply_add(eqn, machine)
    elif name.startswith(_DRAWS):
        cost.work["random"] = local_bytes(result) / 4
        cost.peak = tuning.DRAW_COPIES * local_bytes(result)
    return cost


def _multiply_add(eqn: JaxprEqn, machine: Machine) -> float:
    """The cost of one multiply-add of the equation, in units of float32's at default precision."""
    dtype = type_of(eqn.invars[0]).dtype
    parts = 2 if jnp.issubdtype(dtype, jnp.complexfloating) else 1
    if machine.is_cpu:
        return parts * max(dtype.itemsize, 4) / 4
    asked = (
        eqn.params["call"].settings.precision if "call" in eqn.params else eqn.params["precision"]
    )
    exact = lax.Precision.HIGHEST in (asked if isinstance(asked, tuple) else [asked])
    if dtype.itemsize == 8 * parts:
        ratio = machine.card.float64_ratio / Card().float64_ratio
        return parts * tuning.EXACT_PRODUCT * max(ratio, 1)
    slow = dtype.itemsize > (2 if exact else 4)
    return parts * (tuning.EXACT_PRODUCT if slow else dtype.itemsize / 4)


def _shuffle(aval: ShapedArray) -> str:
    return "shuffled" if local_bytes(aval) <= tuning.NEAR_BYTES[0] else "far_shuffled"


def _dot_cost(eqn: JaxprEqn, machine: Machine) -> Cost:
    cost, operands = Cost(), list(map(type_of, eqn.invars))
    matrices, rows, depth, columns = fusion.product_sizes(eqn)
    count = matrices * rows * depth * columns * _multiply_add(eqn, machine)
    if min(rows, columns) == 1 or (
        machine.is_cpu and max(rows, depth, columns) <= tuning.TINY_PRODUCT_SIDE
    ):
        cost.work["vector_multiply_add"] = count  # XLA compiles a loop for it
    else:
        misaligned = any(local_shape(a)[-1] * a.dtype.itemsize % 16 for a in operands)
        count *= tuning.MISALIGNED_PRODUCT if misaligned and not machine.is_cpu else 1
        cost.work["multiply_add"], cost.work["matrix"] = count, matrices
        cost.work["factor_byte"] = sum(map(local_bytes, operands))
    # An operand is copied unless its axes lie as [batch, free, summed] or [batch, summed, free].
    # With several summed axes, a CPU takes only the first on the left and the second on the right.
    orders = (0, 1, 2), (0, 2, 1)
    for side, aval in enumerate(operands):
        summed, batched = (axes[side] for axes in eqn.params["dimension_numbers"])
        roles = [(i not in batched) + (i in summed) for i, n in enumerate(aval.shape) if n != 1]
        taken = [orders[side]] if machine.is_cpu and len(summed) > 1 else orders
        if not any(roles == sorted(roles, key=order.index) for order in taken):
            cost.work[_shuffle(aval)] += local_size(aval)
            cost.peak += local_bytes(aval)
    return cost


def _keeps_last_axis(reduction: JaxprEqn) -> bool:
    shape = type_of(reduction.invars[0]).shape
    last = max((axis for axis, size in enumerate(shape) if size != 1), default=0)
    return last not in reduction.params.get("axes", [last])


def _add_arithmetic(work: Work, op: Instruction, pieced: bool) -> None:
    """Adds one operation of a fusion. A `pieced` fusion also concatenates or pads."""
    if op.name in fusion.MOVES or op.eqn is None:
        return
    count, result = fusion.elements(op), type_of(op.eqn.outvars[0])
    if op.name.startswith(REDUCTIONS):
        work["reduced"] += count
        work["small_reduced"] += count * (count < tuning.LIBRARY_REDUCTION)
        if _keeps_last_axis(op.eqn):
            work["reduced_across"] += count
        else:
            work["reduced_row"] += local_size(result)
    elif op.name == "transpose" and op.eqn.params["permutation"][-1] == result.ndim - 1:
        work["cheap"] += count  # whole rows move
    elif op.name in fusion.SHUFFLES or op.name.startswith("scatter"):
        work[_shuffle(result)] += count
    else:
        work[rates.rate_of(op.name)] += count * max(result.dtype.itemsize, 4) / 4
        work["pieced"] += count * pieced
        work["narrow"] += count * (result.ndim > 0 and 1 < result.shape[-1] < tuning.SHORT_ROW)


def calls_a_library(kernel: Fusion) -> bool:
    """Whether XLA on a CPU leaves the kernel to a library, and generates no code for it.

    It generates a product of a vector, one with a depth of up to 3, and one with no side of 8.
    """
    op = kernel.root
    if op.name.startswith("reduce"):
        return fusion.elements(op) >= tuning.LIBRARY_REDUCTION
    if op.name == "dot_general" and op.eqn:
        _, rows, depth, columns = fusion.product_sizes(op.eqn)
        return min(rows, depth, columns) > 1 and depth > 3 and max(rows, depth, columns) >= 8
    return kernel.own_is_all or op.name in ("conv_general_dilated", "sort")


def _overlap(product: Work, machine: Machine) -> None:
    """A GPU multiplies while it reads and writes, so most of the shorter of the two is hidden."""
    sides = ["multiply_add"], ["factor_byte", "near_byte", "byte", "far_byte"]
    for name in min(sides, key=lambda names: machine.nanoseconds({n: product[n] for n in names})):
        product[name] *= tuning.UNHIDDEN_SHARE


def work_of(kernel: Fusion, machine: Machine) -> Work:
    """All the work of a kernel: its arithmetic, its reading and writing, and its launch."""
    op, work = kernel.root, kernel.own.work.copy()
    if kernel.own_is_all:
        return work
    parts = [op, *kernel.fused] if fusion.is_fusion(op) else []
    pieced = any(part.name in ("concatenate", "pad", "stack") for part in parts)
    for part in parts:
        _add_arithmetic(work, part, pieced)
    for buffer, amount in kernel.reads.items():
        work[machine.byte(buffer.whole or buffer.bytes)] += amount
    for buffer in op.outputs:
        amount = 4 * fusion.elements(op) if op.name.startswith(UPDATES) else buffer.bytes
        work[machine.byte(buffer.whole or buffer.bytes)] += amount
    if not machine.is_cpu and op.name in ("dot_general", "own_matmul"):
        _overlap(work, machine)
    work = rates.shared(work, kernel.threads or machine.threads(machine.nanoseconds(work)))
    if kernel.threads or (machine.is_cpu and op.name == "own_matmul"):
        work["call"] += 1
    elif op.name.startswith(_DRAWS):
        work["key"] += 1
    else:
        work["launch" if parts or "vector_multiply_add" in work else "library_launch"] += 1
    return work
