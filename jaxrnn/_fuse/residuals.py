"""Moves the elementwise work of a differentiated scan from its forward loop to its backward loop.

JAX's forward loop saves every factor that the backward loop multiplies by: for an LSTM 12 arrays a
step, and over 40 with layer norms. A kernel is faster if it saves what our own forward pass does,
the sums of the gates and the states, and forms the factors again from those:

    forward      z = h @ R + x; h = tanh(z); save 1 - h²      becomes    save z
    backward     dz = dh * saved                              becomes    dz = dh * (1 - tanh(z)²)

Both loops compute what they did, by the same operations on the same values.
"""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Self

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays
from jaxrnn._fuse.clocks import is_clock, may_jump
from jaxrnn._fuse.custom import has_linear_gradient
from jaxrnn._fuse.graph import Graph, Node, Tensor, ancestors, rounds_its_gradient
from jaxrnn._fuse.idioms import boolean_factor, without_overflow
from jaxrnn._fuse.layouts import is_layout
from jaxrnn._fuse.loop import Loop, union
from jaxrnn._step.operations import of_primitive

_KEEP_A_SUM = frozenset({"add", "reshape", "slice", "split", "squeeze", "transpose", "unstack"})


def _worth_saving(loop: Loop, residuals: Sequence[Tensor], kept: Sequence[Tensor]) -> list[Tensor]:
    """The tensors from which a kernel can make the `residuals`. Those `kept` are written anyway."""
    nodes = ancestors(residuals)
    products = [node for node in loop.recurrence if node.name == "dot_general"]
    sums = {product.outputs[0] for product in products}
    # What x·W is added to is saved too, as in a GRU's `tanh(x @ W + r * (h @ R))`. To save x·W
    # itself, the program would form that product a second time, beside the one for the kernel.
    dots = (node.outputs[0] for node in nodes if node.name == "dot_general")
    sums.update(v for v in dots if v.varying and not v.carries)
    for node in nodes:
        if node.name in _KEEP_A_SUM and not sums.isdisjoint(node.inputs):
            sums.update(node.outputs)
    # The gradient of R reads the operands after the loop, where they would be costly to form.
    operands = (v for product in products for v in product.inputs if v.carries)
    # What follows only from clocks is saved with its bits, since it may time an event.
    states = union(cycle.carries for cycle in loop.recurrent_cycles if not is_clock(cycle))
    made = (v for node in nodes if not _is_quick(node, states) for v in node.outputs)
    stops = {*sums, *operands, *kept, *made}
    for node in filter(may_jump, nodes):
        stops.update(node.outputs if _mixes_versions(node, stops) else ())
    read = (v for node in ancestors(residuals, stops) for v in node.inputs)
    ends = (v for v in dict.fromkeys([*residuals, *read]) if v in stops or v.node is None)
    return [v for v in ends if v.constant is None]


def _mixes_versions(node: Node, saved: Container[Tensor]) -> bool:
    """Whether the node would read a value both as it is made again, and by way of a saved one.

    The two may differ in the last bit. The derivative of `y = max(a * b + c, 0)` asks whether
    `a * b + c == y`, and would be lost if y were saved and the sum were not.
    """
    again = [n for n in ancestors(node.inputs, saved) if n.outputs[0].carries]
    leaves = [v for n in (node, *again) for v in n.inputs if v in saved]
    return any(not is_layout(n) for n in {*again}.intersection(ancestors(leaves)))


def _is_quick(node: Node, states: int) -> bool:
    """Whether it is the same at each step, only moves elements, or is elementwise in the `states`.

    Not so for `mask * x` or `log(exp(x))`. They are finite only because XLA sees what made their
    inputs, which a saved array would hide.
    """
    op, result = of_primitive(node.name), node.outputs[0]
    if not result.varying:  # From jax 0.12 even weights that the step makes are saved at each step.
        return node.name != "rng_uniform" and has_linear_gradient(node)
    if any(idiom(node.eqn, node.inputs) for idiom in (boolean_factor, without_overflow)):
        return False
    is_elementwise = op and op.runs_on_kernels and not rounds_its_gradient(node.eqn)
    return is_layout(node) or bool(is_elementwise and result.carries & states)


def _in_its_branch(
    first: Loop, second: Loop, residuals: Mapping[Tensor, Tensor], x: Tensor
) -> Tensor | None:
    """The weights that a residual holds, if only one branch of a `cond` writes and reads it.

    JAX saves all that such a branch needs at every step, its weights too.
    """
    results, maker = [*second.nexts, *second.ys], residuals[x].node
    if maker is None or maker.name != "cond" or x in results:
        return None
    branches = set()
    for node in (node for node in ancestors(results) if x in node.inputs):
        index, *operands = node.inputs
        if node.name != "cond" or index is x or residuals.get(index) is not maker.inputs[0]:
            return None
        for number, branch in enumerate(node.params["branches"]):
            outputs = Graph().inline(branch, operands)
            if x in outputs or any(x in inner.inputs for inner in ancestors(outputs)):
                branches.add(number)
    if len(branches) != 1:
        return None
    outputs = first.graph.inline(maker.params["branches"][branches.pop()], maker.inputs[1:])
    value = outputs[maker.outputs.index(residuals[x])]
    return None if value.varying else value


