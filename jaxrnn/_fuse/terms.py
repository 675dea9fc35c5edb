"""What one unit computes, as a graph of scalar terms, and how to read that from a jaxpr's graph.

In a term a boolean is a boolean, and every other number is a float of the cell's one type. A cast
to a narrower type is therefore a rounding, and an integer carries its range, to prove it exact.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._core.jaxprs import Obstacle, is_float
from jaxrnn._fuse import layouts
from jaxrnn._fuse.domain import Domain
from jaxrnn._fuse.graph import Node, rounds_its_gradient
from jaxrnn._fuse.layouts import Place
from jaxrnn._fuse.views import InOperation, Misfit, Shape, View
from jaxrnn._step.maths import gather_gradient, share_gradient, sigmoid, tanh, unit_max, unit_sum
from jaxrnn._step.operations import of_primitive
from jaxrnn._step.rounding import narrows, rounded

_NAMED_IN_LAX = """
    abs acos acosh add asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp cos cosh
    digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log
    log1p log2 lt max min mul ne neg nextafter polygamma pow reduce_precision rem round rsqrt sign
    sin sinh sqrt square stop_gradient sub tan
"""
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in _NAMED_IN_LAX.split() if hasattr(lax, name)},
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    "add_any": lax.add,
    "fma": lambda a, b, c: a * b + c,
    "fmuladd": lambda a, b, c: a * b + c,
    "logistic": sigmoid,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *cs: functools.reduce(lambda rest, c: c + x * rest, cs[::-1]),
    "rounded": lambda x, dtype, gradient_too: rounded(x, dtype, gradient_too=gradient_too),
    "select_n": lax.select_n,
    "tanh": tanh,
}
ELEMENTWISE = frozenset({*_OPERATIONS, "convert_element_type"})
REDUCTIONS = frozenset({"reduce_max", "reduce_min", "reduce_sum"})
_OPERATIONS |= {"copy": jnp.copy, "largest": unit_max, "same": lambda x: x, "sum": unit_sum}
_OPERATIONS |= {"gather_gradient": gather_gradient, "share_gradient": share_gradient}
_PARAMETERS = ("y", "rounding_method", "exponent_bits", "mantissa_bits", "dtype", "gradient_too")
# Their results are among their arguments, but for the sign, and so need no rounding.
_SELECTING = frozenset({"abs", "clamp", "max", "min", "neg", "select_n", "sign", "stop_gradient"})
REALS = tuple(map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")))
_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})
_NO_SLOPE = _COMPARISONS | {"ceil", "floor", "is_finite", "round", "sign", "stop_gradient"}
_EXACT = 2**24  # float32 holds every integer up to here


class Use(NamedTuple):
    """The part of a node's result that a term stands for, where its gradient is not linear.

    Two such terms are never merged, since each must get its own cotangent.
    """

    node: Node
    view: View


@dataclasses.dataclass(eq=False)
class Term:
    """`op` is an operation, "number", "float" (of a boolean), "call", "result" or a leaf's kind."""

    op: str
    args: tuple["Term", ...] = ()
    data: Any = None
    span: tuple[int, int] | None = None  # of an integer: the least and the most that it can be
    domain: Domain | None = None  # over which its data's views run, or its units
    use: Use | None = None

    @property
    def layer(self) -> Domain:
        assert self.domain is not None
        return self.domain


Visit = Generator[Place, Term, Term]  # yields what it needs, and is sent that term


def in_order(roots: Iterable[Term], leaves: Container[Term] = ()) -> list[Term]:
    """The terms under the roots, each after its arguments, but none under the given `leaves`."""
    done: dict[Term, None] = {}
    pending = list(roots)[::-1]
    while pending:
        if missing := [a for a in pending[-1].args if a not in done and pending[-1] not in leaves]:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def with_a_slope(roots: Sequence[Term]) -> list[Term]:
    """The terms that a cotangent of the roots can reach."""
    flat = {term for term in in_order(roots) if term.op in _NO_SLOPE}
    return in_order(roots, flat)


