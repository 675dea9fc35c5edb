"""Cells that exist only in Python, on every kernel, against a plain scan in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cells import cell_of, general, traced_cell
from helpers import BACKWARD, FORWARD, assert_close, restricted, run_on_the_cpu, run_with, tolerance
from kernel_shapes import DIRECT, EVERY_SHAPE, SHAPES, require

import jaxrnn
from jaxrnn._dense.cell import Kind
from jaxrnn._dense.general import run_cell

SETS, STEPS = 2, 6


def draw(cell, states, shapes, real, batch, hidden):
    """(recurrent, gates, states, float inputs) and the other inputs, for two weight sets."""
    rng, acc = np.random.default_rng(0), np.promote_types(jnp.dtype(real), np.float32)
    sizes = {"t": STEPS, "b": batch, "h": hidden, "1": 1}

    def uniform(dtype, *shape, scale=1.0):
        return (scale * rng.uniform(-1, 1, (SETS, *shape))).astype(dtype)

    def input_(shape, dtype):
        values = uniform(np.float64, *(sizes[c] for c in shape))
        return {"bool": values > 0.5, "int32": (3 * values).astype(np.int32)}.get(
            dtype, values.astype(real if dtype == "real" else acc)
        )

    inputs = [input_(*spec.split()) for spec in shapes]
    floats = [x if x.dtype.kind not in "bi" else None for x in inputs]
    recurrent = [
        uniform(real, depth or hidden, gates * (width or hidden), scale=hidden**-0.5)
        for gates, depth, width in cell.products
    ]
    gates = [uniform(real, STEPS, batch, product.gates * hidden) for product in cell.products]
    starts = [uniform(acc, batch, hidden) for _ in range(states)]
    return (recurrent, gates, starts, floats), inputs


def plain_scan(function, first_operand, cell, recurrent, gates, states, inputs, reverse):
    shape = (STEPS, *states[0].shape)

    def step(states, xs):
        operand = first_operand(states, xs[1]) if first_operand else states[0]
        added = [block for x in xs[0] for block in jnp.split(x, x.shape[1] // shape[2], -1)]
        products = []
        for k, (weights, (count, _, _)) in enumerate(zip(recurrent, cell.products, strict=True)):
            if k:
                so_far = products + added[len(products) :]
                operand = function(so_far, added, states, xs[1])[2][k - 1]
            for block in jnp.split(operand[:, : len(weights)] @ weights, count, -1):
                products.append(jnp.pad(block, [(0, 0), (0, shape[2] - block.shape[1])]))
        return tuple(map(list, function(products, added, states, xs[1])[:2]))

    inputs = [jnp.broadcast_to(x, shape) for x in inputs]
    return jax.lax.scan(step, states, (gates, inputs), reverse=reverse)


def check(function, products, states, shapes, outputs, real, batch, hidden, **options):
    """Holds values and gradients to the table, and gives the records of both passes."""
    reverse, operand = options.pop("reverse", False), options.pop("operand", None)
    acc, kinds = np.promote_types(jnp.dtype(real), np.float32), [s.split()[1] for s in shapes]
    types = [acc if kind in ("real", "acc") else kind for kind in kinds]
    cell = traced_cell(function, products, states, types, acc, operand)
    floats, inputs = draw(cell, states, shapes, real, batch, hidden)
    dtypes = (jnp.dtype(real), floats[2][0].dtype)[:outputs]

    def with_gradients(loop):
        def run(recurrent, gates, states, floats, inputs):
            merged = [x if f is None else f for f, x in zip(floats, inputs, strict=True)]
            return loop(cell, recurrent, gates, states, merged)

        def both(floats, cotangents):
            results, pull = jax.vjp(lambda *a: jax.vmap(run)(*a, inputs), *floats)
            return results, pull(cotangents)

        return both

    ours = with_gradients(
        lambda *a: run_cell(
            *a,
            steps=STEPS,
            real=real,
            output_dtypes=dtypes,
            reverse=reverse,
            implementation="native",
            **options,
        )
    )
    rng = np.random.default_rng(1)
    cotangents = (
        [rng.uniform(-1, 1, s.shape).astype(s.dtype) for s in floats[2]],
        [rng.uniform(-1, 1, (SETS, STEPS, batch, hidden)).astype(dtype) for dtype in dtypes],
    )
    with jax.enable_x64(real == "float64"):
        records = jaxrnn.explain(ours, floats, cotangents)
        actual = run_with([FORWARD, BACKWARD], ours, floats, cotangents)
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda a: a.astype(np.float64), (floats, cotangents))
        expected = run_on_the_cpu(
            with_gradients(lambda *a: plain_scan(function, operand, *a, reverse)), *wide
        )
    assert_close(actual, expected, tolerance(real, options.get("precision")))
    return records


def check_named(name, real, batch, hidden, **options):
    cell, (function, *_) = cell_of(name, real), general(name, jnp.dtype(real))
    kinds = {Kind.SEQUENCE: "tbh real", Kind.ROW: "tb1 bool", Kind.HELD: "1bh acc"}
    shapes = ["11h acc"] * cell.vectors + [kinds[i.kind] for i in cell.inputs]
    sizes = cell.products, cell.states, shapes, len(cell.outputs)
    return check(function, *sizes, real, batch, hidden, **options)


@pytest.mark.parametrize(
    ("name", "real"),
    [
        *(("adaptive", real) for real in ("float32", "float64", "bfloat16", "float16")),
        ("minimal", "float32"),
        *((name, "float32") for name in ("six_gates", "divided", "balanced")),
        *(
            (name, real)
            for name in ("normed", "bottleneck", "filter")
            for real in ("float32", "bfloat16")
        ),
    ],
)
def test_a_general_cell(name, real):
    assert [r.implementation for r in check_named(name, real, 5, 21)] == ["native"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("real", "batch"), [("float32", 128), ("bfloat16", 512)])
def test_the_pointwise_kernel_on_so_many_units_that_it_fetches_few_steps(monkeypatch, real, batch):
    monkeypatch.setitem(globals(), "STEPS", 19)
    assert [r.kernel for r in check_named("filter", real, batch, 255)] == ["pointwise"] * 2


def on_every_shape():
    for shape in SHAPES:
        yield "adaptive", "bfloat16", shape
        if not shape.startswith("bulk_"):  # there, packets are the faster way for its operand
            yield "adaptive", "float32", shape
        if not shape.startswith("bulk"):
            yield "minimal", "float32", shape
        if shape in ("small_block", "block", "block_of_pairs", "cluster", "grid", "squads"):
            yield from (("six_gates", real, shape) for real in ("float32", "bfloat16"))
        if shape in ("small_block_of_pairs", "cluster_of_pairs", "squads"):
            yield "divided", "float32", shape
    for shape in DIRECT:
        yield "adaptive", "float32" if DIRECT[shape][3] == "block" else "bfloat16", shape
        yield ("minimal", "divided")[len(shape) % 2], "float32", shape
    segmented = [shape for shape in SHAPES if "bulk" not in shape and "squads" not in shape]
    for i, shape in enumerate(segmented):
        yield "normed", ("float32", "bfloat16")[i % 2], shape
        if "panel" not in shape and shape != "two_large_blocks":
            yield "bottleneck", ("bfloat16", "float32")[i % 2], shape


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "real", "shape"), list(on_every_shape()))
def test_a_general_cell_on_the_tensor_cores(name, real, shape):
    hidden, batch, limits, kernel, _ = EVERY_SHAPE[shape]
    require(shape)
    with restricted(limits):
        records = check_named(name, real, batch, hidden)
    assert [r.kernel for r in records] == [kernel] * 2
    assert not shape.startswith("bulk") or all(r.plan["rows"] > 8 for r in records)
    assert all(("direct" in r.reason) == (shape in DIRECT) for r in records)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adaptive", "six_gates"])
@pytest.mark.parametrize(("hidden", "blocks"), [(40, "one"), (300, "several"), (1030, "one")])
def test_a_general_cell_on_the_portable_kernels(name, hidden, blocks):
    records = check_named(name, "float32", 5, hidden, precision="highest")
    assert [(r.kernel, r.plan["blocks"] > 1) for r in records] == [
        ("portable", blocks != "one")
    ] * 2


def leaky(products, gates, states, inputs):
    v = 0.5 * states[0] + products[0] + gates[0]
    for x in inputs:
        v = v + 0.1 * x * jnp.tanh(v)
    return [v, 0.5 * states[1] + jnp.sin(v)], [v]


OPERANDS = {
    "the second state": lambda states, inputs: states[1],
    "a function of a state": lambda states, inputs: jnp.tanh(states[0]),
    "of this step's inputs": lambda states, inputs: jnp.where(inputs[0], 0, states[0] * inputs[1]),
    "with a slope that needs a guard": lambda states, inputs: jnp.exp(0.1 * states[1] * inputs[1]),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("operand", OPERANDS)
def test_an_operand_of_its_own(operand, reverse):
    options = {"operand": OPERANDS[operand], "reverse": reverse, "precision": "highest"}
    check(leaky, 1, 2, ["tb1 bool", "tbh real"], 1, "float32", 4, 19, **options)


def test_inputs_of_every_kind_get_their_gradients():
    shapes = [
        "111 acc",
        "t11 acc",
        "1b1 acc",
        "tb1 real",
        "t1h acc",
        "tb1 int32",
        "11h bool",
        "1bh int32",
    ]
    check(leaky, 1, 2, shapes, 1, "float32", 4, 19, precision="highest")


def test_the_operand_after_the_last_step_spoils_no_gradient():
    """It is the root of 0, whose slope is infinite. The loop as written never takes it."""
    cell = traced_cell(
        lambda p, x, s, i: ([(p[0] + 1) * x[0]], [p[0]]), 1, 1, operand=lambda s, i: jnp.sqrt(s[0])
    )
    gates = jnp.array([[[4.0]], [[0.0]]])

    def loss(start):
        states, (y,) = run_cell(
            cell,
            [jnp.ones((1, 1))],
            [gates],
            [start],
            [],
            steps=2,
            real="float32",
            output_dtypes=["float32"],
            implementation="native",
            precision="highest",
        )
        return y.sum() + states[0].sum()

    # y = (√s, √(4·(√s + 1))), at s = 9
    np.testing.assert_allclose(jax.grad(loss)(jnp.full((1, 1), 9.0)), [[1 / 6 + 1 / 12]], rtol=1e-5)
