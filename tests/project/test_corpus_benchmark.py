"""The benchmark of public loops, and the fit of the estimate's constants to its results."""

import json

import jax.numpy as jnp
import pytest

import jaxrnn
from benchmarks import fit_rates
from benchmarks.corpus import __main__ as corpus
from benchmarks.corpus import measure
from jaxrnn._core import tuning


def run(path, *options):
    code = corpus.main([*options, "--processes", "1", "--budget", "0", "--json", str(path)])
    return code, json.loads(path.read_text())["results"]


@pytest.mark.parametrize("table", measure.TABLES[:-1])
def test_every_loop_traces(table):
    for loop in measure.table(table, "tiny", 0):
        assert measure.Job(table, loop, "tiny", 0, False, None).programs()[3] > 0


def test_a_run_times_both_ways_and_the_rates_are_fitted_to_it(tmp_path, capsys, monkeypatch):
    path = tmp_path / "results.json"
    _, (record,) = run(path, "--loops", "shared_input_rows", "--size", "tiny", "--native")
    assert not record["same"]
    assert not record["reasons"]
    assert record["error"] < 1e-2
    assert min(record["plain_ms"], record["fused_ms"]) > 0
    monkeypatch.setattr(tuning, "RATES", dict(tuning.RATES))
    fit_rates.main([str(path)])
    assert "of 1 would be taken" in capsys.readouterr().out


@pytest.mark.usefixtures("no_row_kernels")
def test_a_loop_that_is_left_is_the_same_program(tmp_path, capsys):
    code, (record,) = run(tmp_path / "results.json", "--loops", "viterbi", "--memory-only")
    assert (code, record["same"]) == (0, True)
    assert "same program" in capsys.readouterr().out


def test_too_much_memory_fails(tmp_path, monkeypatch):
    def wasteful(fn, **_):
        return lambda *a: fn(*a) + jnp.sort(jnp.tile(a[0], (2**13, 1)), 0)[5, 0]

    monkeypatch.setattr(jaxrnn, "fuse", wasteful)
    options = "--loops", "million_steps", "--size", "real", "--memory-only"
    code, (record,) = run(tmp_path / "results.json", *options)
    assert (code, record["status"]) == (1, "larger")


def test_the_promise_of_time():
    sizes = {"plain_bytes": 0, "fused_bytes": 0, "own_bytes": 0, "plain_ms": 1}
    assert [corpus.status(sizes | {"fused_ms": ms}) for ms in (1.11, 1.13)] == ["ok", "slower"]


def test_the_error_counts_only_where_the_plain_result_is_finite():
    plain = jnp.array([4.0, jnp.inf, jnp.nan])
    assert measure.error(jnp.array([3.0, jnp.nan, jnp.nan]), plain) == 0.25
    assert measure.error(jnp.array([jnp.nan, jnp.inf, jnp.nan]), plain) > 1
