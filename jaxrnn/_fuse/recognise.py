"""Recognises a cycle of carries as a cell, or returns all the obstacles that it meets."""

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._core.jaxprs import Obstacle, is_float, is_inexact
from jaxrnn._dense.cell import accumulator
from jaxrnn._dense.products import asks_for_float64
from jaxrnn._fuse import layouts
from jaxrnn._fuse.domain import Domain, Place, depth_of
from jaxrnn._fuse.graph import REDUCTIONS, SEARCHES, Node, Tensor
from jaxrnn._fuse.loop import Cycle
from jaxrnn._fuse.reader import refusal
from jaxrnn._fuse.reading import CellReader
from jaxrnn._fuse.scalars import REALS
from jaxrnn._fuse.views import Misfit, TooManyParts
from jaxrnn._step.functions import CUSTOM
from jaxrnn._step.operations import of_primitive
from jaxrnn._step.step import Step

MOST_OPERATIONS = 1000  # on the carry's path
# The reader judges these. It knows one use of the last two, which is `signbit`.
_READABLE = REDUCTIONS | SEARCHES | CUSTOM | {"bitcast_convert_type", "shift_right_arithmetic"}


class Reading(NamedTuple):
    """A cycle as a step. The labels of its ports say where in the user's arrays they are."""

    step: Step
    real: np.dtype  # the type of its products
    hidden: int  # the units of its widest layer
    exports: Mapping[Place, int]  # which output holds each tile of what is used outside the cycle
    # What made the user's states fall into several each. If the cell is too large, that is why.
    cut_by: str | None
    # Integer carries that the step holds inexactly. Each is made afterwards, in this order, as the
    # sequence of its next values delayed by a step.
    delayed: Sequence[Tensor] = ()
    # If only some tensors may be stored as x·W, those. See `transposition`.
    sequences: Container[Tensor] | None = None


def recognise(
    cycle: Cycle, wanted: Sequence[Tensor], cyclic: Container[Tensor]
) -> Reading | list[Obstacle]:
    """`wanted` are the cycle's tensors that are used outside it; `cyclic`, those of all cycles."""
    if (count := len(cycle.nodes)) > MOST_OPERATIONS:
        limit = f"and the limit is {MOST_OPERATIONS}"
        return [Obstacle(f"the carry passes through {count} operations a step, {limit}")]
    real = _type_of_products(cycle)
    complex_lines = {node.where: node for node in reversed(cycle.nodes) if _is_complex(node)}
    nodes = [n for n in cycle.nodes if not _is_complex(n) or n in complex_lines.values()]
    obstacles = [obstacle for node in nodes for obstacle in _obstacles(node, cycle, real)]
    if real is None and not obstacles:
        obstacles = [Obstacle("it does not compute in float16, bfloat16, float32 or float64")]
    if real is None or any(_hides_the_units(node, cycle) for node in cycle.nodes):
        return obstacles
    read = functools.partial(_read, cycle, wanted, cyclic, real)
    found = read(widens := len(set(map(depth_of, cycle.products))) > 1)
    if isinstance(found, list) and any(isinstance(o, Misfit) for o in found):
        if widens:
            found = read(False)  # the wider operands may be several layers side by side
        elif cycle.products and isinstance(other := read(True), Reading):
            found = other  # a layer of another width is only reduced, as logits are
    return obstacles + found if isinstance(found, list) else obstacles or found


def _is_complex(node: Node) -> bool:
    return any(is_inexact(v.aval) and not is_float(v.aval) for v in (*node.inputs, *node.outputs))


def _hides_the_units(node: Node, cycle: Cycle) -> bool:
    """Whether a reading would meet only obstacles that follow from this node's."""
    if node.name != "dot_general":
        return _is_complex(node)
    has_weights = not all(v.carries & cycle.carries for v in node.inputs)
    return not (has_weights and depth_of(node) and is_float(node.outputs[0].aval))


