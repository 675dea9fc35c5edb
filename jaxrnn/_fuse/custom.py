"""The user's `custom_jvp` and `custom_vjp` functions, rebuilt for arrays of any shape.

An equation holds such a function for one shape only. Its value and its rules are traced at that
shape, read as terms, and put together again as a custom function that is purely elementwise.
"""

import functools
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays, Obstacle, is_float
from jaxrnn._fuse import layouts, terms, views
from jaxrnn._fuse.graph import Graph, Node, Value, ancestors, is_narrowed, rounds_its_gradient
from jaxrnn._fuse.layouts import Place
from jaxrnn._fuse.terms import Reader, Term, Use, Visit
from jaxrnn._fuse.views import Shape, View

CUSTOM = frozenset({"custom_jvp_call", "custom_vjp_call"})
_Elementwise = Callable[[Arrays, Any], list[Any]]  # of the arguments, and an array like them


class CallReader(Reader):
    """A reader that knows custom functions too."""

    def __init__(self, domain: Shape) -> None:
        super().__init__(domain)
        self.functions: dict[Node, Function] = {}

    def visit(self, place: Place) -> Visit:
        node = place.value.node
        if node is None or node.name not in CUSTOM:
            return (yield from super().visit(place))
        if jnp.issubdtype(place.value.dtype, jnp.integer):
            raise Obstacle(f"the carry passes through a custom function's integers{node.where}")
        if node not in self.functions:
            self.functions[node] = Function(node)
        function, tiles, args = self.functions[node], self.together(node, place), []
        for tile in tiles or [place.view]:
            args += yield from self._arguments(function, tile)
        call = self.term("call", *args, data=function, use=Use(node, tiles[0]) if tiles else None)
        first = tiles.index(place.view) * len(node.outputs) if tiles else 0
        return self.term("result", call, data=first + node.outputs.index(place.value))

    def together(self, node: Node, place: Place) -> list[View]:
        """The views of the node's results that one call must give. Empty if this one will do."""
        return []

    def _arguments(self, function: "Function", seen: View) -> Generator[Place, Term, list[Term]]:
        """The terms of which the function makes the part of its results that is `seen`."""
        indices, args = views.coordinates(seen, self.domain, function.domain), []
        for operand, view in zip(function.node.inputs, function.views, strict=True):
            if view is None:
                args.append(self.number(0.0))
            else:
                pairs = list(zip(view.strides, indices, strict=True))
                strides = (sum(s * i.strides[a] for s, i in pairs) for a in range(len(self.domain)))
                offset = view.offset + sum(s * i.offset for s, i in pairs)
                args.append((yield Place(operand, View(offset, tuple(strides)))))
        return args


@jax.custom_vjp
def _tied(*values: Array) -> tuple[Array, ...]:
    """The same values. If any of them gets a cotangent, the others get zeros."""
    return values


_tied.defvjp(lambda *values: (values, None), lambda _, cotangents: cotangents)


class _BodyReader(CallReader):
    """Reads a traced function, each of whose arguments must be seen through one view."""

    def __init__(self, domain: Shape, arguments: Sequence[Value], seen: list[View | None]) -> None:
        super().__init__(domain)
        self.positions = {argument: i for i, argument in enumerate(arguments)}
        self.views = seen

    def visit(self, place: Place) -> Visit:
        position = self.positions.get(place.value)
        if position is None or place.value.number is not None:
            return (yield from super().visit(place))
        if self.views[position] not in (None, place.view):
            raise views.Misfit
        self.views[position] = place.view
        return self.leaf("argument", position, place.value.dtype)

    def share(self, place: Place) -> Term:
        """Each unit's part in the cotangent of an argument that is the same for several."""
        value, view = place
        node = value.node
        if value.number == 0 or views.tiles(view, self.domain, value.shape) == [view]:
            return self.read(place)
        if node and layouts.is_layout(node):
            return self.share(layouts.origin(place, self.domain))
        if node and node.name in ("neg", "convert_element_type"):
            inner = self.share(Place(node.inputs[0], view))
            return self.term("neg", inner) if node.name == "neg" else inner
        if node and node.name == "reduce_sum":
            (summed,), whole = node.inputs, views.whole(self.domain)
            if views.domain_of(summed.shape) == self.domain:
                indices = views.coordinates(whole, self.domain, summed.shape)
                kept = [i for axis, i in enumerate(indices) if axis not in node.params["axes"]]
                if views.flatten(kept, self.domain, value.shape) == view:
                    return self.read(Place(summed, whole))
        raise Obstacle("the gradient of a shared argument is not a plain sum")


