"""Compiles every program, then checks and times them one at a time."""

import functools
import gc
import importlib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import jaxrnn
from benchmarks import contenders
from benchmarks.accuracy import NUMERICS, PEER_SLACK, failure, verdict, worst_error
from benchmarks.contenders import VARIANTS, Contender, NotApplicable
from benchmarks.timing import Program, profile, time_jax
from benchmarks.workloads import Masks, Tensors, Workload, draw

TORCH = ("cudnn", "torch")  # one peer, under its name on a GPU and on a CPU
_OUTSIDE_JAX = dict.fromkeys(TORCH, "torch_peer") | {"onnxruntime": "onnxruntime_peer"}

# For programs that are not timed: autotuning is most of the compile time on a GPU.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

Record = dict[str, Any]


@dataclass(frozen=True)
class Selection:
    workloads: list[Workload]
    dtypes: list[str]
    passes: list[str]
    variants: list[str]
    peers: list[str]
    budget: float
    compile_threads: int


def one_pass(
    workload: Workload, contender: Contender, dtype: str, train: bool
) -> Callable[[Tensors, Masks], Tensors]:
    """The timed function: y, and in training the gradients of x and of every weight."""

    def layer(inputs: Tensors, masks: Masks) -> Tensors:
        if not train:
            return Tensors(None, None, contender.forward(inputs.params, inputs.x, masks))
        y, pull_back = jax.vjp(lambda p, x: contender.forward(p, x, masks), inputs.params, inputs.x)
        d_params, dx = pull_back(inputs.y)
        return Tensors(d_params, dx, y)

    def step(inputs: Tensors, masks: Masks) -> Tensors:
        with jax.default_matmul_precision(NUMERICS[dtype].precision):
            return (jax.vmap(layer) if workload.members else layer)(inputs, masks)

    return step


@dataclass(frozen=True)
class Entry:
    """The programs behind one figure."""

    masks: frozenset[str]
    function: Callable[[Tensors, Masks], Tensors]
    arrange: Program
    step: Program
    error: Program


