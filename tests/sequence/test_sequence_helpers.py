"""`expanded_offsets`, `sequence_pad` and `sequence_unpad`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxrnn import expanded_offsets, sequence_expand, sequence_pad, sequence_unpad

OFFSETS = np.array([0, 2, 2, 5])
LARGEST = np.iinfo(np.int32).max


def lists(*arrays):
    return tuple(a.tolist() for a in arrays)


@pytest.mark.parametrize("traced", [False, True])
def test_expanded_offsets(traced):
    function = functools.partial(expanded_offsets, total_sequences=7)
    function = jax.jit(function) if traced else function
    assert function(OFFSETS, np.array([2, 1, 2])).tolist() == [0, 2, 4, 4, 7, 10, 10, 10]
    assert function(OFFSETS, 2).tolist() == [0, 2, 4, 4, 4, 7, 10, 10]
    assert function(np.array([0]), np.zeros(0, int)).tolist() == [0] * 8


def test_expanded_offsets_cut_and_saturate_when_traced():
    function = jax.jit(functools.partial(expanded_offsets, total_sequences=4))
    assert function(OFFSETS, np.array([-1, 1, LARGEST])).tolist() == [0, 0, 3, 6, 9]
    offsets = np.array([0, LARGEST - 1, 0, 0])
    assert function(offsets, np.array([9, 1, 1])).tolist() == [0, LARGEST - 1] + [LARGEST] * 3


def test_concrete_counts_stay_concrete_through_a_jitted_pipeline():
    @jax.jit
    def pipeline(x):
        repeats = [1, 1, 2]
        out = sequence_expand(x, repeats, offsets=OFFSETS)
        padded, lengths = sequence_pad(out, expanded_offsets(OFFSETS, repeats))
        return padded, *sequence_unpad(padded, lengths)

    assert lists(*pipeline(np.arange(1, 6))) == (
        [[1, 2, 0], [0, 0, 0], [3, 4, 5], [3, 4, 5]],
        [1, 2, 3, 4, 5, 3, 4, 5],
        [0, 2, 2, 5, 8],
    )


def test_random_round_trips():
    rng, steps = np.random.default_rng(0), 6
    x = rng.standard_normal((30, 2, 3)).astype(np.float32)

    @jax.jit
    def round_trip(x, offsets):
        padded, lengths = sequence_pad(x, offsets, steps=steps, fill_value=np.nan)
        return padded, lengths, *sequence_unpad(padded, lengths, total_rows=len(x))

    for _ in range(20):
        lengths = rng.integers(0, steps + 1, 5).astype(np.int32)
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        padded = np.full((5, steps, 2, 3), np.nan, np.float32)
        padded[np.arange(steps) < lengths[:, None]] = x[: offsets[-1]]
        packed = np.concatenate([x[: offsets[-1]], np.zeros_like(x[offsets[-1] :])])
        assert_same_bits(round_trip(x, offsets), (padded, lengths, packed, offsets))


def test_padding_carries_no_gradient():
    @jax.jit
    def gradients(x, dirty):
        _, pad = jax.vjp(lambda x: sequence_pad(x, OFFSETS)[0], x)
        _, unpad = jax.vjp(lambda p: sequence_unpad(p, [2, 0, 3], total_rows=6)[0], dirty)
        return *pad(dirty), *unpad(x)

    dirty = np.float32([[1, 2, np.nan], [np.inf] * 3, [3, 4, 5]])
    actual = gradients(np.float32([1, 2, 3, 4, 5, np.nan]), dirty)
    assert lists(*actual) == ([1, 2, 3, 4, 5, 0], [[1, 2, 0], [0, 0, 0], [3, 4, 5]])


def test_bad_traced_counts_are_clamped():
    pad = jax.jit(functools.partial(sequence_pad, steps=2))
    actual = pad(np.arange(1, 6), np.array([-3, 3, 1, LARGEST]))
    assert lists(*actual) == ([[1, 2], [0, 0], [4, 5]], [2, 0, 2])
    unpad = jax.jit(functools.partial(sequence_unpad, total_rows=3))
    actual = unpad(np.arange(1, 7).reshape(3, 2), np.array([LARGEST, -1, 2]))
    assert lists(*actual) == ([1, 2, 5], [0, 2, 2, 3])


def test_empty_arrays():
    @jax.jit
    def function(nothing):
        return (
            *sequence_pad(nothing, [0, 0], steps=2, fill_value=7),
            *sequence_pad(nothing, [0]),
            *sequence_unpad(nothing.reshape(1, 0), [0], total_rows=1),
            *sequence_unpad(nothing.reshape(0, 3), []),
        )

    assert lists(*function(np.zeros(0))) == ([[7, 7]], [0], [], [], [0], [0, 0], [], [0])


@pytest.mark.parametrize(
    "make", [lambda: np.arange(5) % 2 == 0, lambda: jax.random.split(jax.random.key(0), 5)]
)
def test_booleans_and_keys(make):
    x = make()
    back, _ = jax.jit(lambda x: sequence_unpad(*sequence_pad(x, OFFSETS)))(x)
    assert back.dtype == x.dtype
    assert jnp.all(back == x)


def test_vmap():
    def round_trip(x, offsets):
        return sequence_unpad(*sequence_pad(x, offsets, steps=3), total_rows=4)

    offsets = np.array([[0, 1, 4], [0, 2, 2]])
    actual = jax.jit(jax.vmap(round_trip))(np.arange(1, 9).reshape(2, 4), offsets)
    assert lists(*actual) == ([[1, 2, 3, 4], [5, 6, 0, 0]], offsets.tolist())


@pytest.mark.parametrize("spec", [P(None, "data"), P("data")])
def test_explicit_mesh(spec):
    def loss(x, lengths):
        packed, offsets = sequence_unpad(x, lengths, total_rows=6)
        padded, _ = sequence_pad(packed, expanded_offsets(offsets, 1), steps=4)
        return (padded**2).sum()

    x, lengths = np.arange(16, dtype=np.float32).reshape(2, 4, 2), np.array([1, 3])
    with jax.set_mesh(
        jax.sharding.Mesh(jax.devices()[:2], "data", axis_types=(AxisType.Explicit,))
    ):
        sharded = jax.device_put((x, lengths), (P(spec[0], None, *spec[1:]), P(spec[0])))
        gradient = jax.jit(jax.grad(loss))(*sharded)
    np.testing.assert_array_equal(gradient, 2 * x * (np.arange(4) < lengths[:, None])[..., None])


X, PADDED = np.ones(5), np.ones((3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: expanded_offsets([2, 0, 3], 1), "cumulative"),
        (lambda: expanded_offsets(OFFSETS, [1, 1]), "offsets makes 3 sequences"),
        (lambda: expanded_offsets(OFFSETS, 2, total_sequences=5), "the counts need 6"),
        (lambda: expanded_offsets([0, 2**30], 2), "64-bit"),
        (lambda: jax.jit(expanded_offsets)(OFFSETS, 2), "Pass total_sequences"),
        (lambda: sequence_pad(X, [2, 0, 3]), "cumulative"),
        (lambda: sequence_pad(X, OFFSETS, steps=2), "steps is 2, but the counts need 3"),
        (lambda: jax.jit(sequence_pad)(X, OFFSETS), "Pass steps"),
        (lambda: sequence_unpad(X, [1]), r"must be \[S, T, ...\]"),
        (lambda: sequence_unpad(PADDED, [1, 1]), r"needs \(3,\)"),
        (lambda: sequence_unpad(PADDED, [1, 3, 1]), "holds 3 at index 1, but padded has only 2"),
        (lambda: sequence_unpad(PADDED, [1, -1, 1]), "holds -1"),
        (lambda: sequence_unpad(PADDED, [1, 1, 1], total_rows=2), "the counts need 3"),
        (lambda: jax.jit(sequence_unpad)(PADDED, np.ones(3, int)), "Pass total_rows"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
