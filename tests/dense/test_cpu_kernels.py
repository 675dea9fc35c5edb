"""The CPU kernels on each instruction set of this machine, even where a GPU is the default."""

import functools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BACKWARD,
    FORWARD,
    assert_close,
    assert_same_bits,
    compile_with,
    kernels_in,
    make_problem,
)

import jaxrnn
from jaxrnn._layers.stack import run_stack
from jaxrnn._runtime import native as _native

cpu = _native.modules["cpu"]
BOUNDS = {"float64": 1e-12, "float32": 1e-5, "float16": 1.5e-3, "bfloat16": 1e-2}
CELLS = {
    "lstm": {"layer": "lstm"},
    "peephole_lstm": {"layer": "lstm", "peephole": True},
    "gru": {"layer": "gru"},
    "rnn_tanh": {"layer": "rnn"},
    "rnn_relu": {"layer": "rnn", "activation": "relu"},
}


@pytest.fixture(autouse=True)
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=list(cpu._instruction_sets()))
def instruction_set(request):
    """A handler reads the choice at each call, so one compiled program serves them all."""
    if not cpu._instruction_sets()[request.param]:
        pytest.skip(f"this processor has no {request.param}")
    best = cpu.instruction_set()
    cpu._force_instruction_set(request.param)
    assert cpu.instruction_set() == request.param
    yield request.param
    cpu._force_instruction_set(best)


@functools.cache
def prepared(**settings):
    """A problem's compiled results and gradients, as a function, and their float64 values."""
    problem = make_problem(**settings)
    arguments = (*problem.arguments, problem.cotangents)
    with jax.enable_x64(problem.x.dtype == np.float64):
        program = compile_with([FORWARD, BACKWARD], problem.with_gradients(), *arguments)
        arguments = jax.device_put(arguments)
    return lambda: jax.block_until_ready(program(*arguments)), problem.expected()


def test_the_fastest_supported_instruction_set_is_the_default():
    supported = [name for name, runs in cpu._instruction_sets().items() if runs]
    assert cpu.instruction_set() == supported[-1]
    with pytest.raises(ValueError, match=f"'mmx'; it has {', '.join(supported)}"):
        cpu._force_instruction_set("mmx")


@pytest.mark.parametrize(
    ("cell", "real"),
    [(cell, "float32") for cell in CELLS]
    + [(cell, real) for cell in ("lstm", "gru") for real in ("float64", "float16", "bfloat16")],
)
def test_cells_and_dtypes(instruction_set, cell, real):
    masks = {"lengths": True, "resets": True}
    run, expected = prepared(**CELLS[cell], **masks, real=real, batch=11, hidden=71, directions=2)
    with jax.enable_x64(real == "float64"):
        assert_close(run(), expected, BOUNDS[real])


@pytest.mark.parametrize(
    ("batch", "steps", "hidden"),
    [(1, 1, 37), (2, 2, 130), (7, 1, 133), (1, 33, 64), (2, 33, 300), (101, 3, 33), (9, 4, 1)],
    ids=[
        "one step",
        "in place",
        "streamed",
        "one row",
        "several slabs",
        "several tasks",
        "one unit",
    ],
)
def test_shapes(instruction_set, batch, steps, hidden):
    run, expected = prepared(batch=batch, steps=steps, hidden=hidden, time_major=True)
    assert_close(run(), expected, BOUNDS["float32"])


@pytest.mark.parametrize(
    "cell", [{"layer": "lstm", "real": "bfloat16"}, {"layer": "gru", "reset_after": False}]
)
def test_one_row_has_the_same_bits_however_much_its_helper_does(cell):
    run, expected = prepared(**cell, batch=1, steps=150, hidden=150)
    first = run()
    assert_close(first, expected, BOUNDS[cell.get("real", "float32")])
    with ThreadPoolExecutor(8) as callers:  # with too few cores, helpers come and go
        for results in callers.map(lambda _: run(), range(24)):
            assert_same_bits(results, first)


@pytest.mark.parametrize(
    ("batch", "steps", "hidden", "native"),
    [
        (1, 1, 64, False),
        (1, 2, 64, True),
        (32, 1, 64, True),
        (1, 9, 2048, False),
        (2, 9, 2048, True),
    ],
)
def test_the_default_takes_xla_only_where_it_is_faster(batch, steps, hidden, native):
    params = jax.eval_shape(lambda: jaxrnn.init_lstm(jax.random.key(0), 8, hidden))
    x = jax.ShapeDtypeStruct((batch, steps, 8), np.float32)
    assert kernels_in(jaxrnn.lstm, params, x) == ({FORWARD} if native else set())


