"""The benchmark of memory runs."""

from benchmarks import memory


def test_a_small_run(capsys, monkeypatch):
    for name, value in {"BATCH": 2, "HIDDEN": 16, "CHUNK": 2}.items():
        monkeypatch.setattr(memory, name, value)
    memory.main(["--steps", "4", "--rounds", "1"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1] for row in rows] == ["4", "4", "40"] * 2
    assert all(float(row[3].rstrip(" |")) >= 0 for row in rows)
