"""Runs the passes of `fuse` on one loop, and checks what each gives, with NumPy alone.

`checked(fn, *args)` draws one step's arrays and evaluates the loop's body as it was written. After
every pass, the body's graph and each cell's step must still give those numbers.
"""

import functools
import math

import interpreter
import jax
import numpy as np

from jaxrnn._core import jaxprs
from jaxrnn._fuse import contents
from jaxrnn._fuse.graph import Graph, ancestors
from jaxrnn._fuse.loop import Loop
from jaxrnn._fuse.passes import PASSES
from jaxrnn._fuse.split import SplitLoop
from jaxrnn._step.functions import Custom
from jaxrnn._step.operations import OPERATIONS
from jaxrnn._step.step import depth_first

NAMES = [one.__name__ for one in PASSES]


def start(fn, *args, **options):
    """The `SplitLoop` of the function's first scan, before any pass."""
    eqns = (eqn for top in jax.make_jaxpr(fn)(*args).eqns for eqn in jaxprs.nested(top))
    eqn = next(filter(contents.float_carries, eqns))
    return SplitLoop(Loop(eqn, Graph()), [True] * len(eqn.outvars), "native", **options)


def checked(fn, *args, last="save_sums", **options):
    """The loop after each pass up to the `last`, by the pass's name."""
    split, after, texts = start(fn, *args, **options), {}, {}
    written, rng = split.loop, np.random.default_rng(0)
    for name, one in zip(NAMES[: NAMES.index(last) + 1], PASSES, strict=False):
        split = after[name] = one(split)
        texts[name] = _text(split)
        with np.errstate(all="ignore"):
            if name == "simplify_body":
                arrays = _check_body(written, split.loop, rng)
            _check_stages(split, is_sorted="sort_stages" in after)
            for stage in split.stages:
                if stage.reading:
                    _check_ports(stage.reading.step)
                    _check_step(split.loop, stage.reading, arrays)
    assert {name: _text(split) for name, split in after.items()} == texts, "a pass is not pure"
    return after


def _text(split):
    return [(s.carries, len(s.nodes), s.reading and _lines(s.reading.step)) for s in split.stages]


def _lines(step):
    return [(v.op, v.args, v.params) for v in depth_first(sum(step.outputs.values(), ()))]


def _assert_same(actual, expected, real=np.float64):
    """Where `expected` is finite. `real` is the type of the products that made it."""
    actual, finite = np.broadcast_to(actual, np.shape(expected)), np.isfinite(expected)
    bound = {2: 2e-2, 4: 1e-5}.get(min(expected.itemsize, np.dtype(real).itemsize), 1e-10)
    np.testing.assert_allclose(
        np.float64(actual[finite]), np.float64(expected[finite]), bound, bound
    )


# The flat graph.


def _drawn(tensor, rng):
    if tensor.constant is not None:
        return tensor.constant
    numbers = rng.uniform(-1, 1, tensor.shape)
    return (
        numbers > 0
        if tensor.dtype == bool
        else numbers * (1 if jaxprs.is_float(tensor.aval) else 9)
    )


def _evaluated(loop, arguments):
    """`tensor -> array`, for the body's arguments in order."""
    known = dict(zip([*loop.consts, *loop.carries, *loop.xs], arguments, strict=True))

    def array(tensor):
        if tensor not in known and tensor.node:
            for node in ancestors([tensor], known):
                operands = list(map(array, node.inputs))
                known.update(zip(node.outputs, interpreter.apply(node.eqn, operands), strict=True))
        given = known.get(tensor, tensor.constant)
        return np.asarray(given).astype(interpreter.dtype_of(tensor.aval), copy=False)

    return array


def _check_body(written, simplified, rng):
    """Checks the types and the results of the simplified graph, and returns its arrays."""
    for node in ancestors([*simplified.nexts, *simplified.ys]):
        for tensor, variable in zip(node.inputs, node.eqn.invars, strict=True):
            assert tensor.shape == variable.aval.shape
            assert tensor.dtype == variable.aval.dtype or node.name == "convert_element_type"
            assert tensor.node is None or tensor.node.serial < node.serial
    draw = functools.cache(lambda tensor: _drawn(tensor, rng))  # twins get the same numbers
    arguments = list(map(draw, [*simplified.consts, *simplified.carries, *simplified.xs]))
    before, after = _evaluated(written, arguments), _evaluated(simplified, arguments)
    results = ([*loop.nexts, *loop.ys] for loop in (written, simplified))
    for old, new in zip(*results, strict=True):
        _assert_same(after(new), before(old))
    return after


