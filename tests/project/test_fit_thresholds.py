"""The script that times each threshold's choices."""

import pytest

from benchmarks import fit_thresholds, timing
from jaxrnn._core import tuning


def test_only_a_threshold_that_changes_the_program_is_timed(monkeypatch, capsys):
    monkeypatch.setattr(timing, "default_budget", lambda: 0.001)
    monkeypatch.setattr(tuning, "CHUNK_MOST_STEPS", 512)
    monkeypatch.setattr(tuning, "UNCHUNKED_BYTES", 0)
    fit_thresholds.main(["CHUNK_MOST_STEPS", "TYPICAL_SIZE", "--workloads", "gru:T=1024,B=1,H=8"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == [
        f"CHUNK_MOST_STEPS = {n}" for n in (256, 1024)
    ]
    assert all("infer: time" in line for line in lines)
    assert tuning.CHUNK_MOST_STEPS == 512


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit):
        fit_thresholds.main(["RATES"])
    assert "RATES is not one of HALF_POSITIONS" in capsys.readouterr().err
