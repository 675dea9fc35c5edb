"""Published functions and the benchmark's loops, with `fuse` as the only change."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from row_checks import check, normal, trained

from benchmarks.corpus import matrices, rows
from benchmarks.corpus.parts import Draw

CASES = rows.TABLE | {"delta_rule_steps": matrices.TABLE["delta_rule_steps"]}


def forward(fn):
    return fn


@pytest.mark.parametrize("name", CASES)
def test_the_benchmarks_loops(name):
    fn, args = CASES[name].make("tiny", Draw())
    check(fn, *args, around=trained if CASES[name].trains else forward)


def test_ctc_with_padding_and_repeats():
    optax = pytest.importorskip("optax")
    labels = np.array([[1, 1, 2, 3, 3], [4, 2, 2, 0, 0], [3, 0, 0, 0, 0]])
    padded = (np.arange(12) >= np.array([[12], [9], [4]])).astype(np.float32)
    check(optax.ctc_loss, *normal(0, (3, 12, 5)), padded, labels, (labels == 0).astype(np.float32))


def dynamax(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of TensorFlow Probability, on import
        imported = pytest.importorskip(f"dynamax.{module}")
    jax.config.update("jax_default_matmul_precision", None)  # which it sets for all later tests
    return imported


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_dynamaxs_kalman_filter():
    models = dynamax("linear_gaussian_ssm.inference")

    def likelihood(weights, emissions):
        eye = jnp.eye(3, dtype=emissions.dtype)
        params = models.make_lgssm_params(
            0 * eye[0], eye, 0.4 * weights[0], 0.1 * eye, weights[1], 0.5 * eye[:2, :2]
        )
        posterior = jax.vmap(lambda ys: models.lgssm_filter(params, ys))(emissions)
        return posterior.marginal_loglik, posterior.filtered_means

    check(likelihood, normal(0, (3, 3), (2, 3)), *normal(1, (4, 7, 2)))


@pytest.mark.parametrize("name", ["hmm_smoother", "hmm_posterior_mode"])
def test_dynamaxs_hidden_markov_model(name):
    infer = getattr(dynamax("hidden_markov_model"), name)

    def fn(logits, evidence):
        start, moves = map(jax.nn.softmax, logits)
        return jax.tree.leaves(jax.vmap(lambda own: infer(start, moves, own))(evidence))

    around = trained if name == "hmm_smoother" else forward
    check(fn, normal(0, (5,), (5, 5)), *normal(1, (3, 9, 5)), around=around)
