"""Takes a random key out of a loop's carry, if the keys do not depend on the loop's floats.

Example: a step begins with `key, sub = split(key)`. A first loop then carries only `key`, and
writes it at every step. The user's loop reads those keys as a sequence, so `hoisting` can make all
of its random draws before it. The bits are the same.

The first loop holds each key as its two 32-bit words, and so it too can run on a row kernel.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry_prng_impl

from jaxrnn._core import jaxprs
from jaxrnn._rows.arrays import Foreign, Scan, operation_of
from jaxrnn._rows.hoisting import RunScan
from jaxrnn._rows.reading import dependents
from jaxrnn._step.step import Step, Value, depth_first, ordered, rewritten

# These only move keys, so they do the same to each word.
_MOVES = {
    "broadcast_in_dim", "concatenate", "dynamic_slice", "reshape", "select_n", "slice", "split",
    "squeeze", "stack", "transpose", "unstack",
}  # fmt: skip
_MAKERS = {"random_fold_in", "random_split", "random_unwrap", "random_wrap"}


def _is_key(x: Array | Value | jax.core.ShapedArray) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))


def _foreign(value: Value) -> JaxprEqn | None:
    op = operation_of(value)
    return op.eqn if isinstance(op, Foreign) else None


def _on_words(eqn: JaxprEqn, *arrays: Array) -> Sequence[Array]:
    """The equation, where each key is an array with a last axis of two words."""
    name = eqn.primitive.name
    if name in _MOVES:
        axes = [-1 if _is_key(aval) else None for aval in jaxprs.types_of(eqn.invars)]
        return jax.vmap(functools.partial(jaxprs.bind, eqn), (axes,), -1)(list(arrays))
    if name == "random_split":
        function = functools.partial(threefry_prng_impl.split, shape=eqn.params["shape"])
        for _ in range(arrays[0].ndim - 1):
            function = jax.vmap(function)
        return [function(arrays[0])]
    if name == "random_fold_in":
        return [jnp.vectorize(threefry_prng_impl.fold_in, signature="(2),()->(2)")(*arrays)]
    return arrays


def _chain(scan: Scan) -> list[int]:
    """The carries of the first loop: keys, and what random draws are made from, such as a counter.

    None of them may depend on a float carry, or on what no row kernel can compute.
    """
    values, carries = scan.body.values, scan.body.inputs["carries"]
    nexts = dict(zip(carries, scan.body.outputs["carries"], strict=True))

    def needs(roots: Iterable[Value]) -> set[Value]:
        """After any number of steps."""
        found, more = set[Value](), list(roots)
        while more:
            found.update(depth_first(more, found))
            more = [new for old, new in nexts.items() if old in found and new not in found]
        return found

    def can_run_first(value: Value) -> bool:
        eqn = _foreign(value)
        if eqn:
            return eqn.primitive.name in _MAKERS or _moves_keys(eqn)
        return not (value in nexts and jaxprs.is_inexact(value))

    if not any(_foreign(value) or _is_key(value) for value in (*carries, *values)):
        return []
    later = [v for v in carries if not all(map(can_run_first, needs([v])))]
    stateful = dependents(values, later)
    draws = [v for v in depth_first(nexts.values()) if _foreign(v) and v not in stateful]
    chain = needs([*draws, *(v for v in carries if _is_key(v) and v not in later)])
    return [k for k, carry in enumerate(carries) if carry in chain]


def _moves_keys(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _MOVES and all(map(_is_key, jaxprs.types_of(eqn.outvars)))


def with_keys_ahead(
    scan: Scan, operands: Sequence[Array], run_keys: RunScan, run: RunScan
) -> Sequence[Array]:
    """The scan's results, from `run` of a scan that carries no key.

    `run_keys` gets the first loop. That can only be called: its values still have the keys' types.
    """
    inputs, outputs = scan.body.inputs, scan.body.outputs
    if not (chain := _chain(scan)):
        return run(scan, operands)
    given = dict(zip(scan.ports, operands, strict=True))
    keys, nexts = ([side["carries"][k] for k in chain] for side in (inputs, outputs))
    values = ordered([*keys, *nexts])

    def on_words(value: Value, args: tuple[Value, ...]) -> Value | None:
        if not (eqn := _foreign(value)):
            return None
        return dataclasses.replace(value, args=args, params=(functools.partial(_on_words, eqn),))

    new = rewritten(values, {}, on_words)
    read = {name: [v for v in some if v in new] for name, some in inputs.items()}
    body = Step(read, {"carries": [new[v] for v in nexts], "ys": keys})
    first = dataclasses.replace(scan, body=body)
    words = [jax.random.key_data(given[v]) if _is_key(v) else given[v] for v in first.ports]
    made = [
        jax.random.wrap_key_data(array, impl="threefry2x32") if _is_key(key) else array
        for key, array in zip(keys * 2, run_keys(first, words), strict=True)
    ]
    given |= zip(keys, made[len(keys) :], strict=True)

    kept = [k for k in range(len(inputs["carries"])) if k not in chain]
    body = Step(
        {**inputs, "carries": [inputs["carries"][k] for k in kept], "xs": [*inputs["xs"], *keys]},
        {**outputs, "carries": [outputs["carries"][k] for k in kept]},
    )
    second = dataclasses.replace(scan, body=body)
    results = run(second, [given[port] for port in second.ports])
    finals = dict(zip(chain, made, strict=False)) | dict(zip(kept, results, strict=False))
    return [*(finals[k] for k in sorted(finals)), *results[len(kept) :]]
