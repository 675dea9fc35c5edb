"""Holds the programs and the kernel sources of many loops to stored hashes.

A change that keeps both gives every kernel the same work as before, so it needs no GPU to check.
The loops of replay_cases.py are lowered, never compiled, and each custom call in the result gives
one line of a stored file. If a line is meant to move, say why in the commit, and run

    pytest tests/replay --rewrite-hashes

Add `-k programs` or `-k sources` to rewrite only those. To see what has moved, pass
`--keep-sources FOLDER` before and after the change, and compare the folders: a kernel's source
spells out its program.

Versions of JAX differentiate some operations differently, so each needs its own folder of hashes.
The repository keeps that of the oldest version, which CI pins. With another, write the hashes
before a change and compare after it.
"""

import collections
import difflib
import functools
import hashlib
from pathlib import Path

import jax
import numpy as np
import pytest
from cards import CARDS
from helpers import BACKWARD, FORWARD
from replay_cases import GROUPS

from jaxrnn._runtime import native

HASHES = Path(__file__).parent / f"jax-{jax.__version__}"
DTYPES = ("float16", "bfloat16", "float32", "float64")  # as in native/plan/problem.h
planner = native.modules["plan"]


def _custom_calls(operation):
    if operation.name == "stablehlo.custom_call":
        yield operation
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _custom_calls(inner.operation)


def _problems(lowered):
    """Each pass that a lowered function calls: its name, and its problem for the planner."""
    for call in _custom_calls(lowered.compiler_ir().operation):
        if (target := call.attributes["call_target_name"].value) in (FORWARD, BACKWARD):
            attributes = call.attributes["mhlo.backend_config"]
            words, fields = (np.array(attributes[name]).tolist() for name in ("program", "problem"))
            dtype, exact, *sizes = fields
            problem = dict(zip(("groups", "batch", "steps", "hidden"), sizes, strict=False))
            problem |= {"program": words, "dtype": DTYPES[dtype], "exact": bool(exact)}
            yield target.removeprefix("jaxrnn_"), problem


@functools.cache
def _lowered(group):
    """A group's problems by title."""
    found = {}
    with jax.default_device(jax.devices("cpu")[0]):
        for name, function, arguments in GROUPS[group]():
            lowered = jax.jit(function).lower(*arguments)
            # Sorted, since the order of independent loops means nothing.
            passes = sorted(_problems(lowered), key=lambda p: (p[0], p[1]["program"]))
            assert passes, f"{name} calls no kernel"
            found |= {f"{name} {i} {side}": problem for i, (side, problem) in enumerate(passes)}
    return found


def _hash(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _program_line(problem):
    counts = collections.Counter(planner.work(problem, None)["operations"])
    sizes = "G={groups} B={batch} T={steps} H={hidden}".format(**problem)
    operations = " ".join(f"{name}={count}" for name, count in sorted(counts.items()))
    words = problem["program"]
    return f"{_hash(words)} {problem['dtype']} {sizes} words={len(words)} {operations}"


def _sources(problem):
    """Of every kernel that could take the problem on an H100."""
    return planner.sources(problem, CARDS["h100"])


def _source_line(problem):
    sources = _sources(problem)
    lines = max(source.count("\n") for source in sources.values())
    return f"{_hash(sorted(sources.items()))} kernels={len(sources)} lines={lines}"


def _keep_sources(folder, problems):
    folder.mkdir(parents=True, exist_ok=True)
    for title, problem in problems.items():
        (folder / f"{title.replace(' ', '-')}.cu").write_text([*_sources(problem).values()][-1])


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(
    ("kind", "describe"),
    [("programs", _program_line), ("sources", _source_line)],
    ids=["programs", "sources"],
)
def test_nothing_has_moved(kind, describe, group, pytestconfig):
    if pytestconfig.getoption("rewrite_hashes"):
        HASHES.mkdir(exist_ok=True)
    elif not HASHES.exists():
        pytest.skip(f"no hashes are stored for {HASHES.name}")
    problems, path = _lowered(group), HASHES / f"{group}.{kind}.txt"
    lines = [f"{title}: {describe(p)}\n" for title, p in problems.items()]
    if folder := pytestconfig.getoption("keep_sources"):
        _keep_sources(Path(folder, group), problems)
    if pytestconfig.getoption("rewrite_hashes"):
        path.write_text("".join(lines))
    stored = path.read_text().splitlines(keepends=True)
    if moved := "".join(difflib.unified_diff(stored, lines, "stored", "now", n=0)):
        pytest.fail(f"{path.name}; if this is meant, pass --rewrite-hashes\n{moved}", pytrace=False)
