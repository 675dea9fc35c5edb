"""Operations that do not look elementwise, like a product or like a sum, rewritten to do so.

Each function here takes an equation and its inputs. It gives another way to write that equation, or
None if it does not apply.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxrnn._core import jaxprs
from jaxrnn._dense.cell import accumulator
from jaxrnn._dense.products import asks_for_float64
from jaxrnn._fuse.graph import LAYOUTS, Node, Tensor
from jaxrnn._fuse.layouts import is_pointwise
from jaxrnn._step.rounding import narrows

Idiom = tuple[Callable[..., object], Sequence[Tensor]]  # a function, and its arguments

_MOST_SUB_STEPS = 16
_MOST_CASES = 16  # of `jnp.select` and `jnp.piecewise`
# For each reduction, its pairwise operation and the longest axis to write out. Pairwise maxima
# share a tie's gradient as `reduce_max` does only if there are two.
_FEW = {"reduce_sum": (lax.add, 4), "reduce_max": (lax.max, 2), "reduce_min": (lax.min, 2)}
_FEW |= {"reduce_or": (lax.bitwise_or, _MOST_CASES), "reduce_and": (lax.bitwise_and, _MOST_CASES)}


def holds_only(eqn: JaxprEqn, *others: str) -> bool:
    """Whether all within the equation is pointwise, moves elements, or is one of the `others`."""
    names = (inner.primitive.name for inner in itertools.islice(jaxprs.nested(eqn), 1, None))
    return all(is_pointwise(name) or name in (*LAYOUTS, "cond", "jit", *others) for name in names)


def boolean_factor(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """`mask * x` as `where(mask, x, 0)`. XLA compiles it so, and programs mask NaN that way."""
    if eqn.primitive.name != "mul" or not all(jaxprs.is_float(v.aval) for v in inputs):
        return None
    for mask, other in (inputs, inputs[::-1]):
        is_finite = other.number is not None and np.isfinite(other.number)
        # Spikes times weights are the terms of a product, and XLA does not select there.
        spread = any(m == 1 != n for m, n in zip(mask.shape, other.shape, strict=False))
        are_weights = spread and not other.varying
        if _is_boolean(mask) and mask.dtype == other.dtype and not (is_finite or are_weights):
            return (lambda mask, x: jnp.where(mask != 0, x, 0)), [mask, other]
    return None


def _is_boolean(value: Tensor) -> bool:
    """Whether it was converted from booleans, and then at most moved."""
    while (node := value.node) and len(node.inputs) == 1 and value.dtype != bool:
        if node.name not in LAYOUTS and node.name != "convert_element_type":
            break
        value = node.inputs[0]
    return bool(value.dtype == bool)


def without_overflow(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """`log(exp(x))` as x, and the like. XLA cancels these, so they are finite as written."""
    name = eqn.primitive.name
    if not all(jaxprs.is_float(value.aval) for value in inputs):
        return None
    makers = tuple(value.maker for value in inputs)
    inner = [v.node.inputs[0] if v.node and v.node.inputs else v for v in inputs]
    if (name, *makers) == ("log", "exp"):
        return (lambda x: x), inner
    if (name, *makers) == ("mul", "exp", "exp") and inputs[0].shape == inputs[1].shape:
        return (lambda a, b: jnp.exp(a + b)), inner
    if (name, *makers) == ("div", "exp", "exp") and inputs[0].shape == inputs[1].shape:
        return (lambda a, b: jnp.exp(a - b)), inner
    if (name, makers[0]) == ("pow", "exp") and inputs[0].dtype == inputs[1].dtype:
        return (lambda a, b: jnp.exp(a * b)), [inner[0], inputs[1]]
    if name == "sqrt" and (node := inputs[0].node) and _is_a_square(node):
        return jnp.abs, inner
    return None


def _is_a_square(node: Node) -> bool:
    is_power = node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2)
    return is_power or (node.name == "mul" and node.inputs[0] is node.inputs[1])


def _product(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """`(h[:, :, None] * R).sum(1)` as a product. It has the same terms, in full precision."""
    summed = inputs[0]
    if (eqn.primitive.name, summed.maker) != ("reduce_sum", "mul") or summed.node is None:
        return None
    factors = sorted(summed.node.inputs, key=lambda value: not value.varying)
    h, r = ([axis for axis, size in enumerate(v.shape) if size != 1] for v in factors)
    axes, rank = set(eqn.params["axes"]), len(summed.shape)
    if factors[1].varying or set(r) <= set(h) or not axes <= set(h) & set(r):
        return None

    def product(a: Array, b: Array) -> Array:
        kept = [axis for axis in range(rank) if axis in h + r and axis not in axes]
        operands = (a.squeeze(), h, b.squeeze(), r, kept)
        result = jnp.einsum(*operands, precision=lax.Precision.HIGHEST)
        return result.reshape([n for axis, n in enumerate(summed.shape) if axis not in axes])

    plain = jaxprs.is_float(summed.aval) and all(v.dtype == summed.dtype for v in factors)
    return (product, factors) if plain else None


def _inner_product(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """`h @ v` for a vector v, or a row's product with itself: a sum over units costs far less.

    Like the product, it multiplies and sums in float32 at least.
    """
    if eqn.primitive.name != "dot_general":
        return None
    summed, batch = eqn.params["dimension_numbers"]
    free = [
        [a for a in range(len(value.shape)) if a not in (*summed[i], *batch[i])]
        for i, value in enumerate(inputs)
    ]
    thin = [all(value.shape[a] == 1 for a in free[i]) for i, value in enumerate(inputs)]
    (result,) = jaxprs.types_of(eqn.outvars)
    depth, wide = math.prod(inputs[0].shape[a] for a in summed[0]), accumulator(result.dtype)
    if not any(thin[i] and inputs[1 - i].carries for i in (0, 1)) or depth <= _FEW["reduce_sum"][1]:
        return None

    def inner(*arrays: Array) -> Array:
        sides = []
        for i, array in enumerate(arrays):
            array = lax.transpose(array.astype(wide), (*batch[i], *free[i], *summed[i]))
            kept = len(batch[i]) + len(free[i])
            start = len(batch[i]) if i else kept  # of the other side's free axes
            other = range(start, start + len(free[1 - i]))
            sides.append(lax.expand_dims(array.reshape(*array.shape[:kept], depth), other))
        return (sides[0] * sides[1]).sum(-1).astype(result.dtype)

    fits = all(jaxprs.is_float(v) and not narrows(v.dtype, wide) for v in inputs)
    plain = jaxprs.is_float(result) and not asks_for_float64(eqn.params["precision"])
    return (inner, inputs) if plain and fits else None


def over_a_few(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """A reduction over a short axis, such as one of gates or of cases, one element at a time.

    `argmax` and `cumsum` are unrolled only for integers and booleans, which are exact.
    """
    name, params, operand = eqn.primitive.name, eqn.params, inputs[0]
    if name not in (*_FEW, "argmax", "cumsum"):
        return None
    axis, *more = params["axes"] or [None] if "axes" in params else [params["axis"]]
    combine, most = _FEW.get(name, (lax.add, 0 if jaxprs.is_inexact(operand.aval) else _MOST_CASES))
    if more or axis is None or not 0 < operand.shape[axis] <= most or params.get("reverse"):
        return None
    if operand.aval.sharding.spec.partitions[axis] is not None:  # no device has all its elements
        return None

    def unrolled(array: Array) -> Array:
        parts = [lax.index_in_dim(array, i, axis, False) for i in range(operand.shape[axis])]
        if name == "cumsum":
            return jnp.stack(list(itertools.accumulate(parts, combine)), axis)
        if name != "argmax":
            return functools.reduce(combine, parts)
        best, index = parts[0], jnp.zeros_like(parts[0], params["index_dtype"])
        for i, part in enumerate(parts[1:], 1):
            best, index = jnp.where(part > best, part, best), jnp.where(part > best, i, index)
        return index

    return unrolled, [operand]


def may_be_over_units(eqn: JaxprEqn, operand: Tensor) -> bool:
    """Whether what `over_a_few` unrolls may instead be a reduction over a few units.

    It is not if it runs over stacked conditions, as in `jnp.select`.
    """
    over_cases = operand.dtype == bool and operand.maker in ("concatenate", "stack")
    return eqn.primitive.name != "cumsum" and not over_cases


def _write(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """`h.at[...].set(x)` and `.add(x)`: only a select or a sum stays in the loop.

    The indices are fixed, so the scatter itself, with its duplicates and dropped indices, can write
    into zeros before the loop.
    """
    name = eqn.primitive.name
    if name not in ("scatter", "scatter-add") or inputs[1].varying or inputs[2].carries:
        return None

    def write(array: Array, indices: Array, updates: Array) -> Array:
        (written,) = jaxprs.bind(eqn, [jnp.zeros_like(array), indices, updates])
        if name == "scatter-add":
            return jnp.add(array, written)
        (marks,) = jaxprs.bind(eqn, [jnp.zeros_like(array), indices, jnp.ones_like(updates)])
        return lax.select(marks != 0, written, array)

    return write, inputs


def _pad(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """A `pad` at the edges, as a slice and a concatenation. It is the transpose of a slice."""
    edges = eqn.params["padding_config"] if eqn.primitive.name == "pad" else None
    if edges is None or any(interior for _, _, interior in edges):
        return None

    def padded(x: Array, value: Array) -> Array:
        for axis, (low, high, _) in enumerate(edges):
            if min(low, high) < 0:
                x = lax.slice_in_dim(x, max(-low, 0), x.shape[axis] + min(high, 0), axis=axis)
            before, after = (
                [jnp.broadcast_to(value, (*x.shape[:axis], n, *x.shape[axis + 1 :]))]
                if n > 0
                else []
                for n in (low, high)
            )
            x = lax.concatenate([*before, x, *after], axis)
        return x

    sizes = zip(inputs[0].shape, edges, strict=True)
    return (padded, inputs) if all(n + min(e[0], 0) + min(e[1], 0) > 0 for n, e in sizes) else None


def _sub_steps(eqn: JaxprEqn, inputs: Sequence[Tensor]) -> Idiom | None:
    """A short, pointwise scan, as in `polyval` or an integrator, with its steps written out."""
    length = eqn.params["length"] if eqn.primitive.name == "scan" else 0
    if not (length in range(1, _MOST_SUB_STEPS + 1) and holds_only(eqn)):
        return None

    def unrolled(*operands: Array) -> list[Array]:
        consts, carries, xs = jaxprs.scan_parts(eqn, operands)
        step, order, ys = jaxpr_as_fun(eqn.params["jaxpr"]), -1 if eqn.params["reverse"] else 1, []
        for t in range(length)[::order]:
            results = step(*consts, *carries, *(lax.index_in_dim(x, t, 0, False) for x in xs))
            # Unrolled outside a kernel, a clock's (t + dt) + dt would become XLA's t + 2·dt.
            carries = list(map(lax.optimization_barrier, results[: len(carries)]))
            ys.append(results[len(carries) :])
        return [*carries, *map(jnp.stack, zip(*ys[::order], strict=True))]

    return unrolled, inputs


# For an equation that a carry reaches. The first that applies is taken.
IDIOMS = (without_overflow, _product, _inner_product, over_a_few, _write, _pad, _sub_steps)
