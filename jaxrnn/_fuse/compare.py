"""`compare`: runs a function as plain JAX and fused, and measures both."""

import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.stages import Compiled

from jaxrnn._core import asked, jaxprs
from jaxrnn._core.explain import explain
from jaxrnn._core.types import PyTree
from jaxrnn._fuse import eager, modules
from jaxrnn._fuse.arguments import flatten, is_array
from jaxrnn._fuse.comparison import Comparison, Measurement, accuracy
from jaxrnn._fuse.functions import fuse
from jaxrnn._fuse.nnx_objects import is_nnx_object

_TIMING_SECONDS = 0.5  # for the two programs of one pass together, but see _FEWEST_ROUNDS
_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 100
_ROUND_SECONDS = (
    0.005  # on a GPU, calls are queued for this long, which hides the wait for the last
)

ArraysByPath = dict[str, Array]  # arrays, by how the user would write them: "args[0]['kernel']"


def compare(fn: Callable[..., object], *args: object, **kwargs: object) -> Comparison:
    """Runs `fn(*args, **kwargs)` as plain JAX and under `fuse`, and measures both.

    It makes no difference whether `fn` already has a `fuse` or a `jit`. On the plain side, every
    loop and layer runs as plain JAX operations, even one that asks for "native". Each side is
    compiled, and then called many times. No argument is changed or donated.

    Args:
      fn: Whatever `fuse` takes. A module's weights count as arguments, and what `fn` changes in an
        NNX object counts as a result.
      *args: Its arguments. Arrays are traced, and anything else is passed as it is.
      **kwargs: Its keyword arguments, likewise.

    Returns:
      An object that prints as a table. Its `forward` and `gradient` each have `error` (the relative
      norm of the difference, in the array where that is largest), `plain_seconds` and
      `fused_seconds` (of one call), and `plain_bytes` and `fused_bytes` (of scratch memory).
      `gradient` is that of the float arguments under a fixed random cotangent, with its forward
      pass; it is None where JAX cannot take it. `records` is what `explain` gives for `fuse(fn)`.
    """
    if not callable(fn):
        raise TypeError(
            f"compare: fn is of type {type(fn).__name__}, but must be callable. "
            "Pass the function and its arguments apart: compare(fn, *args)."
        )
    modules.refuse_hidden_weights("compare", fn)
    with jax.disable_jit(False):
        call = _FlatCall(fn, args, kwargs)
        with asked.only_plain():
            plain = call.traced()
            expected = _run(plain, call.inputs)
        fused = call.traced(plain.results)
        records = explain(fused, call.inputs)
        forward, notes = _measure("forward", expected, _run(fused, call.inputs))
        gradient, more_notes = _measure_gradient(plain, fused, call.inputs, expected.results)
    return Comparison(forward, gradient, records, (*notes, *more_notes))


@dataclasses.dataclass(frozen=True)
class _Traced:
    """One side, as a pure function from named arrays to named arrays."""

    jaxpr: ClosedJaxpr
    results: Sequence[str]

    def __call__(self, inputs: ArraysByPath) -> ArraysByPath:
        # A ref stands among the constants. Each call gets a copy, so that the user's is unchanged.
        jaxpr, consts = jaxprs.opened(self.jaxpr)
        consts = [jax.new_ref(c[...]) if isinstance(c, jax.Ref) else c for c in consts]
        outputs = jaxpr_as_fun(ClosedJaxpr(jaxpr, consts))(*jax.tree.leaves(inputs))
        refs = {f"ref {i}": c[...] for i, c in enumerate(consts) if isinstance(c, jax.Ref)}
        return dict(zip(self.results, outputs, strict=True)) | refs


class _FlatCall:
    """A function and its arguments, with the arrays of both taken out as `inputs`."""

    def __init__(self, fn: Callable[..., object], args: PyTree, kwargs: PyTree) -> None:
        self._template, holders = modules.taken_apart(fn)
        given = {"fn": holders, "args": args, "kwargs": kwargs}
        leaves, self._rebuild_arguments = flatten(given, is_nnx_object)
        objects = {i: leaf for i, leaf in enumerate(leaves) if is_nnx_object(leaf)}
        split: PyTree = sys.modules["flax.nnx"].split(objects) if objects else (None, None)
        self._graph, state = split
        self._leaves, self._rebuild = flatten(
            (state, jaxprs.replaced(leaves, dict.fromkeys(objects)))
        )
        names = {id(leaf): name for name, leaf in _by_name(given).items()}
        self._places: dict[str, int] = {}
        for place, leaf in enumerate(self._leaves):
            name = names.get(id(leaf), "an NNX object")
            _require_values(name, leaf)
            if is_array(leaf):  # one array may be given twice
                self._places[f"{name} ({place})" if name in self._places else name] = place
        if not eager.is_eager():
            raise TypeError(_TRACED.format("its caller"))
        self.inputs = {name: jnp.asarray(self._leaves[i]) for name, i in self._places.items()}

    def traced(self, results: Sequence[str] | None = None) -> _Traced:
        """`fuse(fn)`, giving the arrays with these names; by default, all that it makes."""

        def pure(inputs: ArraysByPath) -> ArraysByPath:
            arrays = {place: inputs[name] for name, place in self._places.items()}
            state, leaves = self._rebuild(iter(jaxprs.replaced(self._leaves, arrays)))
            nnx = sys.modules.get("flax.nnx")
            copies = nnx.merge(self._graph, state) if nnx and state is not None else {}
            given = self._rebuild_arguments(iter(jaxprs.replaced(leaves, copies)))
            fused = fuse(modules.filled(self._template, given["fn"]))
            made = _by_name({"result": fused(*given["args"], **given["kwargs"])})
            updated = _by_name({"NNX state": nnx.state(copies)}) if nnx and copies else {}
            if results is not None:
                return {name: (made | updated)[name] for name in results}
            unchanged = set(map(id, inputs.values()))
            made |= {name: a for name, a in updated.items() if id(a) not in unchanged}
            return {name: a for name, a in made.items() if isinstance(a, jax.Array)}

        jaxpr, shapes = jax.make_jaxpr(pure, return_shape=True)(self.inputs)
        for constant in jaxpr.consts:
            _require_values("an array that fn closes over", constant)
        if not (shapes or any(isinstance(c, jax.Ref) for c in jaxpr.consts)):
            raise ValueError(
                "compare: fn returns no JAX array and changes no NNX object, so there is nothing "
                "to compare. Return what it computes."
            )
        return _Traced(jaxpr, sorted(shapes))


