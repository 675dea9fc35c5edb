"""Reads the user's `custom_jvp` and `custom_vjp` functions, and their rules, as steps.

An equation holds such a function for one shape only. Its value and each of its rules are traced at
that shape and read as what one element computes. That succeeds only if they are elementwise.
"""

import dataclasses
import functools
import weakref
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Obstacle, is_float
from jaxrnn._fuse import foreign, layouts, views
from jaxrnn._fuse.domain import Place, indexed
from jaxrnn._fuse.graph import Graph, Node, Tensor, ancestors, is_narrowed, rounds_its_gradient
from jaxrnn._fuse.linearity import linear_inputs
from jaxrnn._fuse.reader import Reader, Visit
from jaxrnn._fuse.scalars import Scalars
from jaxrnn._fuse.views import Misfit, View
from jaxrnn._step.functions import CUSTOM, Custom, Part, part_of
from jaxrnn._step.step import Step, Value, call

Views = Sequence[View | None]  # how the elements see each argument; None if nothing may use it


class CallReader(Reader):
    """A reader that knows custom functions too."""

    def __init__(self, scalars: Scalars, reads_rules: bool = False) -> None:
        super().__init__(scalars)
        self._function = functools.cache(lambda n: as_elementwise(n, scalars.dtype, reads_rules))
        self._calls: dict[object, list[Value]] = {}

    def together(self, node: Node, place: Place) -> list[Place]:
        """The parts of the node's result for which it must be called once; none if any will do."""
        return []

    def visit(self, place: Place) -> Visit:
        node, s = place.tensor.node, self.scalars
        if node is None or node.name not in CUSTOM:
            return (yield from super().visit(place))
        (function, seen), tiles = self._function(node), self.together(node, place)
        types, results = [(s.type_for(v.dtype), ()) for v in node.outputs], []
        for tile in tiles or [place]:
            indices = views.coordinates(tile.view, tile.domain.shape, _whole(node).domain.shape)
            args = []
            for operand, view in zip(node.inputs, seen, strict=True):
                if view is None:
                    kind = bool if operand.dtype == bool else float
                    args.append(s.number(kind(operand.number or 0)))
                else:
                    own = views.combined(indices, view.strides, tile.domain.shape)
                    args.append((yield Place(operand, own.moved(view.offset), tile.domain)))
            new = call(node.name, function, args, types, once=bool(tiles))
            results += self._calls.setdefault((node, *args, tile.view if tiles else None), new)
        if len(tiles) > 1:
            new = call("tied", _Tied(), results, types * len(tiles), once=True)
            results = self._calls.setdefault(tuple(results), new)
        first = tiles.index(place) * len(types) if tiles else 0
        return results[first + node.outputs.index(place.tensor)]


@dataclasses.dataclass(frozen=True)
class _Tied:
    """Gives its arguments back. If any of them gets a cotangent, the others get zeros.

    That is what a rule sees in the parts of its result that nothing uses.
    """

    def __call__(self, arguments: Sequence[Array], like: Array | None) -> list[Array]:
        tied = jax.custom_vjp(lambda *values: values)
        tied.defvjp(lambda *values: (values, None), lambda _, cotangents: cotangents)
        return list(tied(*arguments))

    def __str__(self) -> str:
        return ""