def test_scratch_does_not_grow_with_the_batch():
    params = jax.eval_shape(lambda: jaxrnn.init_lstm(jax.random.key(0), 4, 4))
    x = jax.ShapeDtypeStruct((1_000_000, 1, 4), np.float32)

    def scratch(implementation, expected):
        layer = functools.partial(jaxrnn.lstm, implementation=implementation)
        assert all(r.workspace_bytes < 2**12 for r in jaxrnn.explain(layer, params, x))
        return compile_with(expected, layer, params, x).memory_analysis().temp_size_in_bytes

    ours, gates = scratch(None, [FORWARD]), 1_000_000 * 16 * 4  # any scan holds x·W
    assert ours <= 2 * scratch("xla", [])
    assert ours // 10**6 <= 2 * gates // 10**6  # in MB: XLA adds a table of the call's results


@functools.partial(jax.jit, static_argnums=1)
def activate(values, activation):
    """The kernels' own activation of each value, as a layer of one unit for which x·W is exact."""
    one, zero = jnp.ones((1, 1), values.dtype), jnp.zeros((1, 1), values.dtype)
    x, options = values[:, None, None], {"implementation": "native"}
    if activation == "sigmoid":  # h' = z·h, with h = 1 and n = 0
        weights = jaxrnn.Weights(jnp.hstack([zero, one, zero]), jnp.tile(zero, 3))
        return jaxrnn.gru(weights, x, jnp.ones_like(x).swapaxes(0, 1), **options)[0].ravel()
    return jaxrnn.rnn(jaxrnn.Weights(one, zero), x, activation=activation, **options)[0].ravel()


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_activations_are_accurate_at_every_size(instruction_set, real):
    sizes = np.concatenate([np.geomspace(1e-30, 1, 500), np.linspace(1, 20, 2000)])
    x = np.concatenate([sizes, -sizes]).astype(real)
    wide, bound = x.astype(np.longdouble), np.finfo(real).eps
    with jax.enable_x64(real == np.float64):
        np.testing.assert_allclose(activate(x, "tanh"), np.tanh(wide), rtol=4 * bound)
        # The last bit of x is itself worth |x|/2 of the last bit of exp(x).
        error = np.abs(np.asarray(activate(x, "sigmoid")) * (1 + np.exp(-wide)) - 1)
        assert np.all(error <= (4 + np.maximum(-x, 0)) * bound)

        large = np.array([1e3, -1e3, 1e30, -1e30, np.nan], real)
        np.testing.assert_array_equal(activate(large, "tanh"), [1, -1, 1, -1, np.nan])
        np.testing.assert_array_equal(activate(large, "sigmoid"), [1, 0, 1, 0, np.nan])


@pytest.mark.parametrize("real", [jnp.float16, jnp.bfloat16])
def test_16_bit_values_convert_exactly_and_round_to_nearest_even(instruction_set, real):
    """relu(x + b) is exact in float32, so its one rounding must be NumPy's, for every x."""
    x = np.arange(2**16, dtype=np.uint16).view(real)
    with np.errstate(invalid="ignore", over="ignore"):
        x = x[~(np.abs(x.astype(np.float32)) < np.finfo(np.float32).tiny)]
        bias = np.array([0, 2.0**-11, 2.0**-8, 3 * 2.0**-10, 16, -1], real)
        expected = np.maximum(x.astype(np.float32)[:, None] + bias.astype(np.float32), 0)
        expected = expected.astype(real).astype(np.float32)
    weights = jaxrnn.Weights(np.ones((1, 6), real), np.zeros((6, 6), real), bias)
    y, _ = jaxrnn.rnn(weights, x[:, None, None], activation="relu", implementation="native")
    np.testing.assert_array_equal(np.asarray(y[:, 0]).astype(np.float32), expected)


@pytest.fixture(params=[True, False], ids=["flushed", "kept"])
def flushes(request):
    """Whether JAX is set to flush subnormal numbers to zero."""
    option = "jax_cpu_flush_subnormals"
    if request.param:
        yield True
    elif option not in jax.config.values:
        pytest.skip(f"this JAX has no {option}")
    else:
        jax.config.update(option, False)
        yield False
        jax.config.update(option, True)


def test_subnormal_states_follow_jax(instruction_set, flushes):
    """There are enough rows for several threads."""
    weights = jaxrnn.Weights(np.zeros((1, 16), np.float32), np.eye(16, dtype=np.float32) / 2)
    x, h0 = np.zeros((200, 140, 1), np.float32), np.ones((1, 200, 16), np.float32)
    y, _ = jaxrnn.rnn(weights, x, h0, activation="relu", implementation="native")
    halves = 0.5 ** np.arange(1, 141)
    expected = np.where(flushes & (halves < 2.0**-126), 0, halves)
    np.testing.assert_array_equal(y, np.broadcast_to(expected[:, None], y.shape))


