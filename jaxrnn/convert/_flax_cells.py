"""Reads Flax's own cells, and `RNN` and `Bidirectional` around them."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn._bound import Join
from jaxrnn._core.types import LayerFunction, PyTree
from jaxrnn._flax import cells
from jaxrnn._step.lowering import Simplifier
from jaxrnn._step.step import UnsupportedStep
from jaxrnn.convert._common import Direction, activation_options, by_value

_MERGES: list[tuple[str | Join, Callable[..., jax.Array]]] = [
    ("sum", jnp.add),
    (Join("product"), jnp.multiply),
    (Join("mean"), lambda a, b: (a + b) / 2),
    (Join("mean"), lambda a, b: (a + b) * 0.5),
]


class Api(NamedTuple):
    flax: ModuleType  # flax.nnx or flax.linen
    ours: ModuleType  # jaxrnn's module of that name


def read(what: str, api: Api, module: Any) -> tuple[LayerFunction, PyTree, dict[str, Any]]:
    """The function, the `params` and the options."""
    if type(module) in (api.flax.Bidirectional, api.ours.Bidirectional):
        # It overrides the time_major, reverse and keep_order of both.
        directions = [_direction(what, api, r) for r in (module.forward_rnn, module.backward_rnn)]
        forward, backward = ((d.function, d.options, d.weights.recurrent.shape) for d in directions)
        if forward != backward:
            raise ValueError(
                f"{what} has a backward_rnn of another type or size, or with other options. "
                "Convert its forward_rnn and its backward_rnn separately."
            )
        hidden = directions[0].weights.recurrent.shape[0]
        options: dict[str, Any] = {"merge": _merge(what, module.merge_fn, hidden)}
    else:
        if isinstance(module, api.flax.RNNCellBase):
            module = api.flax.RNN(module)
        directions, options = [_direction(what, api, module)], {"reverse": bool(module.reverse)}
        if module.reverse and not module.keep_order:
            raise ValueError(
                f"{what} has reverse=True and keep_order=False, but a layer's y is always aligned "
                "with x. Convert it with keep_order=True, and flip y."
            )
    function = directions[0].function
    options |= directions[0].options | {"time_major": bool(module.time_major)}
    options |= activation_options(function, [direction.activations for direction in directions])
    return function, [[direction.weights for direction in directions]], options


def _direction(what: str, api: Api, rnn: Any) -> Direction:
    if type(rnn) not in (api.flax.RNN, api.ours.RNN):
        raise TypeError(
            f"from_flax: got a {type(rnn).__module__}.{type(rnn).__name__}, but needs one of "
            "Flax's cells, an RNN or Bidirectional of one, or one of jaxrnn's stacks. A subclass "
            "may compute anything: copy its weights into a plain one. From a model, pass the "
            "submodule."
        )
    runner = api.ours._Runner(rnn, None)
    try:
        function, weights, options = runner.read_cell()
    except cells.NotFusableError as reason:
        hint = " Pass this module's own part of the variables." if "missing" in str(reason) else ""
        raise ValueError(f"{what} cannot be converted, because {reason}.{hint}") from None
    cell = rnn.cell
    activations = {name: getattr(cell, name, None) for name in ("activation_fn", "gate_fn")}
    for name, activation in activations.items():
        if isinstance(activation, api.flax.Module):
            raise ValueError(
                f"{what} has a module, {type(activation).__name__}, as its {name}, but a layer's "
                "activations have no state. Use a plain function."
            )
    hidden = weights.recurrent.shape[0]
    if cell.carry_init is not None:
        with jax.core.eval_context():
            if np.any(cell.carry_init(jax.random.key(0), (2, hidden), jnp.float32)):
                raise ValueError(
                    f"{what} has a carry_init that does not give zeros. Convert it with the "
                    "default one, and pass the carry as the layer's state."
                )
    if getattr(cell, "residual", False):  # It adds h before the activation.
        if min(jnp.dtype(t).itemsize for t in (weights.recurrent.dtype, cell.dtype or float)) < 4:
            raise ValueError(
                f"{what} has residual=True, which adds 1 to the recurrent weights' diagonal, and "
                "16 bits would round that sum. Convert it with dtype and param_dtype float32."
            )
        identity = jnp.eye(hidden, dtype=weights.recurrent.dtype)
        weights = weights._replace(recurrent=weights.recurrent + identity)
    options["implementation"] = runner.implementation
    activation, gate = map(by_value, activations.values())
    return Direction(function, options, weights, (activation, gate))


def _merge(what: str, merge_fn: Callable[..., jax.Array], hidden: int) -> str | Join:
    """The `merge` that has the same operations."""
    halves = [jax.ShapeDtypeStruct((2, 3, hidden), np.float32)] * 2
    theirs, concat = (
        jax.make_jaxpr(lambda a, b, f=f: f(a, b))(*halves)
        for f in (merge_fn, lambda a, b: jnp.concatenate([a, b], axis=-1))
    )
    if str(theirs) == str(concat):
        return "concat"
    s = Simplifier(np.float32)
    try:
        target, *known = (
            s.traced(function, s.port("a"), s.port("b"))
            for function in (merge_fn, *(function for _, function in _MERGES))
        )
        if target in known and theirs.out_avals[0].shape == halves[0].shape:
            return _MERGES[known.index(target)][0]
    except (UnsupportedStep, TypeError, ValueError, IndexError):
        pass  # It needs axes, so it is none of those.
    raise ValueError(
        f"{what} has merge_fn={getattr(merge_fn, '__name__', merge_fn)}, but only concatenation, "
        "a + b, a * b and (a + b) / 2 exist here. Convert it with the default, and join the halves "
        "of y."
    )
