"""The benchmark of `fuse`: a figure may only come from a loop that was fused, and right."""

import json

import pytest

import jaxrnn
from benchmarks import fused, no_product, unusual_values


def run(tmp_path, *options):
    path = tmp_path / "results.json"
    code = fused.main([*options, "--sizes", "9,4,24", "--budget", "0.001", "--json", str(path)])
    saved = json.loads(path.read_text())
    return code, saved, {record["name"]: record for record in saved["results"]}


def test_a_run_checks_and_times(tmp_path, capsys):
    code, saved, records = run(tmp_path, "--loops", "spiking", "--tracing", "7")
    assert code == 0
    assert set(records) == set(fused.CONTENDERS)
    assert records["fused"]["kernel"] == records["named"]["kernel"]
    assert f"{records['tuned']['ms'] / records['fused']['ms']:.2f}× |" in capsys.readouterr().out
    assert list(saved["tracing"]["spiking"]) == ["T 7"]


@pytest.mark.parametrize("status", ["not fused", "disagrees"])
def test_a_loop_left_or_wrong_gets_no_figure(status, tmp_path, monkeypatch, capsys):
    fuse = jaxrnn.fuse
    faults = {"not fused": lambda f: f, "disagrees": lambda f: lambda *a: 1.01 * fuse(f)(*a)}
    monkeypatch.setattr(jaxrnn, "fuse", faults[status])
    code, _, records = run(
        tmp_path, "--loops", "leaky", "--contenders", "plain", "fused", "--tracing"
    )
    assert (code, records["fused"]["status"]) == (1, status)
    assert "×" not in capsys.readouterr().out


def test_loops_with_no_product_are_checked_and_timed(capsys, monkeypatch):
    monkeypatch.setattr(no_product, "CASES", no_product.CASES[-3:])
    no_product.main(["--steps", "3", "--budget", "0.001"])
    assert "| 3 × 64 × 512" in capsys.readouterr().out
    monkeypatch.setattr(jaxrnn, "fuse", lambda f, **_: lambda *a: 1.01 * f(*a))
    with pytest.raises(SystemExit, match="differs"):
        no_product.main(["--steps", "3", "--budget", "0.001"])


def test_unusual_values_are_checked_and_timed(capsys, monkeypatch):
    options = ["--sizes", "4,8,4", "--steps", "3", "--budget", "0.001"]
    unusual_values.main(options)
    assert "| 4,8,4" in capsys.readouterr().out
    monkeypatch.setattr(jaxrnn, "fuse", lambda f, **_: lambda *a: 1.01 * f(*a))
    with pytest.raises(SystemExit, match="differs"):
        unusual_values.main(options)