def _computed(
    tensors: Sequence[Tensor], given: Mapping[Tensor, Array], exact: Container[Node] = ()
) -> list[Array]:
    """One step's values of the tensors. The `exact` products get the highest precision."""
    known = dict(given)

    def read(some: Sequence[Tensor]) -> list[Array]:
        return [known.get(v, v.constant) for v in some]

    for node in ancestors(tensors, given):
        highest = {"precision": (lax.Precision.HIGHEST,) * 2} if node in exact else {}
        with jaxprs.context_of(node.eqn):
            results = jaxprs.bind(node.eqn.replace(params=node.params | highest), read(node.inputs))
        known |= {v: a for v, a in zip(node.outputs, results, strict=True) if v not in given}
    return read(tensors)


def _scan(
    eqn: JaxprEqn, step: Callable[..., tuple[Arrays, Arrays]], carries: Arrays, xs: Arrays
) -> Arrays:
    """A scan of another `step`, with the length and the direction of the equation."""
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    finals, ys = lax.scan(step, carries, xs, **options)
    results, types = [*finals, *ys], jaxprs.types_of(eqn.outvars)
    return [*map(jaxprs.conform, results, types), *results[len(types) :]]


@dataclasses.dataclass(frozen=True)
class LoopPair:
    """A forward scan, and a backward scan that reads some of its sequences."""

    first: Loop
    second: Loop
    residuals: Mapping[Tensor, Tensor]  # for some xs of the second, the ys of the first
    saved: Sequence[Tensor]  # the tensors of the first from which those are made again
    numbers: Mapping[Tensor, np.generic]  # the constants of either that hold one known number
    exact: bool = False  # whether the backward loop's products need true float32
    freed: int = 0  # how many fewer bytes of sequences the new backward loop reads than JAX's

    @classmethod
    def of(
        cls, first: Loop, second: Loop, read: Container[Var], numbers: Mapping[Var, np.generic]
    ) -> Self:
        """`read` are the variables that the rest of the program uses; `numbers`, those it knows."""
        ys = dict(zip(first.eqn.outvars[len(first.carries) :], first.ys, strict=True))
        xs = zip(second.xs, jaxprs.scan_parts(second.eqn, second.eqn.invars)[2], strict=True)
        written = {x: ys[v] for x, v in xs if v in ys}
        residuals = {x: _in_its_branch(first, second, written, x) or y for x, y in written.items()}
        saved = _worth_saving(first, [*residuals.values()], [y for v, y in ys.items() if v in read])
        consts = (
            c for loop in (first, second) for c in zip(loop.consts, loop.eqn.invars, strict=False)
        )
        known = {c: numbers[v] for c, v in consts if isinstance(v, Var) and v in numbers}
        return cls(first, second, residuals, saved, known)

    def _filled(self, given: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        """One step's values, with the known numbers written into the step."""
        filled = {
            v: lax.full(v.shape, np.asarray(n)) for v, n in self.numbers.items() if v in given
        }
        return {**given, **{v: jaxprs.conform(array, v.aval) for v, array in filled.items()}}

    def forward(self, *operands: Array) -> tuple[Arrays, Arrays]:
        """The results of the forward scan, and an array for each `saved` tensor."""
        loop, (consts, carries, xs) = self.first, jaxprs.scan_parts(self.first.eqn, operands)
        inputs = [*loop.consts, *loop.carries, *loop.xs]
        arrays = {v: a for v, a in zip(inputs, operands, strict=True) if not v.carries}
        written = [v for v in self.saved if v not in arrays and v not in loop.ys]

        def step(carries: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            given = dict(zip(inputs, [*consts, *carries, *xs], strict=True))
            results = _computed([*loop.nexts, *loop.ys, *written], self._filled(given))
            return results[: len(carries)], results[len(carries) :]

        results = _scan(loop.eqn, step, carries, xs)
        arrays = dict(zip([*loop.ys, *written], results[len(carries) :], strict=True)) | arrays
        return results[: len(loop.eqn.outvars)], [arrays[v] for v in self.saved]

    def backward(self, saved: Arrays, *operands: Array) -> Arrays:
        """The results of the backward scan, which does not read the operands that are residuals."""
        loop, (consts, carries, xs) = self.second, jaxprs.scan_parts(self.second.eqn, operands)
        arrays = dict(zip([*loop.consts, *loop.xs], [*consts, *xs], strict=True))
        arrays |= zip(self.saved, saved, strict=True)
        fixed = {v: a for v, a in arrays.items() if not (v.varying or v.node)}
        scanned = [v for v in arrays if v not in fixed and v not in self.residuals]
        products = [node for node in loop.recurrence if self.exact and node.name == "dot_general"]

        def step(carries: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            given = fixed | dict(zip([*loop.carries, *scanned], [*carries, *xs], strict=True))
            given = self._filled(given)
            given |= zip(self.residuals, _computed([*self.residuals.values()], given), strict=True)
            results = _computed([*loop.nexts, *loop.ys], given, products)
            return results[: len(carries)], results[len(carries) :]

        with jax.named_scope(jaxprs.PAIRED):
            return _scan(loop.eqn, step, carries, [arrays[v] for v in scanned])