def evaluate(roots: Sequence[Term], leaves: Mapping[Term, Any], like: Any) -> list[Any]:
    """The roots' values. `like` has the shape and the float type that all the leaves have."""
    values = dict(leaves)
    for term in in_order(roots, leaves):
        if term in values:
            continue
        args = [values[arg] for arg in term.args]
        if term.op == "number":
            dtype = bool if isinstance(term.data, bool) else None
            values[term] = lax.full_like(like, term.data, dtype)
        elif term.op == "float":
            values[term] = lax.convert_element_type(args[0], like.dtype)
        elif term.op == "call":
            values[term] = term.data(args, like)
        elif term.op == "result":
            values[term] = args[0][term.data]
        else:
            values[term] = _OPERATIONS[term.op](*args, *term.data or ())
    return [values[root] for root in roots]


def _span(name: str, args: Sequence[Term]) -> tuple[int, int] | None:
    """What an operation on integers can give; None if floats cannot stand in for them in it."""
    spans = [arg.span for arg in args if arg.span]
    ends = list(itertools.chain(*spans))
    if name in ("add", "sub", "mul"):
        ends = [getattr(a, f"__{name}__")(b) for a, b in itertools.product(*spans)]
    elif name in ("neg", "abs", "sign"):
        ends = {"neg": [-e for e in ends], "abs": [0, *map(abs, ends)], "sign": [-1, 1]}[name]
    elif name not in ("clamp", "convert_element_type", "max", "min", "select_n", "stop_gradient"):
        return None
    return (min(ends), max(ends)) if ends else None


def refusal(node: Node) -> Obstacle:
    """Why a cell cannot hold the node."""
    if node.name.startswith(("reduce", "arg", "cum")):
        what = (
            f"{node.operation}, where a cell can hold only sums, maxima and minima over its units"
        )
    elif node.name in ("scan", "while"):
        what = f"another loop{node.where}"
    elif node.name == "cond":
        what = f"a `cond`{node.where} that holds more than products and pointwise operations"
    elif node.name in ELEMENTWISE:
        what = f"{node.operation}, which no kernel computes"
    else:
        what = f"{node.operation}, which is not a pointwise operation that a cell can hold"
    return Obstacle(f"the carry passes through {what}")


def _can_move(node: Node) -> bool:
    """Whether an element of its result can come from another position."""
    stays = ELEMENTWISE | layouts.HINTS | {"copy", "custom_jvp_call", "custom_vjp_call", "pvary"}
    return node.name not in stays


