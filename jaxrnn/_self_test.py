"""What `python -m jaxrnn` does."""

import argparse
import contextlib
import functools
import glob
import importlib.metadata
import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxrnn
from jaxrnn import _self_timing
from jaxrnn._core.types import PyTree
from jaxrnn._runtime import native, toolchain

# The bound on the relative error by type; "tf32" is float32 at a GPU's default precision.
_BOUNDS = {"float64": 1e-12, "float32": 1e-5, "tf32": 1e-3, "float16": 1.5e-3, "bfloat16": 1e-2}


class _Check(NamedTuple):
    name: str
    function: Callable[..., PyTree]  # of the arguments, and `implementation`
    arguments: tuple[PyTree, ...]
    bound: float


def _random(shapes: PyTree, scale: float = 1.0) -> PyTree:
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda s: rng.uniform(-scale, scale, s.shape).astype(s.dtype), shapes)


def _layer_check(
    layer: str, kind: str, hidden: int, peephole: bool = False, batch: int = 5, **options: str
) -> _Check:
    dtype = "float32" if kind == "tf32" else kind
    init = functools.partial(getattr(jaxrnn, f"init_{layer}"), bidirectional=True, dtype=dtype)
    extra = {"peephole": True} if peephole else {}
    shapes = jax.eval_shape(lambda: init(jax.random.key(0), 13, hidden, **extra))
    function = functools.partial(
        getattr(jaxrnn, layer),
        lengths=np.resize([7, 3, 0, 5, 7], batch),
        resets=np.arange(batch * 7).reshape(batch, 7) % 6 == 2,
        precision="highest" if kind == "float32" else "default",
        **options,
    )
    x = _random(jax.ShapeDtypeStruct((batch, 7, 13), dtype))
    name = " ".join([layer, *extra, *options.values(), kind, f"H={hidden}"])
    return _Check(name, function, (_random(shapes, hidden**-0.5), x), _BOUNDS[kind])


def _checks(on_gpu: bool) -> Iterator[_Check]:
    """Every cell and every type, and on a GPU a hidden size for each kernel."""
    yield _layer_check("lstm", "float32", 24)
    yield _layer_check("lstm", "float64", 24, peephole=True)
    yield _layer_check("gru", "bfloat16", 24)
    yield _layer_check("rnn", "float16", 24, activation="tanh")
    yield _layer_check("rnn", "float32", 24, activation="relu")
    for hidden in (100, 200, 520) if on_gpu else ():
        yield _layer_check("lstm", "bfloat16", hidden)
        yield _layer_check("gru", "tf32", hidden)
    if on_gpu:  # wide batches, and weights past the chip, have kernels of their own
        yield _layer_check("lstm", "tf32", 530, batch=150)
        yield _layer_check("lstm", "bfloat16", 32, batch=4096)
        yield _layer_check("rnn", "bfloat16", 2104, activation="tanh")
    expand = functools.partial(jaxrnn.sequence_expand, repeats=[2, 0, 3], offsets=[0, 2, 3, 7])
    rows = _random(jax.ShapeDtypeStruct((7, 33), "float32"))
    yield _Check("sequence_expand float32", expand, (rows,), _BOUNDS["float32"])


def _devices() -> list[jax.Device]:
    """The default device, and then the CPU."""
    devices = [native.default_device()]
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
        devices.append(jax.local_devices(backend="cpu")[0])
    return devices


def _measure(check: _Check) -> tuple[str, float]:
    """The kernels, and their worst relative error in any result or gradient against float64."""

    def with_gradients(implementation: str, arguments: PyTree, cotangents: PyTree) -> PyTree:
        function = functools.partial(check.function, implementation=implementation)
        results, pull = jax.vjp(function, *arguments)
        return results, pull(cotangents)

    def widen(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: np.asarray(a).astype(np.float64), tree)

    ours, reference = (functools.partial(with_gradients, name) for name in ("native", "xla"))
    inputs = (check.arguments, _random(jax.eval_shape(check.function, *check.arguments)))
    kernels = dict.fromkeys(record.kernel for record in jaxrnn.explain(ours, *inputs))
    actual = widen(jax.jit(ours)(*inputs))
    with jax.default_device(_devices()[-1]):  # a CPU compiles a scan several times as fast
        expected = widen(jax.jit(reference)(*widen(inputs)))
    errors = jax.tree.map(lambda a, e: np.linalg.norm(a - e) / np.linalg.norm(e), actual, expected)
    return ", ".join(kernels), float(np.max(jax.tree.leaves(errors)))


def _passes(check: _Check) -> bool:
    try:
        kernels, error = _measure(check)
    except (RuntimeError, ValueError) as failure:
        print(f"  FAILED  {check.name}: {failure}", flush=True)
        return False
    good = error <= check.bound
    verdict = "ok" if good else "FAILED"
    figures = f"error {error:.0e}, bound {check.bound:g}"
    print(f"  {verdict:6}  {check.name:27} {figures} ({kernels})", flush=True)
    return good


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{package} (not installed)"


def _compiler(name: str, needed: bool) -> str:
    if name not in native.modules:
        return "none"
    try:
        return str(native.modules[name].compiler(toolchain.current(name)))
    except RuntimeError as error:
        return str(error) if needed else "none"


def _describe(devices: dict[str, jax.Device]) -> None:
    print(
        *map(_version, ("jaxrnn", "jax", "jaxlib")), f"Python {platform.python_version()}", sep=", "
    )
    print(f"Package: {Path(__file__).parent}")
    print("Back ends:")
    for name in native.PLATFORMS:
        module = native.modules.get(name)
        detail = f" ({module.instruction_set()})" if module and name == "cpu" else ""
        print(f"  {name}: {f'{module.__file__}{detail}' if module else 'none'}")
    print("Devices:")
    for name, device in devices.items():
        print(f"  {name}: {jax.local_device_count(device.platform)} x {device.device_kind}")
    print("Compiler of GPU kernels:")
    gpus = [name for name in native.GPU_PLATFORMS if name in devices]
    for name in gpus or native.GPU_PLATFORMS:
        print(f"  {name}: {_compiler(name, needed=name in devices)}")
    folder = toolchain.cache_folder()
    count = len(glob.glob("*.kernel", root_dir=folder))
    print(f"Kernel cache: {f'{folder} ({count} entries)' if folder else 'none'}")


def main() -> int:
    """Returns the exit status: 0 if there were kernels to check, and all were right."""
    argparse.ArgumentParser(
        prog="python -m jaxrnn",
        description="Describes this installation, checks each kernel against float64, and on a "
        "GPU times three layers against the scan.",
    ).parse_args()
    devices = {native.platform_of(device): device for device in _devices()}
    _describe(devices)

    verdicts: list[bool] = []
    for name, device in devices.items():
        if why := native.why_unavailable(name):
            print(f"No kernels on {name}: {why}.")
            continue
        print(f"Kernels on {name}, forward and backward:")
        with jax.default_device(device), jax.enable_x64(True):
            verdicts += map(_passes, _checks(on_gpu=name != "cpu"))
    print(f"{sum(verdicts)} of {len(verdicts)} checks passed.")
    if not (verdicts and all(verdicts)):
        return 1
    name = native.platform_of(native.default_device())
    if name in native.GPU_PLATFORMS and not native.why_unavailable(name):
        figures = native.device(name) or {}
        print("The planner's card:", ", ".join(f"{key} {figures[key]}" for key in figures))
        print("Kernels against the scan:")
        for workload in _self_timing.WORKLOADS:
            print(_self_timing.report(workload), flush=True)
    return 0