def _obstacles(node: Node, cycle: Cycle, real: np.dtype | None) -> Iterator[Obstacle]:
    """What can be seen from one operation alone."""
    op = of_primitive(node.name)
    if _is_complex(node):
        yield Obstacle(
            f"the carry passes through complex numbers, in {node.operation}; "
            "hold the real and the imaginary parts as floats"
        )
    elif node.name == "dot_general":
        weights = node.inputs[1 - cycle.carried_side(node)]
        if weights.carries & cycle.carries:
            yield Obstacle(f"both sides of a product depend on the carry{node.where}")
        elif weights.varying:
            yield Obstacle(
                f"the weights of a product{node.where} differ from step to step, or their gradient "
                "is clipped or rounded at each; if they are fixed but for that or for a mask, clip "
                "or round them before the loop, and mask the operand"
            )
        if not is_float(node.outputs[0].aval) or not depth_of(node):
            yield Obstacle(f"a product is empty or not of real floats{node.where}")
        if real and real != np.float64 and asks_for_float64(node.params["precision"]):
            yield Obstacle(
                f"a product of {real}{node.where} asks to be summed in float64; "
                'cast its operands to float64, or ask for precision="highest"'
            )
    elif not ((op and op.runs_on_kernels) or layouts.is_layout(node) or node.name in _READABLE):
        yield refusal(node)


def _type_of_products(cycle: Cycle) -> np.dtype | None:
    """One in which nothing is less precise than it was; None if the kernels have none.

    A kernel saves the products' results and passes their cotangents in it, so those count as the
    operands do. 16-bit operands with `preferred_element_type=float32` therefore run in float32.
    """
    factors = [v for node in cycle.products for v in (*node.inputs, *node.outputs)]
    passed = (v for node in cycle.nodes for v in (*node.inputs, *node.outputs) if v.carries)
    dtypes = {v.dtype for v in factors or cycle.nexts if is_float(v.aval)}
    dtypes |= {v.dtype for v in passed if v.dtype == np.float64}
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes) if dtypes and dtypes <= set(REALS) else None


def _read(
    cycle: Cycle, wanted: Sequence[Tensor], cyclic: Container[Tensor], real: np.dtype, widens: bool
) -> Reading | list[Obstacle]:
    """Reads the cycle in ever finer domains, until no misfit asks for a finer one.

    Example: a carry [B, 2H] holds h and c side by side, with no product. The first domain has 2H
    units, and meets a misfit in the `concatenate` that joins them. The second has H.
    """
    seed, is_free = _seed(cycle, widens)
    obstacles, cut_by = [], None
    while True:
        if is_free:  # the last axis serves for the units
            seed = seed._replace(domain=Domain(seed.domain.shape[:-1], seed.domain.shape[-1:]))
        reader = CellReader(cycle, cyclic, accumulator(real), seed, widens)
        step, exports = reader.step(wanted)
        obstacles += reader.obstacles
        if not reader.finer:
            break
        seed, misfit = reader.finer
        cut_by = misfit if misfit.apart else cut_by
    cuts = (node for node in cycle.nodes if node.name in ("slice", "split", "unstack"))
    cut_by = cut_by or next((Misfit(operation=node.operation) for node in cuts), None)
    if obstacles:
        return [cut_by if cut_by and isinstance(o, TooManyParts) else o for o in obstacles]
    is_cut = cut_by and any(len(tiles) > 1 for tiles in reader.states.values())
    hidden = max(reader.layers)
    return Reading(step, real, hidden, exports, str(cut_by) if is_cut else None, reader.delayed)


def _seed(cycle: Cycle, widens: bool) -> tuple[Place, bool]:
    """A tensor that has a whole layer's units, and whether any of its axes may stand for them.

    The units are the axes that a product or else a reduction sums over.
    """
    if cycle.products:
        first = cycle.products[0] if widens else min(cycle.products, key=depth_of)
        side = cycle.carried_side(first)
        return Place.whole(first.inputs[side], first.params["dimension_numbers"][0][side]), False
    for node in cycle.nodes:
        if node.name in REDUCTIONS | SEARCHES:
            return Place.whole(node.inputs[0], node.params["axes"]), False
    return Place.whole(max(cycle.nexts, key=lambda carry: carry.aval.size)), True