class _PartGraph(Graph):
    """Opens other libraries' primitives, but for those that a tangent passes through.

    Such a one has a rule of its own for its transpose, which the opened function would not follow.
    """

    def add(self, eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not any(value.carries for value in inputs) and (function := foreign.opened(eqn)):
            return self.call(function, *inputs)
        return super().add(eqn, inputs)


class _PartReader(CallReader):
    """Reads a function or one of its rules, which must see each argument through one view."""

    def __init__(self, dtype: np.dtype, arguments: Sequence[Tensor], known: Views) -> None:
        super().__init__(Scalars(dtype))
        self.views = dict(zip(arguments, known, strict=True))

    def visit(self, place: Place) -> Visit:
        tensor = place.tensor
        if tensor not in self.views or tensor.number is not None:
            return (yield from super().visit(place))
        if self.views[tensor] not in (None, place.view):
            raise Misfit
        self.views[tensor] = place.view
        return self.scalars.input(tensor, tensor.dtype)

    def share(self, place: Place) -> Value:
        """Each element's part in the cotangent of an argument that several of them see.

        For `x * scale` with a scalar scale, the rule gives `(g * x).sum()`, and each element's part
        is its `g * x`. The kernel then takes the sum.
        """
        node = place.tensor.node
        if place.tensor.number == 0 or place.tiles() == [place]:
            return self.read(place)
        if node and layouts.is_layout(node):
            return self.share(layouts.origin(place))
        if node and node.name in ("neg", "convert_element_type"):
            inner = self.share(place.within(node.inputs[0]))
            return self.scalars("neg", inner) if node.name == "neg" else inner
        if node and node.name == "reduce_sum":
            summed = Place.whole(node.inputs[0])
            kept = [i for axis, i in enumerate(summed.indices()) if axis not in node.params["axes"]]
            if indexed(place.tensor, kept, summed.domain) == place:
                return self.read(summed)
        raise Obstacle("the gradient of a shared argument is not a plain sum")


def as_elementwise(node: Node, dtype: np.dtype, reads_rules: bool) -> tuple[Custom, Views]:
    """A custom function for arrays of any shape, and how its elements see its arguments.

    Raises `Obstacle` if it is not elementwise, or with `reads_rules` if a rule is not. Without that
    its rules are read when JAX asks for them, since a rule may call its own function.
    """
    result = _whole(node)
    if any(v.shape != result.tensor.shape for v in node.outputs):
        raise Obstacle(f"a custom function has results of several shapes{node.where}")
    if any(jnp.issubdtype(v.dtype, jnp.integer) for v in node.outputs):
        raise Obstacle(f"a custom function gives integers, in {node.operation}")
    primal, seen = _read(node, dtype, [None] * len(node.inputs), "primal")
    for i, operand in enumerate(node.inputs):  # one that only a rule uses
        pairs = zip(operand.shape[::-1], result.tensor.shape[::-1], strict=False)
        fits = len(operand.shape) <= len(result.tensor.shape) and all(n in (1, m) for n, m in pairs)
        usable = operand.number is not None or is_float(operand.aval) or operand.dtype == bool
        if seen[i] is None and fits and usable:
            seen[i] = layouts.broadcast(operand, result).view

    def read(part: Part) -> Step:
        return primal if part == "primal" else _read(node, dtype, seen, part)[0]

    function = Custom(node.eqn, _differentiated(node), read)
    if reads_rules:
        for part in ["jvp"] if node.name == "custom_jvp_call" else ["forward", "backward"]:
            function.part(part)
    return function, seen


def _read(node: Node, dtype: np.dtype, seen: Views, part: Part) -> tuple[Step, list[View | None]]:
    """The step of one part of a custom function, and the views in which it reads the arguments."""
    whole, count = _whole(node), len(node.inputs)
    of_gradients = [seen[i] for i in _differentiated(node)]
    if part != "primal" and None in of_gradients:
        raise Obstacle(f"a custom function is not pointwise in an argument{node.where}")
    if part == "jvp":
        _traced(node, "backward")  # a kernel runs the transposed rule, so there must be one
    closed = _traced(node, part)
    avals = jaxprs.types_of(jaxprs.opened(closed)[0].invars[count:])
    more = [Tensor(aval, carries=int(part == "jvp")) for aval in avals]  # this marks the tangents
    arguments = [*(Tensor(v.aval, number=v.number) for v in node.inputs), *more]
    known = [*seen, *(of_gradients if part == "jvp" else [whole.view] * len(more))]
    reader = _PartReader(dtype, arguments, known)
    try:
        if jaxprs.has_effects(closed):
            raise Obstacle("it has effects")
        results = _PartGraph().inline(closed, arguments)
        if part == "backward":
            pairs = zip(results, filter(None, of_gradients), strict=True)
            values = [reader.share(Place(result, view, whole.domain)) for result, view in pairs]
        else:
            values = [reader.read(whole.within(result)) for result in results]
        if part != "primal" and list(reader.views.values()) != known:
            raise Misfit
    except Obstacle as obstacle:
        reader.note(obstacle)
    if reader.obstacles:
        what = "a custom function" if part == "primal" else "the rule of a custom function"
        why = ", and ".join(dict.fromkeys(map(str, reader.obstacles)))
        raise Obstacle(f"{what}{node.where} is not pointwise: {why}")
    ports = [reader.scalars.port(argument, argument.dtype) for argument in arguments]
    return Step({"arguments": ports}, {"results": values}), list(reader.views.values())[:count]


def _whole(node: Node) -> Place:
    return Place.whole(node.outputs[0])


def _differentiated(node: Node) -> list[int]:
    """The positions of the arguments that can have a gradient."""
    own = list(enumerate(node.inputs))[node.params.get("num_consts", 0) :]
    return [i for i, v in own if is_float(v.aval) and v.number is None]


_parts: weakref.WeakKeyDictionary[Node, dict[Part, ClosedJaxpr]] = weakref.WeakKeyDictionary()


def _traced(node: Node, part: Part) -> ClosedJaxpr:
    """A part of a custom function, which is traced once for each node."""
    known = _parts.setdefault(node, {})
    try:
        if part not in known:
            known[part] = part_of(node.eqn, _differentiated(node), part)
        return known[part]
    except Exception as error:  # of the user's rule, which their program may never call
        why = jaxprs.summary(error)
        raise Obstacle(f"JAX cannot differentiate a custom function{node.where} ({why})") from error


_linearity: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()


def has_linear_gradient(node: Node) -> bool:
    """Whether the node's gradient is linear in its cotangent, and so zero where that is.

    Only then may it be applied to parts of a cotangent, to a sum of them, or once too often. Not so
    if its rule clips, rounds or adds a penalty: `clip(a + b)` is not `clip(a) + clip(b)`.
    """
    if node not in _linearity:
        _linearity[node] = _find_linearity(node)
    return _linearity[node]


def _find_linearity(node: Node) -> bool:
    if node.name not in CUSTOM:
        eqns = jaxprs.nested(node.eqn)
        found = (e.primitive.name == "custom_vjp_call" or rounds_its_gradient(e) for e in eqns)
        return not any(found)
    if not _differentiated(node):
        return True
    try:
        closed = _traced(node, "backward")
    except Obstacle:  # then there is no gradient to get wrong
        return True
    # The cotangents are marked as a carry is, so the graph says what depends on them.
    cotangents = [Tensor(v.aval, carries=1) for v in node.outputs if is_float(v.aval)]
    results = Graph().inline(closed, [*(Tensor(v.aval) for v in node.inputs), *cotangents])
    reached = [inner for inner in ancestors(results) if inner.outputs[0].carries]
    if node.name == "custom_jvp_call":  # JAX has transposed its rule, which only a rounding passes
        return not any(rounds_its_gradient(inner.eqn) for inner in reached)
    homogeneous = all(result.carries or result.number == 0 for result in results)
    return homogeneous and not jaxprs.has_effects(closed) and all(map(_is_linear, reached))


def _is_linear(node: Node) -> bool:
    """Whether it is linear in the inputs that a cotangent reaches."""
    terms = linear_inputs(node, [bool(v.carries) for v in node.inputs])
    if terms is None or is_narrowed(node.outputs[0]):
        return False
    return all(node.inputs[i].carries or node.inputs[i].number == 0 for i in terms)
