"""The benchmark of `sequence_expand` runs, and its two contenders agree."""

import json

from benchmarks import sequence_expand


def test_a_small_run(tmp_path):
    path = tmp_path / "results.json"
    options = ["--cases", "skew", "--shrink", "256", "--budget", "0.001", "--json", str(path)]
    assert sequence_expand.main(options) == 0
    results = json.loads(path.read_text())["results"]
    assert [(r["pass"], r["equal"]) for r in results] == [("forward", True), ("gradient", True)]
    assert all(r["jaxrnn ms"] > 0 and r["of copy"] > 0 for r in results)
