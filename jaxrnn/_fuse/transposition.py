"""Runs a cycle of a backward loop as the backward pass of a cell.

JAX's backward loop multiplies the gradients of all gates by Rᵀ. Read as a forward cell, that is one
product for each gate, of operands with no bound. But the loop is linear in its carries, so it has a
transpose: the *tangent cell*, which runs the other way and has the form of the user's own cell.

    the user's step     h = tanh(h @ R + x)
    JAX's backward      dz = (dh + dy) * slope;  dh = dz @ R.T;  dz is used after the loop
    the tangent cell    u = slope * (u @ R + drive);  u is its output

The backward pass of the tangent cell is then JAX's loop again. The cotangent of its output is dy,
and the gradient of `drive` is dz. So it is read as any other cell, and only its backward pass runs.
"""

import functools
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays
from jaxrnn._core.two_ways import zeros
from jaxrnn._core.types import PyTree
from jaxrnn._fuse.graph import Graph, Node, Tensor, ancestors, rounds_its_gradient
from jaxrnn._fuse.launch import Launch
from jaxrnn._fuse.linearity import linear_inputs
from jaxrnn._fuse.loop import Cycle
from jaxrnn._fuse.timeline import Timeline, outside_inputs
from jaxrnn._step.operations import of_primitive

Port = tuple[Node, int]  # one input of a node
Curve = Callable[[dict[int, Array], Array], Array]  # of some factors, and of a cotangent


class TangentCell(NamedTuple):
    """The transpose of a cycle. Each mapping leads from its tensors to those of that cycle."""

    cycle: Cycle
    wanted: Sequence[Tensor]  # those of its tensors from which the `outputs` are made
    carries: Mapping[Tensor, Tensor]
    drives: Mapping[Tensor, Tensor]  # each sequence that is added, and the gradient that it gets
    outputs: Sequence[tuple[Tensor, Tensor]]  # each, and what the cycle adds as its cotangent
    # The tensors that depend on its carries or drives. All others are factors. No factor may be
    # stored in the place of x·W, since the backward pass gets no such array from a forward pass.
    linear: Container[Tensor]

    def run(
        self,
        launch: Launch,
        timeline: Timeline,
        starts: Mapping[Tensor, Array],
        cyclic: Container[Tensor],
    ) -> dict[Tensor, Array]:
        """Adds the cycle's results to the timeline, and returns its final carries."""
        # The factors are computed where later stages can use them too.
        ports = (v.label for v in launch.step.inputs["inputs"] if v.label)
        timeline.compute(place.tensor for place in ports if place.tensor not in self.linear)

        def forward(firsts: Arrays, drives: Arrays) -> tuple[Arrays, Arrays]:
            own = timeline.turned_round()
            own.arrays.update(zip(self.drives, drives, strict=True))
            ends = launch(own, dict(zip(self.carries, firsts, strict=True)), cyclic)
            return [ends[v] for v in self.carries], [own.steps(v) for v, _ in self.outputs]

        firsts = [zeros(carry.aval).astype(launch.acc) for carry in self.carries]
        drives = [jax.lax.broadcast(zeros(drive.aval), [timeline.length]) for drive in self.drives]
        results, backward = jax.vjp(forward, firsts, drives)
        added = [timeline.steps(offset) for _, offset in self.outputs]
        cotangents = [starts[carry] for carry in self.carries.values()], added
        ends, gradients = backward(jax.tree.map(_like, cotangents, results))
        for tensor, steps in zip(self.drives.values(), gradients, strict=True):
            timeline.write(tensor, steps)
        return dict(zip(self.carries.values(), ends, strict=True))


def _like(array: Array, result: Array) -> Array:
    """A cotangent with the type of its result. Axes that it lacks come after the first."""
    array = jnp.asarray(array)
    array = jnp.expand_dims(array, range(1, 1 + result.ndim - array.ndim))
    return jaxprs.conform(jnp.broadcast_to(array, result.shape), jax.typeof(result))


def _offsets(cycle: Cycle) -> list[Port] | None:
    """Where the cycle adds something to its carries, such as dy.

    None if it holds anything but linear operations and curves.
    """
    offsets = []
    for node in cycle.nodes:
        carried = cycle.carried(node)
        terms = linear_inputs(node, carried)
        if terms is None and not _is_a_curve(node, carried):
            return None
        offsets += [(node, i) for i in terms or () if not carried[i] and node.inputs[i].number != 0]
    return offsets


def _is_a_curve(node: Node, carried: Sequence[bool]) -> bool:
    """Whether it is an elementwise function of one cotangent, as in a rule that clips."""
    (x, *others), result = itertools.compress(node.inputs, carried), node.outputs[0]
    return (
        bool(of_primitive(node.name))
        and not others
        and x.aval.update(weak_type=False) == result.aval.update(weak_type=False)
    )


