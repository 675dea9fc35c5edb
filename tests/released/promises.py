"""Holds the code to the files that each format version wrote."""

import json
from pathlib import Path

import numpy as np
from helpers import assert_close, tolerance
from released import interface, programs

FOLDERS = sorted(Path(__file__).parent.glob("version_*"))
INTERFACES = [json.loads((folder / "interface.json").read_text()) for folder in FOLDERS]


def assert_as_released(name, results, fixtures=programs.FIXTURES):
    actual = programs.by_path(name, results)
    with np.load(fixtures / "results.npz") as stored:
        expected = {path: stored[path] for path in stored if path.startswith(f"{name}[")}
    assert {p: a.dtype for p, a in actual.items()} == {p: a.dtype for p, a in expected.items()}
    assert_close(actual, expected, tolerance("float32", "highest"))


def assert_same_interface(module):
    """Every version's names and parameters stay, and new parameters are optional."""
    today = interface.describe(module)
    for name, old in (item for released in INTERFACES for item in released[module].items()):
        assert name in today
        placed = [p for p in old if p.startswith("POSITIONAL")]
        # A parameter that had no default may have gained one.
        today[name] = [
            p.partition("=")[0] if p.partition("=")[0] in old else p for p in today[name]
        ]
        assert today[name][: len(placed)] == placed, name
        # An NNX stack's **options are spelled out, and `old` already lists each of them.
        spelled_out = {"VAR_KEYWORD"} if "KEYWORD_ONLY rngs" in old else set()
        assert set(old) - spelled_out <= set(today[name]), name
        assert all("=" in p or "VAR_" in p for p in set(today[name]) - set(old)), name
