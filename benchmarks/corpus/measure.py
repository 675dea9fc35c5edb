"""Compiles and times one pass of one loop, as written and fused."""

import contextlib
import dataclasses
import functools
import math
import re
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

import jaxrnn
from benchmarks.accuracy import failure
from benchmarks.corpus import dense, matrices, others, rows, sweep, traps
from benchmarks.corpus.parts import Case, Draw, Size, Table, Tree
from benchmarks.report import Record

TABLES = ("rows", "matrices", "dense", "others", "traps", "sweep")
_FEWEST_CALLS = 3
_LONG_CALL = 0.5  # seconds; a call that takes longer is made only once


@functools.cache
def table(name: str, size: Size, seed: int) -> Table:
    if name == "sweep":
        return sweep.table(size, seed)
    modules = {"rows": rows, "matrices": matrices, "dense": dense, "others": others, "traps": traps}
    return modules[name].TABLE


def _floats(tree: Tree) -> list[Tree]:
    return [a for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.floating)]


class Job(NamedTuple):
    """One row of the benchmark."""

    table: str
    loop: str
    size: Size
    seed: int
    training: bool
    implementation: Literal["native"] | None

    @property
    def case(self) -> Case:
        return table(self.table, self.size, self.seed)[self.loop]

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with jax.enable_x64(self.case.float64), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fuse")  # the row says which loops were left
            yield

    def programs(self) -> tuple[Callable[..., Tree], Callable[..., Tree], Tree, int]:
        """The pass as written and fused, its arguments' shapes, and the loop's own bytes.

        Both take the loop's arguments, and the cotangents of its float results.
        """
        made = []

        def arguments() -> Tree:
            made.append(self.case.make(self.size, Draw(shapes_only=True)))
            return made[0][1]

        shapes, fn = jax.eval_shape(arguments), made[0][0]

        def mapped(fn: Callable[..., Tree]) -> Callable[..., Tree]:
            return jax.vmap(fn, self.case.in_axes) if self.case.in_axes else fn

        def program(fn: Callable[..., Tree]) -> Callable[..., Tree]:
            def run(args: Tree, cotangents: Tree) -> Tree:
                if not self.training:
                    return mapped(fn)(*args)
                results, pull_back = jax.vjp(lambda p: _floats(mapped(fn)(p, *args[1:])), args[0])
                return results, pull_back(cotangents)

            return run

        results = jax.eval_shape(mapped(fn), *shapes)
        own = sum(a.size * a.dtype.itemsize for a in jax.tree.leaves((shapes, results)))
        fused = jaxrnn.fuse(fn, implementation=self.implementation)
        return program(fn), program(fused), (shapes, _floats(results) * self.training), own


@dataclasses.dataclass
class Built:
    """A job's programs: the plain one, and the fused one if that is different."""

    job: Job
    record: Record
    programs: list[Any] = dataclasses.field(default_factory=list)  # compiled, or serialised
    cotangents: Tree = ()  # their shapes

    def loaded(self) -> "Built":
        load = functools.partial(
            serialize_executable.deserialize_and_load, execution_devices=jax.devices()[:1]
        )
        programs = [load(*p) if isinstance(p, tuple) else p for p in self.programs]
        return dataclasses.replace(self, programs=programs)


def _text(lowered: jax.stages.Lowered) -> str:
    """Without the numbers that JAX appends to tell functions of one name apart."""
    return re.sub(r"(@\w+?)_\d+\b", r"\1", lowered.as_text())


def build(job: Job, changed_only: bool = False) -> Built:
    """Compiles from shapes alone, and reads the scratch memory."""
    try:
        return _build(job, changed_only)
    except Exception as error:
        return Built(job, failure(error))


def build_and_serialise(job: Job, changed_only: bool = False) -> Built:
    built = build(job, changed_only)
    built.programs = list(map(serialize_executable.serialize, built.programs))
    return built


def _build(job: Job, changed_only: bool) -> Built:
    with job.settings():
        plain, fused, shapes, own = job.programs()
        lowered = [jax.jit(program).lower(*shapes) for program in (plain, fused)]
        records = [r for r in jaxrnn.explain(fused, *shapes) if r.op != "matmul"]
        same = _text(lowered[0]) == _text(lowered[1])
        if same and changed_only:
            return Built(job, {"same": True, "status": "ok"})
        programs: list[Any] = [program.compile() for program in lowered[: 1 if same else 2]]
    scratch = [program.memory_analysis().temp_size_in_bytes for program in programs]
    record = {
        "kernels": list(dict.fromkeys(r.kernel for r in records)),
        "reasons": [r.reason for r in records if r.implementation != "native"],
        "same": same,
        "own_bytes": own,
        "plain_bytes": scratch[0],
        "fused_bytes": scratch[-1],
    }
    return Built(job, record, programs, [(c.shape, c.dtype) for c in shapes[1]])


def error(actual: Tree, expected: Tree) -> float:
    """The worst relative norm among the float results, where the expected ones are finite."""

    def of_leaf(a: jax.Array, e: jax.Array) -> float:
        every = max(1, a.size // 10**6) | 1  # a sample of a large array is enough
        x, y = (np.asarray(v).ravel()[::every].astype(np.float64) for v in (a, e))
        x, y = x[np.isfinite(y)], y[np.isfinite(y)]
        return float(np.linalg.norm(x - y) / (np.linalg.norm(y) or 1))

    with np.errstate(all="ignore"):
        errors = list(map(of_leaf, _floats(actual), _floats(expected)))
    return float(np.nan_to_num(np.max(errors, initial=0), nan=1e30))


def run(built: Built, budget: float) -> Record:
    """The least time of each program, which take turns for `budget` seconds, and the error."""
    job, draw = built.job, Draw()
    with job.settings():
        arguments = job.case.make(job.size, draw)[1]
        cotangents = [draw.normal(*shape).astype(dtype) for shape, dtype in built.cotangents]
        args = jax.block_until_ready(jax.device_put((arguments, cotangents)))
        programs = built.loaded().programs
        least = [math.inf] * len(programs)

        def call(k: int) -> Tree:
            start = time.perf_counter()
            results = jax.block_until_ready(programs[k](*args))
            least[k] = min(least[k], time.perf_counter() - start)
            return results

        wrong = error(call(1), call(0)) if len(programs) == 2 else 0
        calls, end = 0, time.perf_counter() + budget
        while calls < _FEWEST_CALLS or time.perf_counter() < end:
            calls += 1
            for k in range(len(programs)):
                # The first call of our kernels may have had to compile them.
                if not _LONG_CALL < least[k] < math.inf or (k, calls) == (1, 1):
                    call(k)
    return {"plain_ms": 1e3 * least[0], "fused_ms": 1e3 * least[-1], "error": wrong}