class Function:
    """A custom function's node, called as `function(arguments, like)` on arrays of one shape.

    `arguments` may hold several sets, one after another, and then the results do too.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.domain = views.domain_of(node.outputs[0].shape)
        self.moving = _moving(node)
        # How the units see each argument; None for one that nothing may use.
        self.views: list[View | None] = [None] * len(node.inputs)
        if any(result.shape != node.outputs[0].shape for result in node.outputs):
            raise Obstacle(f"a custom function has results of several shapes{node.where}")
        self._primal = self._read(node.params["call_jaxpr"], [], [None] * len(node.outputs))
        result = Place(node.outputs[0], views.whole(self.domain))
        for i, operand in enumerate(node.inputs):
            pairs = zip(operand.shape[::-1], result.value.shape[::-1], strict=False)
            fits = len(operand.shape) <= len(result.value.shape) and all(
                size in (1, full) for size, full in pairs
            )
            usable = operand.number is not None or is_float(operand.aval) or operand.dtype == bool
            if self.views[i] is None and fits and usable:
                self.views[i] = layouts.broadcast(operand, result, self.domain).view

    def __call__(self, arguments: Arrays, like: Any) -> list[Any]:
        count = len(self.node.inputs)
        sets = [arguments[i : i + count] for i in range(0, len(arguments), count)]
        results = [result for own in sets for result in self._call(own, like)]
        return list(_tied(*results)) if len(sets) > 1 else results

    def _call(self, arguments: Arrays, like: Any) -> list[Any]:
        # The function may close over no tracer, so `like` is an argument: the last.
        def primal(*args: Any) -> list[Any]:
            return self._primal(args, args[-1])

        def jvp(args: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
            both = self.rules[0]([*args[:-1], *(tangents[i] for i in self.moving)], args[-1])
            results, slopes = both[: len(self.node.outputs)], iter(both[len(self.node.outputs) :])
            return results, [
                next(slopes) if is_float(r) else np.zeros(r.shape, jax.dtypes.float0)
                for r in results
            ]

        def forward(*args: Any) -> tuple[list[Any], Arrays]:
            return self.rules[0](args, args[-1]), args

        def backward(args: Arrays, cotangents: Arrays) -> tuple[Any, ...]:
            floats = [c for c in cotangents if c.dtype != jax.dtypes.float0]
            found = self.rules[1]([*args[:-1], *floats], args[-1])
            return tuple(map(dict(zip(self.moving, found, strict=True)).get, range(len(args))))

        function: Any
        if self.node.name == "custom_jvp_call":
            (function := jax.custom_jvp(primal)).defjvp(jvp)
        else:
            (function := jax.custom_vjp(primal)).defvjp(forward, backward)
        return function(*arguments, like)  # type: ignore[no-any-return]

    @functools.cached_property
    def rules(self) -> list[_Elementwise]:
        """The JVP, or the forward and the backward rule. Read late: a rule may call its owner."""
        node, whole = self.node, views.whole(self.domain)
        results: list[View | None] = [None] * len(node.outputs)
        floats = [v.aval for v in node.outputs if is_float(v.aval)]
        moved = [self.views[i] for i in self.moving]
        if None in moved:
            raise Obstacle(f"a custom function is not pointwise in an argument{node.where}")
        if node.name == "custom_jvp_call":
            _vjp(node)  # a kernel has the transposed rule, so there must be one
            tangents = [(node.inputs[i].aval, self.views[i]) for i in self.moving]
            return [self._read(_jvp(node), tangents, results + [None] * len(floats))]
        cotangents = [(aval, whole) for aval in floats]
        return [self._read(_forward(node), [], results), self._read(_vjp(node), cotangents, moved)]

    def _read(self, closed: Any, more: Arrays, shared: Sequence[View | None]) -> _Elementwise:
        """`more` are (type, view) of arguments after the node's. A cotangent has a view."""
        arguments = [Value(v.aval, number=v.number) for v in self.node.inputs]
        arguments += [Value(aval) for aval, _ in more]
        first = not hasattr(self, "_primal")
        seen = self.views if first else [*self.views, *(view for _, view in more)]
        unusable = [] if first else [i for i, view in enumerate(seen) if view is None]
        reader, whole = _BodyReader(self.domain, arguments, seen), views.whole(self.domain)
        try:
            if jaxprs.has_effects(closed):
                raise Obstacle("it has effects")
            roots = [
                reader.read(Place(result, whole)) if v is None else reader.share(Place(result, v))
                for result, v in zip(Graph().inline(closed, arguments), shared, strict=True)
            ]
            if any(seen[i] is not None for i in unusable):
                raise views.Misfit
        except Obstacle as obstacle:
            what = "a custom function" if first else "the rule of a custom function"
            raise Obstacle(f"{what}{self.node.where} is not pointwise: {obstacle}") from None
        leaves = [term for term in terms.in_order(roots) if term.op == "argument"]
        return lambda args, like: terms.evaluate(roots, {t: args[t.data] for t in leaves}, like)