def test_subnormal_products_follow_jax(instruction_set, flushes):
    sizes = {"sets": 1, "directions": 1, "rows": 4000, "columns": 64, "depth": 64}
    attributes = {name: np.int64(size) for name, size in sizes.items()}
    call = jax.ffi.ffi_call("jaxrnn_matmul", jax.ShapeDtypeStruct((4000, 64), np.float32))
    a, b = np.full((4000, 64), 2**-70, np.float32), np.eye(64, dtype=np.float32) * 2**-70
    product = call(a, b, transposed_a=False, transposed_b=False, **attributes)
    np.testing.assert_array_equal(product, 0 if flushes else 2.0**-140)


def test_a_closed_gate_lets_nothing_through(instruction_set, flushes):
    bias = np.array([-200, -200, 0, 0], np.float32)
    weights = jaxrnn.Weights(np.zeros((1, 4), np.float32), np.zeros((1, 4), np.float32), bias)
    state = jaxrnn.LSTMState(np.zeros((1, 1), np.float32), np.full((1, 1), 1e30, np.float32))
    _, (_, c) = jaxrnn.lstm(weights, np.zeros((1, 1), np.float32), state, implementation="native")
    assert c == 0


DIGEST = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax
jax.config.update("jax_platforms", "cpu")
from helpers import make_problem
(y, _), (_, dx, dstate) = make_problem(batch=50, steps=9, inputs=40, hidden=70, lengths=True).run()
(row, _), (_, _, drow) = make_problem(batch=1, steps=200, hidden=260).run()
print(hashlib.sha256(b"".join(a.tobytes() for a in (y, dx, *dstate, row, *drow))).hexdigest())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets the thread count by CPU affinity")
def test_results_do_not_depend_on_the_thread_count():
    def digest(cores):
        tests = Path(__file__).parents[1]
        script = f"import sys; sys.path += {[str(tests), str(tests.parent)]}{DIGEST}"
        return subprocess.check_output([sys.executable, "-c", script, str(cores)], timeout=300)

    assert digest(1) == digest(3)


# The products around the loop.

needs_matmul = pytest.mark.skipif(
    cpu.instruction_set() not in ("avx2", "avx512"), reason="XLA does the products here"
)
LARGE = {"batch": 21, "steps": 25, "inputs": 67, "hidden": 53, "directions": 2, "lengths": True}


def count_matmuls(program):
    return len(re.findall('custom_call_target="jaxrnn_matmul"', program.as_text()))


@needs_matmul
@pytest.mark.parametrize("real", ["float32", "float64"])
def test_large_products(instruction_set, real):
    problem = make_problem("gru", real=real, **LARGE)
    arguments = (*problem.arguments, problem.cotangents)
    with jax.enable_x64(real == "float64"):
        cpu._force_instruction_set("avx2")  # lowering for a narrower set would choose XLA
        program = compile_with([FORWARD, BACKWARD], problem.with_gradients(), *arguments)
        cpu._force_instruction_set(instruction_set)
        assert count_matmuls(program) == 4
        assert_close(program(*arguments), problem.expected(), BOUNDS[real])
    assert not re.search(r"\[1,21,25,2,159\]\S* copy\(", program.as_text()), "x·W is copied"


@needs_matmul
@pytest.mark.parametrize("mapped", ["x", "params", "both"])
def test_large_products_under_vmap(mapped):
    problems = [make_problem("gru", seed=seed, **LARGE) for seed in (0, 1)]
    first = problems[0]
    axes = (None if mapped == "x" else 0, None if mapped == "params" else 0)
    members = [
        first.replace(
            params=first.params if axes[0] is None else p.params,
            x=first.x if axes[1] is None else p.x,
        )
        for p in problems
    ]
    stacked = jax.tree.map(lambda *a: np.stack(a), *(m.arguments[:2] for m in members))
    inputs = [
        s if axis == 0 else a for s, a, axis in zip(stacked, first.arguments[:2], axes, strict=True)
    ]

    def one(params, x):
        return first.with_gradients()(params, x, *first.arguments[2:], first.cotangents)

    program = compile_with([FORWARD, BACKWARD], jax.vmap(one, axes), *inputs)
    assert count_matmuls(program) >= 2
    expected = jax.tree.map(lambda *a: np.stack(a), *(m.expected() for m in members))
    assert_close(program(*inputs), expected, BOUNDS["float32"])