class Reader:
    """Turns places into terms. A subclass says, in `visit`, where the leaves are."""

    def __init__(self, domain: Shape) -> None:
        self.domain = domain
        self.rounds: Container[np.dtype] = ()  # the types in which every result is rounded
        self.seen: dict[Place, Term] = {}
        self.made: dict[Any, Term] = {}

    def term(
        self,
        op: str,
        *args: Term,
        data: Any = None,
        span: Any = None,
        domain: Any = None,
        use: Use | None = None,
    ) -> Term:
        if span and not -_EXACT <= span[0] <= span[1] <= _EXACT:
            raise InOperation(f"has integers that may not be within ±{_EXACT}; cast them to floats")
        key = (
            op,
            args,
            repr(data) if op == "number" else data,
            span,
            domain,
            use,
        )  # -0.0 is not 0.0
        return self.made.setdefault(key, Term(op, args, data, span, domain, use))

    def leaf(self, kind: str, data: Any, dtype: Any, domain: Any = None) -> Term:
        integer = jnp.issubdtype(dtype, jnp.integer)
        span = (int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)) if integer else None
        return self.term(kind, data=data, span=span, domain=domain)

    def number(self, value: Any) -> Term:
        if jnp.issubdtype(type(value), jnp.integer):
            return self.term("number", data=float(value), span=(int(value), int(value)))
        boolean = jnp.issubdtype(type(value), jnp.bool_)
        return self.term("number", data=bool(value) if boolean else float(value))

    def truth(self, term: Term) -> Term:
        return self.term("ne", term, self.number(0.0))

    def wrapped(self, term: Term, dtype: np.dtype) -> Term:
        """An integer brought into its type's range, as 300 becomes 44 in uint8."""
        assert term.span is not None
        least, most = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
        if least <= term.span[0] and term.span[1] <= most:
            return term
        count = float(most - least + 1)
        turns = self.term(
            "div", self.term("sub", term, self.number(float(least))), self.number(count)
        )
        excess = self.term("mul", self.term("floor", turns), self.number(count))
        return self.term("sub", term, excess, span=(least, most))

    def read(self, place: Place) -> Term:
        # Generators stand in for recursion, whose depth Python limits.
        stack = [(place, self.visit(place))]
        answer: Any = None
        while place not in self.seen:
            try:
                wanted = stack[-1][1].send(answer)
            except StopIteration as stop:
                answer = self.seen[stack.pop()[0]] = stop.value
            except InOperation as error:
                nodes = (own.value.node for own, _ in reversed(stack) if own.value.node)
                suspects = (n for n in nodes if _can_move(n) or not isinstance(error, Misfit))
                error.operation = error.operation or next((n.operation for n in suspects), None)
                raise
            else:
                if (answer := self.seen.get(wanted)) is None:
                    stack.append((wanted, self.visit(wanted)))
        return self.seen[place]

    def visit(self, place: Place) -> Visit:
        value, node = place.value, place.value.node
        if jnp.issubdtype(value.dtype, jnp.complexfloating):
            raise Obstacle("it computes with complex numbers")
        if value.number is not None:
            return self.number(value.number)
        if node is None:
            raise Obstacle("it uses an array that is not among its arguments")
        if layouts.is_layout(node):
            return (yield layouts.origin(place, self.domain))
        if signed := _sign_bit_of(node):
            x = yield Place(signed, place.view)
            zero, inverse = self.number(0.0), self.term("div", self.number(1.0), x)
            return self.term("or", self.term("lt", x, zero), self.term("lt", inverse, zero))
        if node.name not in ELEMENTWISE or not (
            (op := of_primitive(node.name)) and op.runs_on_kernels
        ):
            raise refusal(node)
        args = []
        for operand in node.inputs:
            args.append((yield layouts.broadcast(operand, place, self.domain)))
        return self._apply(node, args, place.view)

    def _apply(self, node: Node, args: list[Term], view: View) -> Term:
        name, result, span = node.name, node.outputs[0], None
        booleans = [operand.dtype == bool for operand in node.inputs]
        if all(booleans) and (name == "convert_element_type" or name in _COMPARISONS):
            args = [self.term("float", arg, span=(0, 1)) for arg in args]
        if jnp.issubdtype(result.dtype, jnp.integer):
            from_float = name == "convert_element_type" and is_float(node.inputs[0].aval)
            if from_float or (span := _span(name, args)) is None:
                raise InOperation("gives integers in a way that no kernel does; keep them floats")
        elif result.dtype != bool and result.dtype not in REALS:
            raise Obstacle(f"the carry passes through numbers of type {result.dtype}{node.where}")
        if name == "convert_element_type":
            return self._converted(args[0], node.inputs[0].dtype, result.dtype)
        if name == "select_n" and not booleans[0]:
            chosen = args[1]
            for index, case in enumerate(args[2:], 1):
                reached = self.term("ge", args[0], self.number(float(index)))
                chosen = self.term("select_n", reached, chosen, case, span=span)
            return chosen
        data = tuple(node.params[p] for p in _PARAMETERS if p in node.params) or None
        use = Use(node, view) if rounds_its_gradient(node.eqn) else None
        term = self.term("add" if name == "add_any" else name, *args, data=data, span=span, use=use)
        if span:
            return self.wrapped(term, result.dtype)
        rounds = result.dtype in self.rounds and name not in _SELECTING
        return self._rounded(term, result.dtype) if rounds else term

    def _rounded(self, term: Term, dtype: np.dtype) -> Term:
        return self.term("rounded", term, data=(dtype, False))

    def _converted(self, term: Term, source: np.dtype, target: np.dtype) -> Term:
        if target == np.bool_:
            return self.truth(term)
        if jnp.issubdtype(target, jnp.integer):
            return self.wrapped(term, target)
        if jnp.issubdtype(source, jnp.floating):
            if narrows(source, target):
                return self._rounded(term, target)
            # No sum is regrouped across a cast, so a sum in float32 is never saved in 16 bits.
            return self.term("same", term) if source.itemsize < min(target.itemsize, 4) else term
        assert term.span is not None
        digits_fit = max(map(abs, term.span)) <= 2 ** (jnp.finfo(target).nmant + 1)
        if term.span[0] < 0:  # an integer has no -0.0
            term = self.term("add", term, self.number(0.0))
        return term if digits_fit else self._rounded(term, target)


def _sign_bit_of(node: Node) -> Any:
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