def _moving(node: Node) -> list[int]:
    """The arguments that can have a gradient."""
    own = list(enumerate(node.inputs))[node.params.get("num_consts", 0) :]
    return [i for i, v in own if is_float(v.aval) and v.number is None]


def _partial(node: Node, args: Arrays) -> tuple[Callable[..., Any], list[Any]]:
    """The node as a function of its moving arguments, to (floats, all results); and those."""
    moving = _moving(node)

    def function(*moved: Any) -> tuple[list[Any], Arrays]:
        given = dict(zip(moving, moved, strict=True))
        results = jaxprs.bind(node.eqn, jaxprs.replaced(args, given))
        return [r for r in results if is_float(jax.typeof(r))], results

    return function, [args[i] for i in moving]


def _traced(node: Node, function: Callable[[Arrays, Arrays], Any], more: Arrays = ()) -> Any:
    try:
        with node.eqn.ctx.manager:
            return jax.make_jaxpr(function)([v.aval for v in node.inputs], list(more))
    except Exception as error:  # of the user's rule, which their program may never call
        what = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise Obstacle(
            f"JAX cannot differentiate a custom function{node.where} ({what})"
        ) from error


def _jvp(node: Node) -> Any:
    def rule(args: Arrays, tangents: Arrays) -> Any:
        _, slopes, results = jax.jvp(*_partial(node, args), list(tangents), has_aux=True)
        return results, slopes

    return _traced(node, rule, [node.inputs[i].aval for i in _moving(node)])


def _linearized(node: Node, args: Arrays) -> tuple[Any, ...]:
    function, moved = _partial(node, args)
    return jax.vjp(function, *moved, has_aux=True)


def _forward(node: Node) -> Any:
    return _traced(node, lambda args, _: _linearized(node, args)[2])


def _vjp(node: Node) -> Any:
    floats = [v.aval for v in node.outputs if is_float(v.aval)]
    return _traced(node, lambda args, cotangents: _linearized(node, args)[1](cotangents), floats)


_linearity: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()


def has_linear_gradient(node: Node) -> bool:
    """Whether the node's gradient is linear in its cotangent, and so zero where that is.

    Only then may it be applied to parts of a cotangent, to a sum of them, or once too often. Not so
    if its rule clips, rounds or adds a penalty.
    """
    if node not in _linearity:
        _linearity[node] = _find_linearity(node)
    return _linearity[node]


def _find_linearity(node: Node) -> bool:
    if node.name not in CUSTOM:
        inner = jaxprs.nested(node.eqn)
        return not any(
            e.primitive.name == "custom_vjp_call" or rounds_its_gradient(e) for e in inner
        )
    if not _moving(node):
        return True
    try:
        closed = _vjp(node)
    except Obstacle:  # then there is no gradient to get wrong
        return True
    cotangents = [Value(v.aval, carries=1) for v in node.outputs if is_float(v.aval)]
    results = Graph().inline(closed, [*(Value(v.aval) for v in node.inputs), *cotangents])
    steps = [step for step in ancestors(results) if step.outputs[0].carries]
    if node.name == "custom_jvp_call":  # JAX has transposed its rule, which only a rounding passes
        return not any(rounds_its_gradient(step.eqn) for step in steps)
    homogeneous = all(result.carries or result.number == 0 for result in results)
    return homogeneous and not jaxprs.has_effects(closed) and all(map(_is_linear, steps))


def _is_linear(node: Node) -> bool:
    """In the inputs that a cotangent reaches."""
    reached = [bool(v.carries) for v in node.inputs]
    others = [v for v in node.inputs[node.name == "select_n" :] if not v.carries]
    if node.name in ("mul", "dot_general"):
        return sum(reached) == 1
    if node.name == "div":
        return not reached[1]
    sums = ("add", "add_any", "sub", "neg", "reduce_sum", "select_n", "convert_element_type")
    additive = (node.name in sums or layouts.is_layout(node)) and is_float(node.outputs[0].aval)
    return additive and not is_narrowed(node.outputs[0]) and all(v.number == 0 for v in others)
