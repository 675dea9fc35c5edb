"""x·W inside the forward loop: where it is chosen, and what it gives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cards import CARDS
from helpers import assert_close, make_problem

import jaxrnn
from jaxrnn._layers.stack import run_stack
from jaxrnn._runtime import native as _native

WIDE = {"batch": 4096, "steps": 3, "inputs": 7, "hidden": 32}


@pytest.fixture
def card(monkeypatch):
    """Programs for CUDA are lowered as if JAX's default device had these limits."""
    limits = dict(CARDS["h100"])
    monkeypatch.setattr(_native, "device", lambda platform: limits if platform == "cuda" else None)
    run_stack.clear_cache()  # a trace depends on the device
    yield limits
    run_stack.clear_cache()


@pytest.fixture
def any_card(request):
    """The GPU, or else a CPU whose programs carry factors that no kernel takes."""
    if jax.default_backend() == "cpu":
        request.getfixturevalue("card")


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def first_operand(text):
    """The shape of the forward kernel's: x has four axes, and x·W five."""
    (found,) = re.findall(r"custom_call @jaxrnn_forward\(.*\} : \(tensor<([\dx]+)x\w+>", text)
    return tuple(map(int, found.split("x")))


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize("real", ["bfloat16", "float32"])
def test_a_wide_batch_gives_the_kernel_x_in_inference_and_in_training(real):
    p = make_problem(real=real, directions=2, **WIDE)
    assert first_operand(lowered(p.function(), *p.arguments)) == (1, 4096, 3, 8)
    assert first_operand(lowered(p.with_gradients(), *p.arguments, p.cotangents)) == (1, 4096, 3, 8)


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize(
    "changes",
    [{"batch": 256}, {"inputs": 129}, {"hidden": 33}, {"hidden": 132}, {"precision": "highest"}],
)
def test_other_problems_give_it_the_product(changes):
    p = make_problem(**WIDE | changes)
    assert len(first_operand(lowered(p.function(), *p.arguments))) == 5


def test_a_card_without_tensor_cores_gets_the_product(card):
    p = make_problem(**WIDE)
    traced = jax.jit(p.function()).trace(*p.arguments)
    card["tensor_cores"] = False
    assert len(first_operand(traced.lower(lowering_platforms=("cuda",)).as_text())) == 5


@pytest.mark.usefixtures("card")
def test_an_exported_program_gets_the_product_since_it_may_meet_any_card():
    p = make_problem(**WIDE)
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("jaxrnn_forward")]
    layer = jax.jit(lambda x: jaxrnn.lstm(p.params, x)[0])
    exported = jax.export.export(layer, platforms=["cuda"], disabled_checks=unchecked)(p.x)
    assert len(first_operand(exported.mlir_module())) == 5


@pytest.mark.usefixtures("card")
@pytest.mark.parametrize(
    ("precision", "shape"), [(None, (1, 3, 4096, 8)), ("highest", (1, 3, 4096, 1, 32))]
)
def test_a_fused_loop_gives_the_kernel_x_unless_that_product_must_be_exact(precision, shape):
    def loop(w, r, x):
        def step(h, x):
            return jnp.tanh(jnp.dot(x, w, precision=precision) + h @ r), None

        return jax.lax.scan(step, jnp.zeros((4096, 32)), x)[0]

    arguments = (np.zeros(s, np.float32) for s in ((7, 32), (32, 32), (3, 4096, 7)))
    assert first_operand(lowered(jaxrnn.fuse(loop, implementation="native"), *arguments)) == shape


@pytest.mark.usefixtures("any_card")
@pytest.mark.parametrize(("layer", "real"), [("lstm", "bfloat16"), ("gru", "float32")])
def test_results_and_gradients(layer, real):
    p = make_problem(layer, real=real, directions=2, lengths=True, resets=True, **WIDE)
    p.check()
    if jax.default_backend() == "gpu" and (_native.device("cuda") or {}).get("tensor_cores"):
        forward, _ = jaxrnn.explain(p.with_gradients(), *p.arguments, p.cotangents)
        assert forward.plan["features"] == 8


@pytest.mark.usefixtures("any_card")
def test_an_ensemble_has_factors_for_each_member():
    members = [make_problem("gru", seed=seed, state=False, **WIDE) for seed in (0, 1)]
    x = members[0].x
    params = jax.tree.map(lambda *a: np.stack(a), *(p.params for p in members))
    y = jax.jit(jax.vmap(lambda p: jaxrnn.gru(p, x, implementation="native")[0]))(params)
    expected = [p.replace(x=x).expected()[0][0] for p in members]
    assert_close(list(y), expected, members[0].bound)
