"""The script that fits the planner's constants, and what the planner offers it."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cards import CARDS
from cells import problem_of

from benchmarks import fit_costs
from benchmarks.fit_costs import planner

H100 = CARDS["h100"]


def chosen(problem, device):
    figures = planner.plan(problem, "cuda", device)["figures"]
    return figures["shape"], figures["tiles"]


@pytest.mark.parametrize("hidden", [64, 256, 1024])
def test_the_least_estimate_is_chosen_and_any_other_can_be_forced(hidden):
    problem = problem_of(hidden=hidden, batch=64, steps=128)
    estimates = planner.estimates(problem, H100, planner.costs)
    assert len(estimates) > 1
    assert chosen(problem, H100) == min(estimates, key=estimates.get)
    assert [chosen(problem, H100 | {"only": only}) for only in estimates] == list(estimates)


def test_a_fit_finds_changed_constants(tmp_path, capsys):
    truth = planner.costs | {"cluster_base": 1.5, "grid_turn": 0.6, "bulk_trip_back": 0.7}
    lines = [{"device": H100}]
    for backward, hidden, batch in itertools.product((False, True), (256, 512, 1024), (8, 32, 256)):
        problem = problem_of(backward=backward, hidden=hidden, batch=batch, steps=128)
        times = [(*plan, us) for plan, us in planner.estimates(problem, H100, truth).items()]
        lines.append({"problem": problem, "times": times})
    path = tmp_path / "times.json"
    path.write_text("\n".join(map(json.dumps, lines)))
    fit_costs.main(["fit", str(path)])
    table = [row[5:-1].split(", ") for row in capsys.readouterr().out.splitlines()[2:]]
    fitted, data = {name: float(value) for name, value in table}, fit_costs.load(path)
    assert list(fitted) == list(truth)
    assert fitted["cluster_base"] == pytest.approx(1.5, rel=0.1)
    assert np.abs(fit_costs.errors(data, planner.costs)).max() > 0.3
    assert np.abs(fit_costs.errors(data, fitted)).max() < 0.05
    assert fit_costs.losses(data, fitted).max() < 0.02 < fit_costs.losses(data, planner.costs).max()


def test_the_portable_constants_fit_the_times_of_three_cells_on_an_h200():
    data = fit_costs.load(Path(__file__).with_name("portable_times.jsonl"))
    assert np.sqrt(np.mean(fit_costs.errors(data, planner.costs) ** 2)) < 0.1
    assert fit_costs.losses(data, planner.costs).max() < 0.08


def test_a_sweep_forces_and_times_each_plan(tmp_path):
    cases = [fit_costs.case(backward, "bfloat16", 3, 2, 16) for backward in (False, True)]
    path, forced = tmp_path / "times.json", []
    with ThreadPoolExecutor(1) as pool:
        fit_costs.sweep(path, cases, H100, forced.append, pool)
    data, expected = fit_costs.load(path), []
    for c, entry in zip(cases, data["problems"], strict=True):
        plans = list(planner.estimates(c.problem, H100, planner.costs))
        assert [(shape, tiles) for shape, tiles, _ in entry["times"]] == plans
        expected += [*({"only": plan} for plan in plans), None]
    assert forced == expected
    assert np.isfinite(fit_costs.errors(data, planner.costs)).all()
