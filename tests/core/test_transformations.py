"""The layers under JAX's transformations: the values are right, and the kernels still run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    BACKWARD,
    FORWARD,
    assert_close,
    compile_with,
    difference,
    kernels,
    kernels_in,
    launches,
    make_problem,
    random_like,
    run_with,
)

import jaxrnn

ARGUMENTS = ("params", "x", "state", "lengths", "resets")


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def family(mapped, count=3, **options):
    """Problems that differ in the `mapped` arguments; their arguments stacked; and `in_axes`."""
    options = {"lengths": True, "resets": True, **options}
    draws = [make_problem(seed=seed, **options) for seed in range(count)]
    shared = {name: getattr(draws[0], name) for name in ARGUMENTS if name not in mapped}
    problems = [problem.replace(**shared) for problem in draws]
    arguments = [
        shared[name] if name in shared else stack([getattr(p, name) for p in problems])
        for name in ARGUMENTS
    ]
    return problems, arguments, tuple(0 if name in mapped else None for name in ARGUMENTS)


MAPPINGS = [
    ("lstm", ["x"], {}),
    ("lstm", ["x", "state", "lengths", "resets"], {"time_major": True, "directions": 2}),
    ("lstm", ["lengths"], {"proj_size": 9}),
    ("lstm", ["params"], {"directions": 2}),
    ("gru", ["x", "resets"], {"batch": None}),
    ("gru", ["state"], {}),
    ("gru", ARGUMENTS, {"time_major": True}),
]


@pytest.mark.parametrize(("layer", "mapped", "options"), MAPPINGS, ids=str)
@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_vmap_is_one_launch(layer, mapped, options, order, hidden):
    problems, arguments, axes = family(mapped, layer=layer, hidden=hidden, **options)
    results, gradients = stack([p.expected() for p in problems])
    if order == "vmap of grad":
        both = jax.vmap(problems[0].with_gradients(), (*axes, 0))
    else:
        both = problems[0].with_gradients(wrap=lambda f: jax.vmap(f, axes))
        gradients = [
            jax.tree.map(lambda a: a.sum(0), gradient) if axis is None else gradient
            for gradient, axis in zip(gradients, axes, strict=False)
        ]
    cotangents = stack([p.cotangents for p in problems])
    actual = run_with([FORWARD, BACKWARD], both, *arguments, cotangents)
    assert_close(actual, (results, gradients), problems[0].bound)


@pytest.mark.parametrize("outer", ["params", "x"])
def test_nested_vmap(outer, implementation):
    problems, (params, x, *rest), _ = family(["params", "x"], layer="gru", directions=2)
    by = {"params": (0, *[None] * 4), "x": (None, 2, *[None] * 3)}
    inner = "x" if outer == "params" else "params"
    grid = [[problems[0].replace(params=p.params, x=q.x) for q in problems] for p in problems]
    results, (dparams, dx, _) = stack([stack([p.expected() for p in row]) for row in grid])

    def nested(f):  # the results are [params, x, ...] either way
        return jax.vmap(jax.vmap(f, by[inner]), by[outer], int(outer == "x"))

    both = problems[0].with_gradients(implementation, nested)
    cotangents = stack([stack([problems[0].cotangents] * 3)] * 3)
    actual = run_with(
        launches(implementation), both, params, np.moveaxis(x, 0, 2), *rest, cotangents
    )
    expected = (results, jax.tree.map(lambda a: a.sum(1), dparams), np.moveaxis(dx.sum(0), 0, 2))
    assert_close((actual[0], *actual[1][:2]), expected, problems[0].bound)


def test_vmap_over_data_copies_no_weights():
    """Neither the weights nor their gradients ever get the mapped axis, whose size is 11."""
    problems, arguments, axes = family(["x"], count=11)
    both = problems[0].with_gradients(wrap=lambda f: jax.vmap(f, axes))
    text = jax.jit(both).lower(*arguments, stack([p.cotangents for p in problems])).as_text()
    assert FORWARD in text
    assert "x24x96xf32" in text
    assert not re.search(r"[<x]11x(1x)*(24x96|96x24|7x96|96x7)xf32", text)


def test_scan_over_single_steps(hidden, implementation):
    problem = make_problem(hidden=hidden, resets=True, time_major=True)

    def stepwise(function):
        def scanned(params, x, state, lengths, resets):
            def step(state, inputs):
                y, state = function(params, inputs[0][None], state, None, inputs[1][None])
                return state, y[0]

            return jax.lax.scan(step, state, (x, resets))[::-1]

        return scanned

    both = problem.with_gradients(implementation, stepwise)
    actual = run_with(launches(implementation), both, *problem.arguments, problem.cotangents)
    assert_close(actual, problem.expected(), problem.bound)


def test_checkpoint_saves_only_when_it_recomputes(implementation):
    problem = make_problem(lengths=True)
    both = problem.with_gradients(implementation, jax.checkpoint)
    arguments = (*problem.arguments, problem.cotangents)
    assert_close(jax.jit(both)(*arguments), problem.expected(), problem.bound)
    records = jaxrnn.explain(both, *arguments)
    if implementation == "native":
        assert kernels_in(both, *arguments) >= {FORWARD, BACKWARD}
        assert [r.reserve_bytes > 0 for r in records] == [False, True, False]


def test_disable_jit(implementation, monkeypatch):
    problem = make_problem("gru", steps=2, hidden=25)
    lowered, ffi_call = [], jax.ffi.ffi_call
    monkeypatch.setattr(
        jax.ffi, "ffi_call", lambda *a, **k: lowered.append(a[0]) or ffi_call(*a, **k)
    )
    with jax.disable_jit():
        actual = problem.with_gradients(implementation)(*problem.arguments, problem.cotangents)
    assert_close(actual, problem.expected(), problem.bound)
    assert set(lowered) & {FORWARD, BACKWARD} == set(launches(implementation))


@pytest.mark.usefixtures("x64")
def test_x64_leaves_float32_alone(implementation):
    problem = make_problem(directions=2, proj_size=9, lengths=[5, 0, 2], resets=True)
    wrapping = np.array([2**32, -(2**32) + 3, 2], np.int64)  # these clamp to the lengths above
    both = problem.with_gradients(implementation)
    arguments = (*problem.replace(lengths=wrapping).arguments, problem.cotangents)
    actual = run_with(launches(implementation), both, *arguments)
    assert {a.dtype for a in jax.tree.leaves(actual)} == {np.dtype(np.float32)}
    assert_close(actual, problem.expected(), problem.bound)


def test_donation(implementation):
    problem = make_problem(inputs=24)
    params, x, state, _, _ = jax.tree.map(jnp.array, problem.arguments)
    function = jax.jit(problem.function(implementation), donate_argnums=(1, 2))
    program = function.lower(params, x, state, None, None).compile()
    assert kernels(program) == launches(implementation, gradient=False)
    assert_close(program(params, x, state, None, None), problem.expected()[0], problem.bound)
    assert all(a.is_deleted() for a in (x, *state))


@pytest.mark.parametrize(("layer", "proj_size"), [("lstm", 9), ("gru", None)])
def test_export_with_symbolic_batch_and_time(layer, proj_size, implementation):
    options = {"directions": 2, "lengths": True, "resets": True, "proj_size": proj_size}
    problem = make_problem(layer, **options)
    shapes = (None, "b, t, _", "_, b, _", "b", "b, t", ("b, t, _", "_, b, _"))
    specs = jax.export.symbolic_args_specs((*problem.arguments, problem.cotangents), shapes)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in (FORWARD, BACKWARD)]
    both = jax.jit(problem.with_gradients(implementation))
    exported = jax.export.export(both, disabled_checks=allowed)(*specs)
    for batch, steps in [(2, 3), (19, 1)]:
        problem = make_problem(layer, batch=batch, steps=steps, **options)
        arguments = (*problem.arguments, problem.cotangents)
        actual = run_with(launches(implementation), exported.call, *arguments)
        assert_close(actual, problem.expected(), problem.bound)


def test_other_platforms_get_the_scan():
    problem = make_problem()
    arguments = (*problem.arguments, problem.cotangents)

    def lower(implementation):
        traced = jax.jit(problem.with_gradients(implementation)).trace(*arguments)
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    assert "jaxrnn_" not in lower(None)
    with pytest.raises(ValueError, match="no kernels for the platform tpu"):
        lower("native")


def test_unused_results_and_absent_state_cost_nothing():
    problem = make_problem(state=False)

    def loss(params, x):
        return jaxrnn.lstm(params, x, implementation="native")[1].c.sum()

    text = jax.jit(jax.grad(loss)).lower(problem.params, problem.x).as_text()
    forward, backward = re.findall(r"custom_call @jaxrnn_\w+ward.* : \((.*)\) ->", text)
    assert forward.count("tensor<0x") == 3  # h0, c0, lengths
    assert backward.count("tensor<0x") == 2  # dh, lengths
    # x·W; then the saved gates, h and c. Neither has resets, and there is no dy.
    assert [side.count("tensor<1x3x5x") for side in (forward, backward)] == [1, 3]
    assert text.count("output_operand_alias<") == 2
    dy, (dh, dc) = jax.tree.map(np.zeros_like, problem.cotangents)
    expected = problem.replace(cotangents=(dy, (dh, dc + 1))).expected()[1][0]
    actual = run_with([FORWARD, BACKWARD], jax.grad(loss), problem.params, problem.x)
    assert_close(actual, expected, problem.bound)


def test_the_program_does_not_grow_with_time(implementation):
    def size(steps):
        problem = make_problem(steps=steps, batch=1, inputs=1)
        lowered = jax.jit(problem.with_gradients(implementation))
        return lowered.lower(*problem.arguments, problem.cotangents).as_text().count("\n")

    assert size(40_000) == size(4000)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize(("layer", "peephole"), [("lstm", True), ("gru", False)])
def test_second_derivatives(layer, peephole, mode, implementation):
    options = {"hidden": 5, "lengths": [5, 0, 3], "resets": True, "peephole": peephole}
    problem = make_problem(layer, real="float64", directions=1 + (layer == "gru"), **options)
    point = problem.arguments[:3]
    direction = random_like(point, np.random.default_rng(1))
    both = problem.with_gradients(implementation)

    def gradient(*point):
        return both(*point, *problem.arguments[3:], problem.cotangents)[1]

    def product(point, direction):  # with the Hessian, which is symmetric
        if mode == "forward":
            return jax.jvp(gradient, point, direction)[1]
        return jax.vjp(gradient, *point)[1](direction)

    assert_close(run_with([], product, point, direction), difference(problem, direction)[1], 1e-7)
    assert {r.implementation for r in jaxrnn.explain(product, point, direction)} == {"xla"}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_hessian(wrap):
    problem = make_problem(real="float64", hidden=3, inputs=2, steps=3, batch=None)
    params, x, state, _, _ = problem.arguments

    def loss(x):
        results = wrap(problem.function(None))(params, x, state, None, None)
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, results, problem.cotangents)))

    still = jax.tree.map(np.zeros_like, (params, state))
    units = np.eye(x.size).reshape(-1, *x.shape)
    rows = [difference(problem, (still[0], unit, still[1]))[1][1] for unit in units]
    assert_close(run_with([], jax.hessian(loss), x), np.reshape(rows, x.shape * 2), 1e-7)


def test_jacobian_rows_share_one_launch():
    problem = make_problem("gru", batch=None, state=False)

    def final(x):
        return jaxrnn.gru(problem.params, x, implementation="native")[1][0]

    program = compile_with([FORWARD, BACKWARD], jax.jacrev(final), problem.x)
    dy = np.zeros_like(problem.cotangents[0])
    rows = [problem.replace(cotangents=(dy, unit[None])).expected()[1][1] for unit in np.eye(24)]
    assert_close(program(problem.x), np.stack(rows), problem.bound)
