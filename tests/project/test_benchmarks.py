"""The benchmark itself: a figure may only come from a result that was right."""

import json

import pytest

from benchmarks import __main__ as cli
from benchmarks import contenders, report, timing, workloads

TINY = ["--workloads", "lstm:T=3,B=2,H=4", "--passes", "infer", "--dtypes", "float32"]


def run(tmp_path, *options):
    path = tmp_path / "results.json"
    code = cli.main([*options, "--budget", "0.001", "--json", str(path)])
    saved = json.loads(path.read_text())
    return code, saved, {record["name"]: record for record in saved["results"]}


def test_a_run_checks_times_and_draws(tmp_path, capsys):
    options = ["--workloads", "gru:T=3,B=2,I=5,H=4,D=2", "--passes", "train", "--dtypes", "highest"]
    variants = ["--variants", "native", "batch-first", "ragged"]
    code, saved, records = run(tmp_path, *options, *variants, "--peers", "scan", "flax")
    assert code == 0
    assert {record["status"] for record in records.values()} == {"ok"}
    assert records["native"]["kernel"] not in ("", "xla")
    (ratios,) = saved["summary"][0]["ratios"].values()
    assert ratios["scan"] == records["scan"]["ms"] / records["native"]["ms"]
    assert str(tmp_path) not in saved["command"]

    capsys.readouterr()
    cli.main(["report", str(tmp_path / "results.json"), "--chart", str(tmp_path / "chart.svg")])
    assert f"({ratios['scan']:.2f}×) |" in capsys.readouterr().out
    assert "jaxrnn against scan" in (tmp_path / "chart.svg").read_text()


def test_flax_runs_in_16_bits(tmp_path):
    _, _, records = run(tmp_path, *TINY, "--dtypes", "bfloat16", "--peers", "flax")
    assert records["flax"]["status"] == "ok"


def test_a_wrong_or_broken_peer_gets_no_ratio_and_stops_nothing(tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError("out of order")

    right = contenders.scan
    monkeypatch.setattr(contenders, "experimental", broken)
    monkeypatch.setattr(
        contenders, "flax", lambda w: contenders.Contender(lambda *a: -right(w).forward(*a))
    )
    code, saved, records = run(tmp_path, *TINY, "--peers", "experimental", "flax", "scan")
    assert code == 0
    assert [r["status"] for r in records.values()] == ["ok", "failed", "disagrees", "ok"]
    (ratios,) = saved["summary"][0]["ratios"].values()
    assert ratios["flax"] is None
    assert ratios["best"] == ratios["scan"]
    assert "out of order" in report.tables(saved)


def test_a_nan_of_ours_fails_the_run(tmp_path, monkeypatch):
    nan = contenders.Contender(lambda params, x, masks: x * float("nan"))
    monkeypatch.setattr(contenders, "ours", lambda *_: nan)
    code, _, records = run(tmp_path, *TINY, "--peers")
    assert (code, records["default"]["status"]) == (1, "disagrees")


def test_the_time_is_the_median_round(monkeypatch):
    clock, seconds = [0.0], iter([9, 5, 1, 3, 2, 4])

    def call():
        clock[0] += next(seconds)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    assert timing.time_calls(call, lambda _: None, budget=1) == 3000


def test_shapes_expand_into_workloads():
    found = workloads.parse("lstm:T=9,B=7/100,H=200,L=2")
    assert [(w.batch, w.inputs, w.layers) for w in found] == [(7, 200, 2), (100, 200, 2)]


@pytest.mark.parametrize(
    "text",
    ["fast", "lstm:T=1", "mgu:T=1,B=1,H=1", "gru:T=0,B=1,H=1", "gru:T=1,B=1,H=1,D=3", "gru:X=1"],
)
def test_a_bad_workload_is_named(text, capsys):
    with pytest.raises(SystemExit):
        cli.main(["--workloads", text])
    assert f"cannot read the workload {text!r}" in capsys.readouterr().err


def test_the_outlying_workloads_have_means_of_their_own():
    chosen = workloads.parse("lstm") + workloads.parse("outlying")
    results = [
        {"workload": w.name, "dtype": "float32", "pass": "train", "name": name, "status": "ok"}
        | {"ms": 1 if name == "default" else 2 if index < 10 else 3}
        for index, w in enumerate(chosen)
        for name in ("default", "scan")
    ]
    saved = {"variants": ["default"], "peers": ["scan"], "results": results}
    section = report.Section(saved | {"workloads": list(map(vars, chosen))}, "float32", "train")
    means = section.summary()["means"]
    assert (means["lstm"]["scan"], means["outlying"]["scan"]) == pytest.approx((2, 3))
    assert "Outlying, mean of 6" in section.times("simple")


@pytest.mark.skipif(timing.on_gpu(), reason="onnxruntime is a peer on a CPU")
@pytest.mark.parametrize("shape", ["lstm:T=3,B=2,I=5,H=4,L=2", "gru:T=3,B=2,I=5,H=4,D=2"])
def test_onnxruntime_computes_the_same_layer(shape, tmp_path):
    _, _, records = run(tmp_path, *TINY, "--workloads", shape, "--peers", "onnxruntime")
    assert records["onnxruntime"]["status"] == "ok"