_TRACED = "compare: {} is being traced, but compare runs fn. Call it outside jit, grad and vmap."


def _require_values(name: str, value: object) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(_TRACED.format(name))
    if isinstance(value, jax.ShapeDtypeStruct):
        raise TypeError(
            f"compare: {name} is a ShapeDtypeStruct, but must be an array, since compare runs fn. "
            "With shapes alone, use explain(fuse(fn), *args)."
        )
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError(
            f"compare: {name} has been deleted, probably because an earlier call donated it. "
            "Pass the array that that call returned."
        )


def _by_name(trees: dict[str, PyTree]) -> dict[str, PyTree]:
    """The leaves of the trees: {"args": [{"w": a}]} gives {"args[0]['w']": a}."""
    return {
        root + jax.tree_util.keystr(path): leaf
        for root, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


@dataclasses.dataclass(frozen=True)
class _Run:
    """A compiled program that has been called once."""

    call: Callable[[], ArraysByPath]
    results: ArraysByPath
    scratch_bytes: int
    has_effects: bool


def _run(function: Callable[..., ArraysByPath], *inputs: ArraysByPath) -> _Run:
    traced = jax.jit(lambda *inputs: function(*inputs)).trace(*inputs)
    program = traced.lower().compile()
    call = functools.partial(program, *inputs)
    results = jax.block_until_ready(call())
    return _Run(call, results, _scratch_bytes(program), jaxprs.has_effects(traced.jaxpr))


def _measure(title: str, plain: _Run, fused: _Run) -> tuple[Measurement, list[str]]:
    """The figures of one pass, and what the table should add."""
    error, notes = accuracy(fused.results, plain.results)
    # A program that prints, or calls back, should not do so hundreds of times.
    seconds = _seconds([plain.call, fused.call], 0 if plain.has_effects else _TIMING_SECONDS)
    measurement = Measurement(error, *seconds, plain.scratch_bytes, fused.scratch_bytes)
    return measurement, [f"{title}: {note}" for note in notes]


def _measure_gradient(
    plain: _Traced, fused: _Traced, inputs: ArraysByPath, results: ArraysByPath
) -> tuple[Measurement | None, list[str]]:
    floats = {name: a for name, a in inputs.items() if jaxprs.is_inexact(a)}
    others = {name: a for name, a in inputs.items() if name not in floats}
    rng = np.random.default_rng(0)
    cotangents = {
        name: jax.device_put(rng.standard_normal(a.shape, np.float32).astype(a.dtype), a.sharding)
        for name, a in results.items()
        if jaxprs.is_inexact(a)
    }
    if not (floats and cotangents):
        return None, [
            f"gradient: fn has no float array among its {'results' if floats else 'arguments'}."
        ]

    def gradient(
        side: _Traced, floats: ArraysByPath, others: ArraysByPath, cotangents: ArraysByPath
    ) -> ArraysByPath:
        def float_results(floats: ArraysByPath) -> ArraysByPath:
            results = side(floats | others)
            return {name: results[name] for name in cotangents}

        return jax.vjp(float_results, floats)[1](cotangents)[0]  # type: ignore[no-any-return]

    try:
        with asked.only_plain():
            expected = _run(functools.partial(gradient, plain), floats, others, cotangents)
    except Exception as error:  # a missing rule has no one type of error, and memory may run out
        return None, [f"gradient: JAX cannot take it ({jaxprs.summary(error)})"]
    actual = _run(functools.partial(gradient, fused), floats, others, cotangents)
    return _measure("gradient", expected, actual)


def _scratch_bytes(program: Compiled) -> int:
    return int(getattr(program.memory_analysis(), "temp_size_in_bytes", 0))


def _seconds(calls: Sequence[Callable[[], object]], budget: float) -> tuple[float, float]:
    """The least time of each of two calls. They take turns, so other load slows both alike.

    Waiting for a GPU takes about 0.1 ms, so a round queues many calls and waits once. Their number
    follows the least time so far, since a program's first calls are far slower than the rest.
    """
    queues = budget > 0 and jax.default_backend() != "cpu"  # a CPU could overlap queued calls
    least, rounds, end = [math.inf] * len(calls), 0, time.perf_counter() + budget
    while rounds < (_MOST_ROUNDS if time.perf_counter() < end else _FEWEST_ROUNDS):
        for i, call in enumerate(calls):
            count = max(1, round(_ROUND_SECONDS / least[i])) if queues else 1
            start = time.perf_counter()
            for _ in range(count - 1):
                call()
            jax.block_until_ready(call())
            least[i] = min(least[i], (time.perf_counter() - start) / count)
        rounds += 1
    return least[0], least[1]