def _apply(node: Node, carried: Sequence[bool], operands: Arrays) -> Arrays:
    """The node's results, for `jax.vjp` to transpose.

    A curve has no transpose. In its place the tangent cell gets an identity with it as the rule.
    """
    if rounds_its_gradient(node.eqn) or linear_inputs(node, carried):
        return jaxprs.bind(node.eqn, operands)
    at = carried.index(True)
    numbers = {
        i: v.number for i, v in enumerate(node.inputs) if v.number is not None and not v.shape
    }
    factors = {i: x for i, x in enumerate(operands) if i != at and i not in numbers}

    def curve(factors: dict[int, Array], x: Array) -> Array:
        given = factors | numbers | {at: x}
        result: Array = jaxprs.bind(node.eqn, [given[i] for i in sorted(given)])[0]
        return result

    return [_with_rule(_with_rule(curve))(factors, operands[at])]


def _with_rule(rule: Curve) -> Curve:
    """A function that gives its second argument back, and applies the rule to its cotangent."""
    identity = jax.custom_vjp(lambda _, x: x)
    identity.defvjp(lambda factors, x: (x, factors), lambda factors, d: (None, rule(factors, d)))
    return identity


def _exported(cycle: Cycle, wanted: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that the kernel writes, so that the `wanted` ones can be made after it.

    It writes no numbers twice, in two layouts or both joined and apart. A product that is cut into
    parts is formed again from its operand. That is so in the backward loop of
    `concatenate([x, h]) @ W`, where the gradient of x is no part of the cycle.
    """
    own = set(cycle.nodes)

    def unmoved(tensor: Tensor) -> Tensor:
        while (node := tensor.node) and node in own and node.name in ("reshape", "transpose"):
            tensor = node.inputs[0]
        return tensor

    cut = {unmoved(node.inputs[0]) for node in own if node.name in ("slice", "split")}
    written = set(map(unmoved, wanted))

    def exported(tensor: Tensor) -> list[Tensor]:
        if (node := (tensor := unmoved(tensor)).node) is None or node not in own:
            return [tensor]
        repeats = node.name == "concatenate" and not written.isdisjoint(map(unmoved, node.inputs))
        is_cut = node.name == "dot_general" and tensor in cut
        if not (repeats or is_cut or node.name == "split"):
            return [tensor]
        return [e for v in node.inputs if v.carries & cycle.carries for e in exported(v)]

    return list(dict.fromkeys(e for tensor in wanted for e in exported(tensor)))


def tangent_cell(
    graph: Graph, cycle: Cycle, wanted: Sequence[Tensor], count: int
) -> TangentCell | None:
    """The transpose of a cycle of which the `wanted` tensors are used. None if it has none.

    Its nodes are made in the `graph`. The cycle's loop has `count` carries in all.
    """
    offsets = _offsets(cycle)
    if offsets is None or not all(jaxprs.is_float(carry.aval) for carry in cycle.nexts):
        return None
    wanted = _exported(cycle, wanted)
    factors = [v for v in outside_inputs(cycle.nodes) if v not in cycle.nexts]
    # An elementwise operation broadcasts its offset, whose cotangent would be a sum.
    types = [(n.outputs[0] if of_primitive(n.name) else n.inputs[i]).aval for n, i in offsets]

    def step(fixed: Arrays, carries: Arrays, added: Arrays) -> tuple[Arrays, Arrays]:
        known = dict(zip([*factors, *cycle.nexts], [*fixed, *carries], strict=True))
        at = dict(zip(offsets, added, strict=True))
        for node in cycle.nodes:
            operands = [at.get((node, i), known[v]) for i, v in enumerate(node.inputs)]
            with jaxprs.context_of(node.eqn):
                results = _apply(node, cycle.carried(node), operands)
            known.update(zip(node.outputs, results, strict=True))
        return [known[v] for v in cycle.nexts.values()], [known[v] for v in wanted]

    def transposed(*arrays: Array) -> PyTree:
        fixed, end = arrays[: len(factors)], len(factors) + len(cycle.nexts)
        origin = [zeros(carry.aval) for carry in cycle.nexts], list(map(zeros, types))
        _, transpose = jax.vjp(functools.partial(step, fixed), *origin)
        return transpose(([*arrays[len(factors) : end]], [*arrays[end:]]))

    bit = 1 << count  # of no carry of the loop
    carries = {Tensor(v.aval, carries=bit, varying=True): c for c, v in cycle.nexts.items()}
    drives = {Tensor(v.aval, varying=True): v for v in wanted}
    results = graph.call(transposed, *factors, *carries, *drives)
    nexts, outputs = dict(zip(carries, results, strict=False)), results[len(carries) :]
    nodes = [node for node in ancestors(nexts.values()) if node.outputs[0].carries & bit]
    own = Cycle(bit, nexts, nodes, computes_inputs=True)
    added = [(v, node.inputs[i]) for v, (node, i) in zip(outputs, offsets, strict=True)]
    linear = {*carries, *drives}
    for node in ancestors(results):
        linear.update(() if linear.isdisjoint(node.inputs) else node.outputs)
    return TangentCell(
        own, own.used_by(ancestors(outputs), outputs), carries, drives, added, linear
    )