@needs_matmul
def test_large_products_have_second_derivatives():
    problem = make_problem("gru", **LARGE)

    def curvature(implementation):
        layer = problem.function(implementation)
        gradient = jax.grad(lambda p: jnp.sum(layer(p, *problem.arguments[1:])[0] ** 2))
        return jax.jit(lambda p: jax.jvp(gradient, (p,), (p,))[1]).lower(problem.params).compile()

    native, plain = curvature("native"), curvature("xla")
    assert count_matmuls(native) > 0
    assert count_matmuls(plain) == 0
    assert_close(native(problem.params), plain(problem.params), BOUNDS["float32"])


@needs_matmul
def test_xla_does_the_products_when_sharded_or_exported():
    problem = make_problem("gru", **{**LARGE, "batch": 22, "lengths": None})

    def layer(x):
        return jaxrnn.gru(problem.params, x, problem.state, implementation="native")[0]

    assert kernels_in(layer, problem.x) == {FORWARD, "jaxrnn_matmul"}
    allowed = [jax.export.DisabledSafetyCheck.custom_call(FORWARD)]
    exported = jax.export.export(jax.jit(layer), platforms=["cpu"], disabled_checks=allowed)
    assert "jaxrnn_matmul" not in exported(problem.x).mlir_module()

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    split = jax.NamedSharding(mesh, jax.P("rows"))
    program = jax.jit(layer, in_shardings=split).lower(problem.x).compile()
    assert count_matmuls(program) == 0
    assert "all-gather" not in program.as_text()
    assert_close(program(problem.x), problem.expected()[0][0], BOUNDS["float32"])


@needs_matmul
def test_explain_has_a_record_for_each_large_product():
    def products(problem, implementation=None):
        arguments = (*problem.arguments, problem.cotangents)
        report = jaxrnn.explain(problem.with_gradients(implementation), *arguments)
        return [record for record in report if record.op == "matmul"]

    large = make_problem("gru", **LARGE)
    assert [(r.implementation, r.kernel) for r in products(large)] == [("native", "cpu")] * 4
    assert products(large)[0].reason.startswith("525×67 by 67×318")
    assert not products(large, "xla")
    assert not products(make_problem("gru"))


@needs_matmul
def test_large_products_run_with_jit_disabled():
    problem = make_problem("gru", **LARGE)
    with jax.disable_jit():
        eager = problem.function()(*problem.arguments)
    assert_same_bits(eager, problem.infer())


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    run_stack.clear_cache()  # a trace depends on their number
    yield
    run_stack.clear_cache()


@needs_matmul
@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize(("layer", "real"), [("lstm", "float32"), ("gru", "float64")])
def test_inference_forms_x_times_w_in_the_loop_with_the_bits_of_training(layer, real):
    problem = make_problem(layer, real=real, resets=True, **LARGE | {"inputs": 300, "steps": 9})
    with jax.enable_x64(real == "float64"):
        program = compile_with([FORWARD], problem.function(), *problem.arguments)
        results = program(*problem.arguments)
    assert count_matmuls(program) == 0
    assert " dot(" not in program.as_text()
    assert_close(results, problem.expected()[0], BOUNDS[real])
    assert_same_bits(results, problem.run()[0])


@needs_matmul
@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize(
    ("batch", "inputs", "hidden", "features"), [(32, 67, 64, 67), (31, 67, 64, 0), (32, 8, 1024, 0)]
)
def test_the_loop_forms_x_times_w_only_for_many_rows_and_small_weights(
    batch, inputs, hidden, features
):
    params = jax.eval_shape(lambda: jaxrnn.init_lstm(jax.random.key(0), inputs, hidden))
    x = jax.ShapeDtypeStruct((batch, 100, inputs), np.float32)
    (loop,) = (r for r in jaxrnn.explain(jaxrnn.lstm, params, x) if r.op != "matmul")
    assert loop.plan["features"] == features


def test_matmul_refuses_sizes_that_are_not_its_arrays():
    sizes = {"sets": 1, "directions": 1, "rows": 4, "columns": 4, "depth": 5}
    attributes = {name: np.int64(size) for name, size in sizes.items()}
    call = jax.ffi.ffi_call("jaxrnn_matmul", jax.ShapeDtypeStruct((4, 4), np.float32))
    a = jnp.ones((4, 4))
    with pytest.raises(Exception, match="of the sizes that its attributes give"):
        call(a, a, transposed_a=False, transposed_b=False, **attributes).block_until_ready()
