"""Differentiates a scan, by letting JAX differentiate the user's own, with its custom rules.

That gives a scan that also writes what the gradient will read, and a reversed one. Each is then run
like any other, and can itself be differentiated again. Left to itself, JAX would save nearly every
value of every step. So the step is put under a checkpoint, and the reversed scan computes most of
them again.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun
from jax.extend.core.primitives import remat_p
from jax.interpreters import ad, partial_eval

from jaxrnn._core import forward_mode, jaxprs, tuning
from jaxrnn._core.explain import Record
from jaxrnn._core.jaxprs import Arrays
from jaxrnn._core.sharding import mixing_freely
from jaxrnn._rows import matrices
from jaxrnn._rows.lowering import RowOptions

# Runs a jaxpr on its operands, with its scans on row kernels.
RunOnRows = Callable[[ClosedJaxpr, RowOptions, Arrays], Arrays]

# The gradient reads the results of these, which are small beside the work that makes them. It
# computes all else again. A maximum is not among them: its gradient looks for the element that
# equals it, and one that is computed again could differ in its last bit.
_SAVED = {
    "argmax", "argmin", "cholesky", "dot_general", "dynamic_slice", "gather", "lu", "reduce_prod",
    "reduce_sum", "triangular_solve",
}  # fmt: skip
# JAX's own custom functions, whose rules are their true derivatives.
_EXACT_RULES = (
    "_det", "_log_ndtr", "_logit", "_ndtr", "_sinc_maclaurin", "_slogdet_lu", "_softmax",
    "log1mexp", "log_ndtr", "logaddexp", "logaddexp2", "logit", "relu", "relu6", "xlog1py", "xlogy",
)  # fmt: skip
_FORWARD_MODE = "XLA multiplies many tangents by a large matrix faster than a row kernel does"


def _holds(eqn: JaxprEqn, *names: str) -> bool:
    return any(inner.primitive.name in names for inner in jaxprs.nested(eqn))


def has_large_weights(scan: JaxprEqn) -> bool:
    """Whether the scan has a product, and a constant that may be a large matrix of it."""
    shapes = [getattr(v.aval, "shape", ()) for v in jaxprs.scan_parts(scan, scan.invars)[0]]
    is_large = any(
        math.prod(shape[-2:]) > tuning.ROWS_SMALL_MATRIX for shape in shapes if len(shape) > 1
    )
    return is_large and _holds(scan, "dot_general")


def _is_saved(saved: set[str], primitive: Primitive, *types: ShapedArray, **params: Any) -> bool:
    if primitive.name not in saved:
        return False
    if any(jnp.issubdtype(aval.dtype, jnp.complexfloating) for aval in types):
        return False  # JAX would apply `reduce_precision` to it, and fail
    if primitive.name == "dot_general":  # but not an outer product
        return any(types[0].shape[k] > 1 for k in params["dimension_numbers"][0][0])
    return True


def has_own_rule(eqn: JaxprEqn) -> bool:
    is_custom = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    return is_custom and not jaxprs.is_defined_by_jax(eqn.params["call_jaxpr"], *_EXACT_RULES)


def _with_checkpoints(eqn: JaxprEqn, operands: Arrays, is_tiled: bool) -> Arrays:
    """The scan, whose gradient keeps only its carries and what `_is_saved`.

    A step with a rule of the user's gets none. At a second derivative JAX's scan forgets such a
    rule, and a step that is computed again would not.
    """
    if any(map(has_own_rule, jaxprs.nested(eqn))):
        return jaxprs.bind(eqn, operands)
    (consts, first, xs), body = (
        jaxprs.scan_parts(eqn, operands),
        jaxprs.opened(eqn.params["jaxpr"])[0],
    )
    # The gradient of these gathers their results, and compares.
    saved = _SAVED - {"gather"} if _holds(eqn, "scatter-max", "scatter-min") else _SAVED
    policy = functools.partial(_is_saved, saved)

    options = {"prevent_cse": False, "differentiated": False, "policy": policy}
    checkpointed = functools.partial(remat_p.bind, jaxpr=body, **options)
    if is_tiled and not matrices.has_inner_scan(eqn):
        return matrices.in_chunks(eqn, checkpointed, *operands)

    def step(carries: list[Array], xs: list[Array]) -> tuple[list[Array], list[Array]]:
        results = checkpointed(*consts, *carries, *xs)
        return list(results[: len(carries)]), list(results[len(carries) :])

    finals, ys = lax.scan(step, first, xs, eqn.params["length"], eqn.params["reverse"])
    return [*finals, *ys]


def _depends(closed: ClosedJaxpr, first: int) -> list[bool]:
    """Whether each result may depend on the operands from `first` on."""
    reached = set(closed.jaxpr.invars[first:])
    for eqn in closed.jaxpr.eqns:
        if any(v in reached for v in eqn.invars if not isinstance(v, Literal)):
            reached.update(eqn.outvars)
    return [not isinstance(v, Literal) and v in reached for v in closed.jaxpr.outvars]


@dataclasses.dataclass(frozen=True)
class _Derivative:
    """From the residuals and the tangents, to the tangents of the results that are `live`."""

    linear: ClosedJaxpr  # which gives those of all results
    count: int  # of the residuals
    live: Sequence[int]
    options: RowOptions
    run: RunOnRows

    def push(self, *operands: Array) -> Arrays:
        with jax.named_scope(jaxprs.PASSED_OVER):
            every = jaxpr_as_fun(self.linear)(*operands)
        return [every[k] for k in self.live]

    @mixing_freely
    def on_kernels(self, push: ClosedJaxpr, operands: Arrays) -> Arrays:
        options = dataclasses.replace(self.options, name=f"jvp({self.options.name})", outputs=None)
        return self.run(push, options, operands)

    @mixing_freely
    def pull(self, residuals: Arrays, cotangents: Arrays) -> Arrays:
        present = {k: c for k, c in zip(self.live, cotangents, strict=True) if c is not None}

        def transposed(residuals: Arrays, present: dict[int, Array]) -> Any:
            def some(*tangents: Array) -> dict[int, Array]:
                every = jaxpr_as_fun(self.linear)(*residuals, *tangents)
                return {k: every[k] for k in present}

            return jax.linear_transpose(some, *self.linear.in_avals[self.count :])(present)

        backward = jax.make_jaxpr(transposed)(list(residuals), present)
        name = f"transpose({self.options.name})"
        options = dataclasses.replace(self.options, name=name, outputs=None)
        return self.run(backward, options, [*residuals, *present.values()])

    def reach(self, present: Sequence[bool]) -> Sequence[bool]:
        wanted = set(itertools.compress(self.live, present))
        used = [k in wanted for k in range(len(self.linear.out_avals))]
        return partial_eval.dce_jaxpr(self.linear.jaxpr, used)[1][self.count :]


@mixing_freely
def jvp(
    eqn: JaxprEqn, options: RowOptions, run: RunOnRows, primals: Arrays, tangents: Arrays
) -> tuple[Arrays, Arrays]:
    """The scan's results, and their tangents. One that no tangent reaches has a symbolic zero."""
    avals, count = jaxprs.types_of(eqn.invars), len(eqn.outvars)
    moving = {
        i: t for i, t in enumerate(tangents) if type(t) is not ad.Zero and jaxprs.is_inexact(t)
    }

    def linearized(*operands: Array) -> Any:
        def of_moving(*moved: Array) -> Arrays:
            own = dict(zip(moving, moved, strict=True))
            return _with_checkpoints(eqn, jaxprs.replaced(operands, own), options.is_tiled)

        return jax.linearize(of_moving, *(operands[i] for i in moving))

    forward, (_, function) = jax.make_jaxpr(linearized, return_shape=True)(*avals)
    flat = run(forward, dataclasses.replace(options, outputs=count), primals)
    results, residuals = flat[:count], flat[count:]

    def apply(residuals: Arrays, tangents: Arrays) -> Any:
        return jax.tree.unflatten(jax.tree.structure(function), residuals)(*tangents)

    given = [avals[i].to_tangent_aval() for i in moving]
    linear = jax.make_jaxpr(apply)(forward.out_avals[count:], given)
    live = [k for k, depends in enumerate(_depends(linear, len(residuals))) if depends]
    derivative = _Derivative(linear, len(residuals), live, options, run)
    types, push = [linear.out_avals[k] for k in live], derivative.push
    if _holds(eqn, "custom_vjp_call"):  # `vmap` traces `push`, which JAX's own would then refuse
        push = functools.partial(forward_mode.transposed, derivative.pull, types, len(residuals))
    name = f"jvp({options.name})"
    record = Record(name, "xla", "reference", _FORWARD_MODE, 0, 0, source=options.source)
    kernels = None if has_large_weights(eqn) and not options.is_tiled else derivative.on_kernels
    arrays = residuals, [*moving.values()]
    found = forward_mode.linear_map(
        *arrays, push, derivative.pull, types, record, derivative.reach, kernels
    )
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, jaxprs.replaced(zeros, dict(zip(live, found, strict=True)))