def _check_stages(split, is_sorted):
    done = 0
    for stage in split.stages:
        assert not done & stage.carries
        done |= stage.carries
        assert not (is_sorted and split.loop.reach(stage.carries) & ~done)
    assert not split.stages or done == split.loop.needed(split.used)[0]


# The step.


def _check_ports(step):
    step.verify()
    assert len(step.inputs["states"]) == len(step.outputs["states"])
    if "operands" in step.outputs:
        assert not {value.op for value in step.values} & {"product", "within"}
        for index, operand in enumerate(step.outputs["operands"]):
            early = [p for p in step.inputs["products"] if p.label.product >= index]
            early += step.inputs["gates"] if index == 0 else ()
            assert set(early).isdisjoint(depth_first([operand]))


def _seen(place, arrays):
    """The elements of a place, as [rows, units, depth]."""
    (offset, strides), (rows, units, depth) = place.view, place.domain
    index = offset + np.tensordot(strides, np.indices(place.domain.shape), 1).astype(int)
    return arrays(place.tensor).ravel()[index].reshape([math.prod(p) for p in (rows, units, depth)])


def _padded(array, hidden):
    """With NaN past its own units, so that any use of those shows."""
    return np.pad(np.float64(array), [(0, 0), (0, hidden - array.shape[1])], constant_values=np.nan)


def _check_step(loop, reading, arrays):
    step, hidden = reading.step, reading.hidden
    nexts = dict(zip(loop.carries[::-1], loop.nexts[::-1], strict=True))
    rows, units = math.prod(step.inputs["states"][0].label.domain.rows), np.arange(hidden)

    def product(operand, weights):
        matrix = sum(np.float64(_seen(w.place, arrays)) for w in weights)
        operand = operand[:, : matrix.shape[2]].astype(reading.real)
        return _padded(np.einsum("bk,bhk->bh", np.float64(operand), matrix), hidden)

    def of_port(port):
        if port in step.inputs.get("products", ()):
            operand = step.outputs["operands"][port.label.product]
            return product(*_run([operand], known, rules, (rows, hidden)), port.label.weights)
        if port.label is None:
            return 0 if port in step.inputs.get("gates", ()) else units
        array = _seen(port.label, arrays)[..., 0]
        return array[:, :1] if port.label.is_shared else _padded(array, hidden)

    def within(x, width, outside):
        return x if outside is None else np.where(units < width, x, outside)

    known = {}
    rules = {
        "port": lambda value: of_port(value),
        "product": lambda value, h, x=0: product(h, value.params) + x,
        "within": lambda value, x: within(x, *value.params),
    }
    places = [port.label.within(nexts[port.label.tensor]) for port in step.inputs["states"]]
    values = [
        *step.outputs["states"],
        *(step.outputs["outputs"][k] for k in reading.exports.values()),
    ]
    results = _run(values, known, rules, (rows, hidden))
    for place, result in zip([*places, *reading.exports], results, strict=True):
        _assert_same(result[:, : place.domain.hidden], _seen(place, arrays)[..., 0], reading.real)


def _run(roots, known, rules, shape):
    """The roots' arrays, each of this shape. `rules` give those that only the caller can."""
    for value in depth_first(roots, known):
        if value not in known:
            result = _computed(value, [known[a] for a in value.args], rules, shape)
            is_call = value.dtype.kind == "V"
            known[value] = result if is_call else np.broadcast_to(result, shape).astype(value.dtype)
    return [known[root] for root in roots]


def _computed(value, args, rules, shape):
    op, (first, *_) = value.op, value.params or [None]
    if op in rules:
        return rules[op](value, *args)
    if op in ("constant", "result", "tied"):
        return first if op == "constant" else args[0][first] if op == "result" else args
    if isinstance(first, Custom):
        body = first.part("primal")
        return _run(body.outputs["results"], body.bound({"arguments": args}), {}, shape)
    if op in ("same", "gather_gradient", "share_gradient", "copy", "stop_gradient"):
        return args[0]
    if op == "unit_max":
        return np.max(args, (0, 2))[:, None]
    params = dict(zip(OPERATIONS[op].parameters, value.params, strict=True))
    return interpreter.RULES[op](*args, **params)
