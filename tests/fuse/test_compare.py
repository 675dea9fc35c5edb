"""`compare`: that its two sides are what they claim, and that it reports what they gave."""

import functools
import itertools
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused import H, I, elman, problem
from helpers import BACKWARD, FORWARD, kernels
from jax import lax

import jaxrnn
from jaxrnn._core import asked
from jaxrnn._fuse import compare
from jaxrnn._fuse.comparison import accuracy

pytestmark = pytest.mark.usefixtures("short_timing", "no_row_kernels")
native = functools.partial(jaxrnn.fuse, implementation="native")


@pytest.fixture
def programs(monkeypatch):
    """The kernels of each program that `compare` measures: plain and fused, for each pass."""
    seen = []
    monkeypatch.setattr(
        "jaxrnn._fuse.compare._scratch_bytes", lambda program: seen.append(kernels(program)) or 0
    )
    return seen


def layer(w, r, h, x):
    return jaxrnn.rnn([[{"input": w, "recurrent": r}]], x, implementation="native")


@pytest.mark.parametrize("fn", [jax.jit(native(elman), donate_argnums=2), layer])
def test_only_the_fused_side_runs_kernels(fn, programs):
    args = [jnp.asarray(a) for a in problem()]
    jax.eval_shape(fn, *args)  # which fills the caches of `jit`
    result = jaxrnn.compare(fn, *args)
    assert programs == [[], [FORWARD], [], [BACKWARD, FORWARD]]
    assert max(result.forward.error, result.gradient.error) < 1e-2
    assert result.records == jaxrnn.explain(jaxrnn.fuse(fn), *args)
    assert not any(a.is_deleted() for a in args)
    assert "On the kernels: 1 of 1 loops." in repr(result)


def differing(x):
    """x on the plain side, and 1.5 x on the other."""
    return x if asked.implementation(None) == "xla" else 1.5 * x


def test_the_figures_are_those_of_the_worst_array():
    def fn(features, tokens, key, *, train, scale):
        assert (train, scale, list(features)) == (True, 2, ["small", "large"])
        noise = jax.random.normal(key, ())
        sums = (features["large"] * noise).cumsum(0) @ features["large"]
        return {"a": sums, "b": differing(features["small"])}, tokens + 1, key, "text"

    features = {"small": np.full(3, 1e-20, "f4"), "large": np.ones((64, 64), "f4")}
    result = jaxrnn.compare(fn, features, np.arange(3), jax.random.key(0), train=True, scale=2)
    for one in (result.forward, result.gradient):
        assert one.error == pytest.approx(0.5)
        assert min(one.plain_seconds, one.fused_seconds) > 0
        assert one.plain_bytes == one.fused_bytes > 0
    header, forward, gradient, loops, *notes = repr(result).splitlines()
    assert header.split()[:3] == ["error", "plain", "ms"]
    assert [forward.split()[:2], gradient.split()[0]] == [["forward", "5.0e-01"], "gradient"]
    assert result.records == []
    assert "no scan" in loops
    assert "result[0]['b']" in notes[0]
    assert "args[0]['small']" in notes[1]


@pytest.mark.parametrize(
    ("fn", "x", "why"),
    [
        (lambda x: lax.while_loop(lambda x: x < 9, jnp.exp, x), np.float32([0]), "cannot take"),
        (jnp.argmax, np.ones(3, "f4"), "among its results"),
        (jnp.sin, np.arange(3), "among its arguments"),
    ],
)
@pytest.mark.filterwarnings("ignore:fuse. no loop was fused")
def test_there_may_be_no_gradient(fn, x, why):
    result = jaxrnn.compare(lambda x: fn(x[0]), x)
    assert (result.forward.error, result.gradient) == (0, None)
    assert why in repr(result)


@pytest.mark.parametrize(
    ("fused", "plain", "error"),
    [
        ([math.nan, -math.inf, 3], [math.nan, -math.inf, 2], 0.5),
        ([math.nan, 1], [1, 1], math.inf),
        ([1, 1], [math.nan, 1], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([0, 0], [0, 0], 0),
        ([1e-9], [0], math.inf),
        ([3e300, 0], [2e300, 0], 0.5),
        ([1 + 1j], [1], 1),
        ([], [], 0),
    ],
)
def test_the_error_of_unusual_numbers(fused, plain, error):
    found, notes = accuracy({"y": np.array(fused)}, {"y": np.array(plain)})
    assert found == pytest.approx(error)
    assert any("NaN" in note for note in notes) != np.isfinite(plain).all()


def test_the_time_on_a_gpu_leaves_out_slow_first_calls_and_the_wait(monkeypatch):
    passed = []  # the durations of all that has happened, in seconds

    def program(seconds):
        durations = itertools.chain([0.3, 0.02], itertools.repeat(seconds))
        return lambda: passed.append(next(durations))

    monkeypatch.setattr(compare, "time", SimpleNamespace(perf_counter=lambda: sum(passed)))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "block_until_ready", lambda _: passed.append(1e-4))
    seconds = compare._seconds([program(2e-3), program(5e-5)], 0.5)
    assert seconds == pytest.approx((2e-3, 5e-5), rel=0.05)


def test_a_ref_is_a_result_and_keeps_its_value():
    def fn(ref, x):
        ref[...] += differing(x)

    ref = jax.new_ref(jnp.ones(2))
    assert jaxrnn.compare(fn, ref, jnp.ones(2)).forward.error == pytest.approx(0.25)
    assert (ref[...] == 1).all()


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"compare: fn is of type int.*compare\(fn, \*args\)"):
        jaxrnn.compare(3)
    with pytest.raises(TypeError, match=r"args\[0\] is a ShapeDtypeStruct.*explain"):
        jaxrnn.compare(jnp.sin, jax.ShapeDtypeStruct((I, H), "f4"))
    with pytest.raises(ValueError, match="nothing to compare"):
        jaxrnn.compare(lambda x: None, jnp.ones(2))
    (x := jnp.ones(2)).delete()
    with pytest.raises(ValueError, match=r"kwargs\['x'\] has been deleted"):
        jaxrnn.compare(jnp.sin, x=x)
    for around in (jax.jit, jax.grad):
        for call in (lambda x: jaxrnn.compare(jnp.sin, x), lambda x: jaxrnn.compare(lambda: x + 1)):
            with pytest.raises(TypeError, match="outside jit, grad and vmap"):
                around(call)(1.0)
