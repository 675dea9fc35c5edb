"""A forward pass in windows of time is right, whichever window hands its rows over to XLA."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused import draw
from helpers import (
    FORWARD,
    assert_close,
    compile_with,
    restricted,
    run_on_the_cpu,
    tolerance,
    without_row_kernels,
)
from jax import lax
from jax.sharding import PartitionSpec as P
from kernel_shapes import EVERY_SHAPE, require

import jaxrnn
from jaxrnn._core import tuning
from jaxrnn._cost import rates, time_loops
from jaxrnn._dense import calls, passes, windows
from jaxrnn._dense.arrays import Caution
from jaxrnn._fuse import choice

T, BOUNDS = 11, [0, 1, 4, 11]


@pytest.mark.parametrize("share", [0.01, 0.1, 0.25, 0.4, 0.7])
@pytest.mark.parametrize("steps", [30, 64, 1000, 100_001])
def test_no_window_wastes_more_than_it_may(steps, share):
    bounds = windows.bounds(steps, share)
    assert (bounds[0], bounds[-1]) == (0, steps)
    assert len(bounds) <= 11
    for begin, end in itertools.pairwise(bounds):
        assert begin < end
        assert end * share + steps - begin <= (1 + tuning.WINDOW_WASTE) * steps + 1e-6


def test_the_example_and_the_extremes():
    assert windows.bounds(100, 0.4) == [0, 7, 25, 70, 100]
    assert windows.bounds(3, 0.7) == [0, 1, 2, 3]
    assert windows.bounds(100, 5.0) == windows.bounds(100, tuning.WINDOW_MOST_SHARE)


def lstm(p, h, x, **options):
    """With a bias, a reset, an input that is held, and two outputs."""

    def step(carry, x):
        h, c = (jnp.where(x[:, :1] > 0.5, 0, state) for state in carry)
        i, f, g, o = jnp.split(x @ p["w"] + h @ p["r"] + p["r"][0], 4, -1)
        c = jax.nn.sigmoid(f + start) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), (h, c)

    start = h
    return lax.scan(step, (h, h), x, **options)


def two_products(p, h, x, **options):
    """With a second product that nothing is added to, and no output but the last state."""
    size = h.shape[-1]

    def step(h, x):
        inner = jnp.tanh(x @ p["w"][:, :size] + h @ p["r"][:, :size])
        return 0.5 * h + jnp.tanh(inner @ p["r"][:, size : 2 * size]), None

    return lax.scan(step, h, x, **options)[0]


def elman(p, h, x, **options):
    size = h.shape[-1]
    step = lambda h, x: (jnp.tanh(x @ p["w"][:, :size] + h @ p["r"][:, :size]),) * 2  # noqa: E731
    return lax.scan(step, h, x, **options)


def arguments(rows=3, hidden=8, features=5):
    w, r, h, x = draw(
        (features, 4 * hidden), (hidden, 4 * hidden), (1, rows, hidden), (T, rows, features)
    )
    return {"w": w, "r": r}, h[0], x


@pytest.fixture
def in_windows(monkeypatch):
    """`fuse` takes every loop in the windows of BOUNDS, on any device."""
    caution = lambda self: Caution(self.fused.loop.eqn.params["unroll"] or T)  # noqa: E731
    way = lambda self, _: choice._Way(self, self.fused.loop.length, caution=caution(self))  # noqa: E731
    monkeypatch.setattr(choice.Choice, "_better", way)
    monkeypatch.setattr(
        passes._Forward, "windows", lambda _, s, *__: BOUNDS * bool(s.caution.backup_unroll)
    )
    monkeypatch.setattr(time_loops, "_of_windows", lambda *_: rates.no_work())
    with without_row_kernels():
        yield


def spoiled(tree, times=(0, 2**30)):
    def spoil(a):
        time = lax.broadcasted_iota(int, a.shape, 1)
        return jnp.where((times[0] <= time) & (time < times[1]), jnp.nan, a)

    return jax.tree.map(spoil, tree)


def hand_over(monkeypatch, number):
    """From that window on, each spoils its results and says so. With None, the scan does."""

    def window(self, times, before, original=calls.Forward.window):
        done = original(self, times, before)
        if (T - times[1] if self.loop.reverse else times[0]) < BOUNDS[number]:
            return done
        outputs = spoiled(done.outputs, times)
        return calls.Window(outputs, spoiled(done.states), done.unfinished | 1, done.workspace)

    if number is None:
        monkeypatch.setattr(windows, "_by_scan", lambda _, __, ys, states: spoiled((ys, states)))
    else:
        monkeypatch.setattr(calls.Forward, "window", window)


def in_float64(fn, *args):
    with jax.enable_x64():
        return jax.device_get(run_on_the_cpu(fn, *jax.tree.map(np.float64, args)))


def compiled(fn, *args):
    return compile_with([FORWARD] * len(BOUNDS[1:]), fn, *args)


def check(fn, *args, around=lambda fn: fn):
    actual = compiled(around(jaxrnn.fuse(fn)), *args)(*args)
    assert_close(actual, in_float64(around(fn), *args), tolerance("float32"))


@pytest.mark.usefixtures("in_windows")
@pytest.mark.parametrize(
    ("fn", "number", "options"),
    [
        (lstm, None, {}),
        (lstm, None, {"reverse": True}),
        (lstm, 0, {"unroll": 3}),
        (lstm, 1, {"reverse": True}),
        (lstm, 2, {"reverse": True, "unroll": True}),
        (two_products, None, {}),
        (two_products, 1, {"unroll": 4}),
    ],
)
def test_the_scan_goes_on_from_the_window_that_hands_over(monkeypatch, fn, number, options):
    hand_over(monkeypatch, number)
    check(functools.partial(fn, **options), *arguments())


@pytest.mark.usefixtures("in_windows")
@pytest.mark.parametrize("number", [None, 1])
def test_weights_that_a_vmap_maps(monkeypatch, number):
    hand_over(monkeypatch, number)
    p, h, x = arguments()
    members = jax.tree.map(lambda a: np.stack([a, -a / 2]), p)
    check(lstm, members, h, x, around=lambda fn: jax.vmap(fn, (0, None, None)))


@pytest.mark.usefixtures("in_windows")
@pytest.mark.parametrize(
    ("form", "sizes"),
    [
        ("features", (2048, 64, 12) if jax.default_backend() == "gpu" else (128, 64, 60)),
        pytest.param("scaled", (384, 256, 256), marks=pytest.mark.gpu),
    ],
)
def test_the_scan_takes_the_gates_in_the_kernels_form(monkeypatch, form, sizes):
    def first_gates(kernel, time, original=windows._first_gates):
        assert getattr(kernel.problem, form)
        return original(kernel, time)

    monkeypatch.setattr(windows, "_first_gates", first_gates)
    monkeypatch.setattr(tuning, "HALF_LOOP_SLOWDOWN", 10)
    hand_over(monkeypatch, 1)
    check(lstm, *arguments(*sizes))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.usefixtures("in_windows")
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
@pytest.mark.parametrize("bounds", [BOUNDS, [0, T]])
def test_each_shard_asks_for_itself(monkeypatch, kind, bounds):
    monkeypatch.setitem(globals(), "BOUNDS", bounds)
    hand_over(monkeypatch, -2)
    axis = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Explicit)
    args, specs = arguments(rows=4), (P(), P("rows"), P(None, "rows"))
    expected, fused = in_float64(elman, *args), jaxrnn.fuse(elman)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (axis,))):
        if kind == "shard_map":
            fused = jax.shard_map(fused, in_specs=specs, out_specs=specs[1:])
        args = [jax.device_put(a, spec) for a, spec in zip(args, specs, strict=True)]
        actual = compiled(fused, *args)(*args)
    assert_close(actual, expected, tolerance("float32"))


@pytest.mark.usefixtures("in_windows")
@pytest.mark.parametrize("number", [None, 0])
def test_one_window(monkeypatch, number):
    monkeypatch.setitem(globals(), "BOUNDS", [0, T])
    hand_over(monkeypatch, number)
    check(functools.partial(lstm, reverse=True, unroll=4), *arguments())


@pytest.mark.gpu
@pytest.mark.usefixtures("in_windows")
@pytest.mark.parametrize("bounds", [BOUNDS, [0, T]])
def test_the_outputs_are_not_copied(monkeypatch, bounds):
    monkeypatch.setitem(globals(), "BOUNDS", bounds)
    text = compiled(jaxrnn.fuse(elman), *arguments(rows=64, hidden=64)).as_text()
    sequence = rf"= f32\[(1,)?{T},64,(1,)?64\]\S* "
    assert re.search(sequence + "dynamic-update-slice", text)
    assert not re.search(sequence + "copy", text)


@pytest.mark.usefixtures("in_windows")
def test_the_gates_may_be_a_slice():
    def fn(r, h, x):
        return lax.scan(lambda h, x: (jnp.tanh(x + h @ r),) * 2, h, x[2:])

    check(fn, *draw((32, 32), (4, 32), (T + 2, 4, 32)))


@pytest.mark.usefixtures("in_windows")
def test_an_export_has_no_windows():
    exported = jax.export.export(
        jax.jit(jaxrnn.fuse(elman)),
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(FORWARD)],
    )(*arguments())
    assert exported.mlir_module().count(f"custom_call @{FORWARD}") == 1


@pytest.mark.usefixtures("in_windows")
@pytest.mark.parametrize("times", [(-1, 3), (3, 3), (4, T + 1)])
def test_a_window_outside_the_sequences_is_a_clear_error(monkeypatch, times):
    def window(self, _, *arrays, original=calls.Forward.window):
        return original(self, times, *arrays)

    monkeypatch.setattr(calls.Forward, "window", window)
    with pytest.raises((ValueError, RuntimeError), match="the window is not within the sequences"):
        jax.block_until_ready(jax.jit(jaxrnn.fuse(elman))(*arguments()))


@pytest.mark.gpu
@pytest.mark.usefixtures("in_windows")
@pytest.mark.parametrize(
    "shape", ["wide", "two_tiles", "grid", "bulk", "direct_block", "streamed_24"]
)
def test_every_family_reports_the_rows_that_it_leaves(shape):
    """Each row is held to its own size, so one that float16 has lost would show."""
    hidden, rows, limits, _, _ = EVERY_SHAPE[shape]
    require(shape)
    p, h, x = arguments(min(rows, 64), hidden)
    reverse = shape in ("two_tiles", "streamed_24")
    fn = functools.partial(elman, reverse=reverse)
    order = slice(None, None, -1 if reverse else 1)
    cases = [(p, h, x), ({**p, "r": p["r"] * np.float32([1e-12, 1] * 2 * hidden)}, h, x)]
    for begin in BOUNDS[:-1]:  # the last row's state vanishes in that window
        fading = x.copy()
        fading[order][begin:, -1] *= np.float32(1e-14)
        cases.append(({**p, "r": p["r"] * np.float32(1e-12)}, h, fading))
    with restricted(limits):
        program = compiled(jaxrnn.fuse(fn), p, h, x)
        for args in cases:
            actual, expected = program(*args)[1], in_float64(fn, *args)[1]
            errors, sizes = (np.linalg.norm(a, axis=-1) for a in (actual - expected, expected))
            assert np.max(errors / sizes) < 3 * tolerance("float32")
