"""What the three functions that move rows share: trees, `fill_value`, and constant counts."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bits

from jaxrnn import LSTMState, expanded_offsets, sequence_expand, sequence_pad, sequence_unpad

H, C = np.arange(9, dtype="f4").reshape(1, 3, 3), np.arange(6, dtype="i4").reshape(1, 3, 2)


@pytest.mark.parametrize(
    "make",
    [LSTMState, lambda *a: a, lambda *a: list(a), lambda h, c: {"a": [LSTMState(h, c)], "b": None}],
)
def test_a_tree_expands_leaf_by_leaf(make, implementation):
    out = sequence_expand(make(H, C), 2, axis=1, implementation=implementation)
    assert jax.tree.structure(out) == jax.tree.structure(make(H, C))
    assert_same_bits(out, make(H.repeat(2, 1), C.repeat(2, 1)))


def test_nested_lists_of_numbers_stay_one_array():
    assert sequence_expand([[1, 2], (3, 4)], [2, 1]).tolist() == [[1, 2], [1, 2], [3, 4]]
    assert sequence_expand({"ids": [5, 6]}, [0, 2])["ids"].tolist() == [6, 6]
    assert sequence_expand([], 2).shape == (0,)
    assert jax.jit(lambda a: sequence_expand([a, -a], 2))(1).tolist() == [1, 1, -1, -1]


def test_a_tree_is_padded_and_unpadded():
    tree = {"features": H[0], "labels": C[0, :, 0]}
    padded, lengths = sequence_pad(tree, [0, 1, 3], fill_value=-1)
    assert (padded["labels"].tolist(), lengths.tolist()) == ([[0, -1], [2, 4]], [1, 2])
    packed, offsets = sequence_unpad(padded, lengths)
    assert_same_bits(packed, tree)
    assert offsets.tolist() == [0, 1, 3]


def test_an_error_names_the_leaf():
    with pytest.raises(ValueError, match=r"but x\.c has 2 rows along axis 1"):
        sequence_expand(LSTMState(H, C[:, :2]), [1, 1, 1], axis=1)
    with pytest.raises(TypeError, match=r"x\['b'\] is 'text', but must be an array"):
        sequence_expand({"a": H, "b": "text"}, 1)
    with pytest.raises(ValueError, match=r"x\[1\] has shape \(3, 2\), but must start with \(1,\)"):
        sequence_pad((H, C[0]), [0, 1])
    with pytest.raises(TypeError, match="padded is None"):
        sequence_unpad(None, [1])


# Each fills all but the first 3 of its 1000 places.
FILLS = {
    "expand": lambda x, fill: sequence_expand(x, [2, 1], total_rows=1000, fill_value=fill),
    "pad": lambda x, fill: sequence_pad(
        x[jnp.array([0, 0, 1])], [0, 3], steps=1000, fill_value=fill
    )[0][0],
    "unpad": lambda x, fill: sequence_unpad(
        x[None, jnp.array([0, 0, 1])], [3], total_rows=1000, fill_value=fill
    )[0],
}


@pytest.mark.parametrize(("real", "fill"), [("float32", 0.0), ("bfloat16", 1.5)])
@pytest.mark.parametrize("name", FILLS)
def test_the_gradient_of_fill_value_is_the_sum_of_its_cotangents(name, real, fill):
    def loss(x, fill):
        return FILLS[name](x, fill).astype("f4") @ np.arange(1000, dtype="f4").clip(0, 3)

    dx, dfill = jax.grad(loss, (0, 1))(jnp.ones(2, real), fill)
    assert (dx.tolist(), float(dfill)) == ([1, 2], 3 * 997)


def test_fill_value_has_its_gradient_in_a_mesh():
    def loss(x, fill):
        return sequence_expand(x, [2, 1], total_rows=5, fill_value=fill).astype("f4").sum()

    cpus = jax.devices("cpu")
    with jax.set_mesh(jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,), devices=cpus)):
        x = jax.device_put(np.ones((2, 4), jnp.bfloat16), jax.P(None, "a"))
        assert jax.jit(jax.grad(loss, 1))(x, 1.0) == 8
        each = jax.shard_map(lambda *a: jax.lax.psum(loss(*a), "a"), out_specs=jax.P())
        assert jax.jit(jax.grad(each, 1))(x, 1.0) == 8


LENGTHS = np.arange(1000) % 3
OFFSETS = np.cumsum([0, *LENGTHS])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sequence_unpad(jnp.stack([x, x], 1), LENGTHS)[0],
        lambda x: sequence_pad(x, OFFSETS)[0],
        lambda x: sequence_expand(x, LENGTHS, implementation="xla"),
        lambda x: sequence_expand(x, 3, offsets=OFFSETS, implementation="xla"),
        lambda x: expanded_offsets(x[:1].repeat(1001).astype(int), LENGTHS),
    ],
)
def test_the_compiler_computes_nothing_from_constant_counts(function):
    """It folds constants so slowly that a million counts would take it half a minute."""
    text = jax.jit(function).lower(np.ones(1000, "f4")).compile().as_text()
    sizes = {
        int(np.prod(np.int64(s.split(","))))
        for s in re.findall(r"\[([\d,]+)\]\S* constant\(", text)
    }
    assert {size for size in sizes if size > 100} <= {LENGTHS.size, OFFSETS.size}
