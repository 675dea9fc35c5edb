"""Loads the extension modules, registers their FFI targets, and keeps the reason when one fails."""

import atexit
import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
import warnings
from types import ModuleType
from typing import Any, NamedTuple

import jax

from jaxrnn._runtime import toolchain

# A platform as lowering rules spell it -> as `register_ffi_target` does.
PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}
GPU_PLATFORMS = ("cuda", "rocm")

modules: dict[str, ModuleType] = {}  # "plan", and each platform whose kernels were loaded
_failures: dict[str, str] = {}
_warned: set[str] = set()
_HOW_TO_BUILD = "Run `pip install --force-reinstall --no-deps .` in jaxrnn's source folder"


def _not_built(name: str) -> str:
    folders = ", ".join(sys.modules["jaxrnn"].__path__)
    return f"jaxrnn._{name} was not built for this Python (looked in {folders}). {_HOW_TO_BUILD}"


def _load() -> None:
    package = sys.modules["jaxrnn"]
    if importlib.util.find_spec("jaxrnn._plan") is None:
        # A source checkout shadows the installed copy: borrow that copy's extension modules.
        package.__path__ = pkgutil.extend_path(package.__path__, "jaxrnn")
    for name in ("plan", *PLATFORMS):
        try:
            module = importlib.import_module(f"jaxrnn._{name}")
        except ModuleNotFoundError:
            _failures[name] = _not_built(name)
        except ImportError as error:
            _failures[name] = f"jaxrnn._{name} failed to load ({error}). {_HOW_TO_BUILD}"
        else:
            modules[name] = module
            if name in PLATFORMS:
                for target, handler in module.targets().items():
                    jax.ffi.register_ffi_target(target, handler, platform=PLATFORMS[name])


def _gpu_modules() -> dict[str, ModuleType]:
    return {name: modules[name] for name in GPU_PLATFORMS if name in modules}


def _update_toolchains() -> None:
    for platform, module in _gpu_modules().items():
        module.use_toolchain(toolchain.current(platform))


def _on_jax_event(event: str, *_: object, **__: object) -> None:
    # Settings may change after import, and an exported program meets none of our lowering rules.
    if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
        _update_toolchains()


def _finish_prefetching(importer: int) -> None:
    if os.getpid() == importer:  # a fork has none of the threads
        for module in _gpu_modules().values():
            module.finish_prefetching()


class Compiled(NamedTuple):
    image: bytes  # a cubin, or AMD's code object
    log: str
    cached: bool  # if so, the log is empty


def compile_source(
    source: str,
    architecture: str,
    *,
    library: str | None = None,
    cache: str | None = None,
    headers: dict[str, str] | None = None,
) -> Compiled:
    """Compiles as a handler would, with no card. `cache=""` is none; `headers` replace ours."""
    platform = "rocm" if architecture.startswith("gfx") else "cuda"
    tools = toolchain.current(platform, library, cache)
    return Compiled(*modules[platform].compile(tools, source, architecture, headers or {}))


def default_device() -> jax.Device:
    """The device on which JAX runs a computation that names none."""
    chosen = jax.config.values["jax_default_device"]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def platform_of(device: jax.Device) -> str:
    """A device's platform as lowering rules spell it: "cuda" or "rocm" where JAX says "gpu"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


@functools.cache
def _describe(platform: str, ordinal: int) -> dict[str, Any]:
    _update_toolchains()
    return dict(modules[platform].device(ordinal))


def device(platform: str) -> dict[str, Any] | None:
    """The limits of the default GPU; None on a CPU, or when lowering for an absent platform."""
    if platform == "cpu":
        return None
    chosen = default_device()
    if platform_of(chosen) != platform:
        try:
            chosen = jax.local_devices(backend=platform)[0]
        except RuntimeError:
            return None
    return _describe(platform, chosen.local_hardware_id)


def why_unavailable(platform: str) -> str | None:
    """Why no kernel can run on `platform`, with the fix; None if they can."""
    if platform not in PLATFORMS:
        return f"jaxrnn has no kernels for the platform {platform}"
    if failure := _failures.get(platform) or _failures.get("plan"):
        return failure
    try:
        device(platform)
    except RuntimeError as error:
        return f"jaxrnn._{platform} cannot use this device: {error}"
    return None


def warn_if_unavailable(platform: str) -> None:
    """Warns, once per platform, where a better installation would have had kernels."""
    if platform in PLATFORMS and platform not in _warned and (why := why_unavailable(platform)):
        _warned.add(platform)
        warnings.warn(
            f"jaxrnn is running on {platform} without its kernels, which is much slower: {why}. "
            'To choose plain JAX operations and silence this, pass implementation="xla".',
            RuntimeWarning,
            stacklevel=2,
        )


_load()
_update_toolchains()
jax.monitoring.register_event_duration_secs_listener(_on_jax_event)
atexit.register(_finish_prefetching, os.getpid())
