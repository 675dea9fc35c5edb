"""`explain` and `python -m jaxrnn` tell the truth about what runs."""

import re
import sys
import warnings

import jax
import numpy as np
import pytest
from helpers import BACKWARD, FORWARD, kernels_in, make_problem

import jaxrnn
from jaxrnn import _self_test, _self_timing
from jaxrnn._runtime import native as _native


def summary(records):
    return [(record.op, record.implementation) for record in records]


@pytest.mark.parametrize("layer", ["lstm", "gru", "rnn"])
def test_one_record_per_layer_and_pass(layer, implementation):
    problem = make_problem(layer, layers=2, directions=2)
    forward, backward = (
        [(f"{layer}_{side}", implementation)] * 2 for side in ("forward", "backward")
    )
    inference = jaxrnn.explain(problem.function(implementation), *problem.arguments)
    assert summary(inference) == forward
    assert [record.reserve_bytes for record in inference] == [0, 0]
    both = jax.jit(problem.with_gradients(implementation))
    training = jaxrnn.explain(both, *problem.arguments, problem.cotangents)
    assert summary(training) == forward + backward
    assert [record.reserve_bytes > 0 for record in training] == [True, True, False, False]
    assert all(record.kernel and record.reason for record in training)


def test_bytes_are_those_of_the_program():
    problem = make_problem(real="bfloat16")
    arguments = (*problem.arguments, problem.cotangents)
    records = jaxrnn.explain(problem.with_gradients(), *arguments)
    # 3 rows × 5 steps × 24 units, of four gates and h in 16 bits, and of c in 32.
    assert records[0].reserve_bytes == 3 * 5 * 24 * (5 * 2 + 4)
    text = jax.jit(problem.with_gradients()).lower(*arguments).as_text()
    workspaces = re.findall(r"custom_call @jaxrnn_\w+ward.*tensor<(\d+)xui8>\)", text)
    assert [record.workspace_bytes for record in records] == list(map(int, workspaces))


def test_vmap_multiplies_the_reserve(implementation):
    problem = make_problem()
    function = problem.function(implementation)
    gradient = jax.grad(lambda x: function(problem.params, x, None, None, None)[0].sum())
    one = jaxrnn.explain(gradient, problem.x)
    seven = jaxrnn.explain(jax.vmap(gradient), jax.ShapeDtypeStruct((7, *problem.x.shape), "f4"))
    assert summary(seven) == summary(one)
    assert seven[0].reserve_bytes == 7 * one[0].reserve_bytes


def test_a_gradient_that_nothing_uses_saves_nothing():
    problem = make_problem()

    def results(*arguments):
        return problem.with_gradients()(*arguments, problem.cotangents)[0]

    (record,) = jaxrnn.explain(results, *problem.arguments)
    assert record.reserve_bytes == 0
    assert kernels_in(results, *problem.arguments) & {FORWARD, BACKWARD} == {FORWARD}


def test_the_default_agrees_with_the_lowered_program(hidden):
    problem = make_problem(hidden=hidden, steps=50)
    both, arguments = problem.with_gradients(None), (*problem.arguments, problem.cotangents)
    assert [record.implementation for record in jaxrnn.explain(both, *arguments)] == ["native"] * 2
    assert kernels_in(both, *arguments) >= {FORWARD, BACKWARD}


def test_it_looks_inside_loops_and_runs_nothing():
    problem, ran = make_problem(), []

    def step(state, x):
        jax.debug.callback(lambda: ran.append(True))
        return jaxrnn.lstm(problem.params, x, state, implementation="native")[::-1]

    report = jaxrnn.explain(lambda xs: jax.lax.scan(step, problem.state, xs), problem.x[None])
    header, row = str(report).splitlines()
    assert header.split()[:3] == ["op", "implementation", "kernel"]
    assert row.split()[:3] == ["lstm_forward", "native", report[0].kernel]
    assert not ran
    assert jaxrnn.explain(lambda x: x + 1, 1.0) == []


def test_options_pass_through_untraced():
    problem = make_problem()
    records = jaxrnn.explain(jaxrnn.lstm, problem.params, problem.x, implementation="xla")
    assert summary(records) == [("lstm_forward", "xla")]


def test_an_update_in_place_keeps_its_gradient():
    problem = make_problem()

    def step(model, x):
        def loss(params):
            return jaxrnn.lstm(params, x, implementation="native")[0].sum()

        model["params"] = jax.grad(loss)(model["params"])

    records = jaxrnn.explain(step, {"params": problem.params}, problem.x)
    assert [record.op for record in records] == ["lstm_forward", "lstm_backward"]


def test_a_gpu_without_gpu_kernels_warns_once(monkeypatch):
    monkeypatch.setitem(_native._failures, "cuda", _native._not_built("cuda"))
    monkeypatch.setattr(_native, "_warned", set())
    problem = make_problem(layers=2)

    def lower(implementation):
        traced = jax.jit(problem.function(implementation)).trace(*problem.arguments)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    with warnings.catch_warnings(record=True, action="always") as caught:
        lower("xla")
        assert not caught
        assert FORWARD not in lower(None) + lower(None)
    assert len(caught) == 1
    assert "pip install --force-reinstall" in str(caught[0].message)
    with pytest.raises(ValueError, match="pip install --force-reinstall"):
        lower("native")


@pytest.fixture
def self_test(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jaxrnn"])
    monkeypatch.setattr(_self_timing, "WORKLOADS", ())
    return lambda: (_self_test.main(), capsys.readouterr().out)


def test_the_self_test_passes(self_test):
    status, report = self_test()
    assert status == 0, report
    assert f"jax {jax.__version__}" in report
    assert jax.devices()[0].device_kind in report
    assert all(f"ok      {name}" in report for name in ("lstm", "gru", "rnn", "sequence_expand"))


def test_the_self_test_times_a_layer_against_the_scan():
    title, *passes, default = _self_timing.report(_self_timing.Workload("float32", 3, 2, 8)).split(
        "\n"
    )
    assert title == "  lstm float32 T=3 B=2 H=8"
    for name, line in zip(("forward", "gradient"), passes, strict=True):
        times = re.fullmatch(rf" +{name} +(\S+) ms, scan (\S+) ms, \S+x", line).groups()
        assert all(float(time) > 0 for time in times)
    assert default.startswith("    default: ")


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_the_self_test_fails_on_a_disagreement(factor, self_test, monkeypatch):
    def skewed(x, implementation=None):
        return x * (factor if implementation == "native" else 1)

    check = _self_test._Check("skewed", skewed, (np.ones(3, np.float32),), 1e-5)
    monkeypatch.setattr(_self_test, "_checks", lambda on_gpu: [check])
    status, report = self_test()
    assert status == 1
    assert "FAILED  skewed" in report
