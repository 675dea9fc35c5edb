"""Reads what one unit computes, by following its elements back through a flat graph.

To read the new state of `h = tanh(z[:, 8:16] + b)`, the reader asks for the place of the sum, and
for that of the slice and of b. The slice is no operation of the step: it only moves the view of z.
"""

import collections
import dataclasses
from collections.abc import Generator

import jax.numpy as jnp
import numpy as np

from jaxrnn._core.jaxprs import Obstacle, is_float
from jaxrnn._fuse import layouts
from jaxrnn._fuse.domain import Place
from jaxrnn._fuse.graph import SAME_ORDER, Node, Tensor
from jaxrnn._fuse.scalars import Scalars
from jaxrnn._fuse.views import InOperation, Misfit
from jaxrnn._step.lowering import EXACT
from jaxrnn._step.operations import of_primitive
from jaxrnn._step.step import Value

Visit = Generator[Place, Value, Value]  # yields each place that it needs, and is sent its value


def refusal(node: Node) -> Obstacle:
    """Why a cell cannot hold the node."""
    if node.name.startswith(("reduce", "arg", "cum")):
        held = "sums, maxima, minima, `argmax`, `argmin`, `any` and `all`"
        what = f"{node.operation}, where a cell can hold only {held} over units"
    elif node.name in ("scan", "while"):
        what = f"another loop{node.where}"
    elif node.name == "cond":
        what = f"a `cond`{node.where} that holds more than products and pointwise operations"
    elif of_primitive(node.name):
        what = f"{node.operation}, which no kernel computes"
    else:
        what = f"{node.operation}, which is not a pointwise operation that a cell can hold"
    return Obstacle(f"the carry passes through {what}")


class Reader:
    """Turns places into values of a step. A subclass says, in `visit`, where the ports are.

    A place that cannot be read adds to `obstacles` and counts as zero, so that one reading meets
    them all. The values mean nothing unless `obstacles` is empty.
    """

    def __init__(self, scalars: Scalars) -> None:
        self.scalars = scalars
        self.obstacles: list[Obstacle] = []
        self.seen: dict[Tensor, dict[Place, Value]] = collections.defaultdict(dict)

    def read(self, place: Place) -> Value:
        # Generators stand in for recursion, whose depth Python limits.
        stack, known = [(place, self.visit(place))], self.seen[place.tensor]
        answer: Value | None = None
        while place not in known:
            own, visit = stack[-1]
            try:
                wanted = next(visit) if answer is None else visit.send(answer)
            except StopIteration as stop:
                answer = self.seen[own.tensor][own] = stop.value
                stack.pop()
            except Obstacle as obstacle:
                self.note(_blamed(obstacle, [p.tensor.node for p, _ in stack if p.tensor.node]))
                looks_behind = own.tensor.maker == "concatenate" or not isinstance(obstacle, Misfit)
                stack[-1], answer = (own, self.skip(own, looks_behind)), None
            else:
                if (answer := self.seen[wanted.tensor].get(wanted)) is None:
                    stack.append((wanted, self.visit(wanted)))
        return known[place]

    def note(self, obstacle: Obstacle) -> None:
        self.obstacles.append(obstacle)

    def skip(self, place: Place, looks_behind: bool) -> Visit:
        """A zero for what cannot be read. What lies behind it may hold more obstacles."""
        tensor = place.tensor
        for operand in tensor.node.inputs if tensor.node and looks_behind else ():
            whole = operand.node.inputs[0] if operand.node and operand.maker == "slice" else operand
            if whole.carries and whole.shape == tensor.shape:  # as the argument of a `roll` is
                yield place.within(whole)
        return self.scalars.number(False if tensor.dtype == bool else np.int8(0))

    def visit(self, place: Place) -> Visit:
        """The value of a place, or an `Obstacle`."""
        tensor, node, s = place.tensor, place.tensor.node, self.scalars
        if jnp.issubdtype(tensor.dtype, jnp.complexfloating):
            raise InOperation("computes with complex numbers")
        if tensor.number is not None:
            return s.number(tensor.number)
        if node is None:
            raise InOperation("uses an array that is not among the arguments")
        if layouts.is_layout(node):
            return (yield layouts.origin(place))
        if signed := _sign_bit_of(node):
            x = yield place.within(signed)
            return s("or", s("lt", x, 0.0), s("lt", s("div", 1.0, x), 0.0))
        if counted := _counted_from_the_end(node):
            return s.from_the_end((yield place.within(counted[0])), counted[1])
        if not ((op := of_primitive(node.name)) and op.runs_on_kernels):
            raise refusal(node)
        args = []
        for operand in node.inputs:
            args.append((yield layouts.broadcast(operand, place)))
        return s.operation(node, args, place)


def _blamed(obstacle: Obstacle, trail: list[Node]) -> Obstacle:
    """The obstacle with the operation that caused it: the last on the `trail` that could have."""
    if not isinstance(obstacle, InOperation):
        return obstacle
    for node in reversed(trail):
        stays = layouts.is_pointwise(node.name) or node.name in SAME_ORDER - {"reshape"}
        if not (stays and isinstance(obstacle, Misfit)):
            return dataclasses.replace(obstacle, operation=node.operation)
    return obstacle


def _counted_from_the_end(node: Node) -> tuple[Tensor, int] | None:
    """The index and the size, if the node is `where(index < 0, index + size, index)`."""
    if node.name != "select_n" or [v.maker for v in node.inputs[::2]] != ["lt", "add"]:
        return None
    (is_negative, index, moved), dtype = node.inputs, node.outputs[0].dtype
    assert is_negative.node is not None
    assert moved.node is not None
    (compared, zero), (added, size) = is_negative.node.inputs, moved.node.inputs
    is_index = compared is added is index and jnp.issubdtype(dtype, jnp.signedinteger)
    is_size = size.number is not None and 0 < size.number < EXACT // 4
    return (index, int(size.number)) if is_index and is_size and zero.number == 0 else None


def _sign_bit_of(node: Node) -> Tensor | None:
    """The float whose sign bit the node gives as a boolean, as `signbit` and `copysign` do."""
    if node.name != "convert_element_type" or node.outputs[0].dtype != bool:
        return None
    shift = node.inputs[0].node
    if shift is None or shift.name != "shift_right_arithmetic":
        return None
    bits, by = shift.inputs
    if bits.node is None or bits.maker != "bitcast_convert_type":
        return None
    (signed,) = bits.node.inputs
    same = is_float(signed.aval) and signed.shape == node.outputs[0].shape
    return signed if same and by.number == 8 * signed.dtype.itemsize - 1 else None
