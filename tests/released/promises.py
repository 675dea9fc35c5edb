"""Holds the code to the files in `version_1/`."""

import json

import numpy as np
from helpers import assert_close, tolerance
from released import interface, programs
from released.programs import FIXTURES

INTERFACE = json.loads((FIXTURES / "interface.json").read_text())


def assert_as_released(name, results):
    actual = programs.by_path(name, results)
    with np.load(FIXTURES / "results.npz") as stored:
        expected = {path: stored[path] for path in stored if path.startswith(f"{name}[")}
    assert {p: a.dtype for p, a in actual.items()} == {p: a.dtype for p, a in expected.items()}
    assert_close(actual, expected, tolerance("float32", "highest"))


def assert_same_interface(module):
    """Names and parameters stay, and new parameters are optional."""
    today = interface.describe(module)
    for name, old in INTERFACE[module].items():
        assert name in today
        placed = [p for p in old if p.startswith("POSITIONAL")]
        assert today[name][: len(placed)] == placed, name
        assert set(old) <= set(today[name]), name
        assert all("=" in p or "VAR_" in p for p in set(today[name]) - set(old)), name