class Bench:
    """Everything that runs for one workload."""

    def __init__(self, workload: Workload, selection: Selection, pool: Executor) -> None:
        self.workload, self.selection, self.pool = workload, selection, pool
        self.draw = Program.start(pool, functools.partial(draw, workload), options=_UNTUNED)
        self.references: dict[frozenset[str], Program] = {}
        self.arrangers: dict[tuple[str, str], Program] = {}
        self._start_reference(contenders.masks_of(workload))
        # None stands for a peer outside JAX, which has nothing to compile.
        self.entries: dict[tuple[str, str, str], Entry | Exception | None] = {}
        names = selection.variants + selection.peers
        for key in itertools.product(selection.dtypes, selection.passes, names):
            try:
                self.entries[key] = None if key[2] in _OUTSIDE_JAX else self._start_entry(*key)
            except Exception as error:
                self.entries[key] = error

    def _start_reference(self, masks: frozenset[str]) -> Program:
        if masks not in self.references:
            plain = contenders.scan(self.workload, masks, unroll=1)
            step = one_pass(self.workload, plain, "highest", "train" in self.selection.passes)
            self.references[masks] = self._start_untimed(step, *self.draw.results)
        return self.references[masks]

    def _start_untimed(self, function: Callable[..., Any], *args: Any) -> Program:
        return Program.start(self.pool, function, *args, options=_UNTUNED)

    def _contender(self, name: str, dtype: str) -> Contender:
        if name in VARIANTS:
            return contenders.ours(self.workload, name)
        if name == "experimental":
            return contenders.experimental(self.workload, jnp.dtype(NUMERICS[dtype].dtype))
        return getattr(contenders, name)(self.workload)

    def _start_entry(self, dtype: str, pass_: str, name: str) -> Entry:
        contender, train = self._contender(name, dtype), pass_ == "train"
        inputs, masks = self.draw.results

        def arrange(inputs: Tensors) -> Tensors:
            to_layout = jax.vmap(contender.arrange) if self.workload.members else contender.arrange
            return jax.tree.map(lambda a: a.astype(NUMERICS[dtype].dtype), to_layout(inputs))

        def error(results: Tensors, reference: Tensors, inputs: Tensors) -> jax.Array:
            arranged, bring_back = jax.vjp(arrange, inputs)
            if train:
                return worst_error(bring_back(results)[0], reference)
            return worst_error(bring_back(arranged._replace(y=results.y))[0].y, reference.y)

        if (dtype, name) not in self.arrangers:
            self.arrangers[dtype, name] = self._start_untimed(arrange, inputs)
        arranger = self.arrangers[dtype, name]
        function = one_pass(self.workload, contender, dtype, train)
        step = Program.start(self.pool, function, arranger.results, masks)
        reference = self._start_reference(contender.masks)
        checker = self._start_untimed(error, step.results, reference.results, inputs)
        return Entry(contender.masks, function, arranger, step, checker)

    def _key(self, dtype: str, pass_: str, name: str) -> Record:
        return {"workload": self.workload.name, "dtype": dtype, "pass": pass_, "name": name}

    def measure(self) -> Iterator[Record]:
        """One record per entry. Whatever goes wrong in one is told in its record."""
        data = functools.cache(lambda: self.draw.compiled())
        reference = functools.cache(lambda masks: self.references[masks].compiled(*data()))
        for (dtype, pass_, name), entry in self.entries.items():
            try:
                if isinstance(entry, Exception):
                    raise entry
                inputs, masks = data()
                expected = reference(entry.masks if entry else contenders.masks_of(self.workload))
                if entry:
                    record = self._measure(entry, name, dtype, inputs, masks, expected)
                else:
                    train, budget = pass_ == "train", self.selection.budget
                    peer = importlib.import_module(f"benchmarks.{_OUTSIDE_JAX[name]}")
                    record = peer.measure(self.workload, dtype, train, inputs, expected, budget)
            except NotApplicable as reason:
                record = {"status": "n/a", "note": str(reason)}
            except Exception as error:
                record = failure(error)
            yield self._key(dtype, pass_, name) | record

    def _measure(
        self, entry: Entry, name: str, dtype: str, inputs: Tensors, masks: Masks, reference: Tensors
    ) -> Record:
        step, args = entry.step.compiled, (entry.arrange.compiled(inputs), masks)
        error = float(entry.error.compiled(step(*args), reference, inputs))
        record = verdict(error, NUMERICS[dtype].tolerance * (1 if name in VARIANTS else PEER_SLACK))
        record["ms"] = time_jax(step, *args, budget=self.selection.budget)
        record["peak_bytes"] = entry.step.peak_bytes
        record["compile_seconds"] = entry.step.compile_seconds
        if name in VARIANTS:
            try:
                record["kernel"] = _kernels(entry.function, *args)
            except Exception as problem:
                record["note"] = f"{record.get('note', '')} explain raised {problem!r}".strip()
        return record

    def profile(self) -> Iterator[Record]:
        """The kernels inside each of our calls."""
        data = functools.cache(lambda: self.draw.compiled())
        for (dtype, pass_, name), entry in self.entries.items():
            if name in VARIANTS and isinstance(entry, Entry):
                try:
                    inputs, masks = data()
                    args = (entry.arrange.compiled(inputs), masks)
                    record: Record = {"kernels": profile(entry.step.compiled, *args)}
                except Exception as error:
                    record = failure(error)
                yield self._key(dtype, pass_, name) | record


def _kernels(function: Callable[..., Any], *args: Any) -> str:
    records = jaxrnn.explain(function, *args)
    names = [r.kernel if r.implementation == "native" else "xla" for r in records]
    return "+".join(dict.fromkeys(map(str, names)))


def compile_all(selection: Selection) -> list[Bench]:
    """Returns when all compilation is over, so that none of it disturbs a timing."""
    print(f"Compiling on {selection.compile_threads} threads.", flush=True)
    start = time.perf_counter()
    with ThreadPoolExecutor(selection.compile_threads) as pool:
        benches = [Bench(workload, selection, pool) for workload in selection.workloads]
    print(f"Compiled in {time.perf_counter() - start:.0f} s.", flush=True)
    gc.collect()
    gc.freeze()  # or collections would walk all the traced programs, in the middle of a round
    return benches
