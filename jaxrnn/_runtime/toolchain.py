"""Where the compiler of GPU kernels is, and where its results are kept."""

import ctypes
import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

import jax

# CUDA's major version -> its NVRTC's folder in pip's package `nvidia`. JAX prefers the first.
_NVRTC_FOLDERS = {13: "cu13", 12: "cuda_nvrtc"}
_HIP, _HIPRTC = "libamdhip64.so.7", "libhiprtc.so.7"

_ADVICE = {
    "cuda": (
        'Run `pip install --upgrade "jax[cuda13]" nvidia-cuda-nvrtc`, or for a driver before 580 '
        'or a card before sm_75, `pip install --upgrade "jax[cuda12]" nvidia-cuda-nvrtc-cu12`. '
        "With a local toolkit, put the folder of its libnvrtc on LD_LIBRARY_PATH"
    ),
    "rocm": "Install the hipRTC of the ROCm that JAX uses, and set ROCM_PATH to where that ROCm is",
}


class Toolchain(NamedTuple):
    """As native/gpu/compile/images.h has it."""

    libraries: tuple[bytes, ...]
    advice: str
    cache: bytes


def _from_pip(package: str, file: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    paths = [Path(folder, file) for folder in (spec and spec.submodule_search_locations) or []]
    return [str(path) for path in paths if path.exists()]


def nvrtc_libraries(major: int) -> list[str]:
    """pip's and then the library path's, as JAX's plugin has it; then a toolkit's."""
    name = f"libnvrtc.so.{major}"
    toolkit = os.environ.get("CUDA_ROOT") or os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    return [
        *_from_pip("nvidia", f"{_NVRTC_FOLDERS[major]}/lib/{name}"),
        name,
        f"{toolkit}/lib64/{name}",
    ]


def _loaded_from(name: str) -> list[str]:
    """The folder of a library that this process has loaded, if it has."""
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return []
    return re.findall(rf" (/.*)/{re.escape(name)}", maps)[:1]


@functools.cache
def _installed(platform: str) -> list[str]:
    if platform == "rocm":
        system = f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/lib/{_HIPRTC}"
        return [*_from_pip("_rocm_sdk_core", f"lib/{_HIPRTC}"), _HIPRTC, system]
    plugins = [m for m in _NVRTC_FOLDERS if importlib.util.find_spec(f"jax_cuda{m}_plugin")]
    return [path for major in plugins[:1] or _NVRTC_FOLDERS for path in nvrtc_libraries(major)]


def libraries(platform: str) -> list[str]:
    """Where the compiler that belongs to JAX's plugin may be, best first."""
    # JAX's plugins look for ROCm in many places. Wherever they have found HIP, hipRTC is too.
    beside_hip = _loaded_from(_HIP) if platform == "rocm" else []
    return [*(f"{folder}/{_HIPRTC}" for folder in beside_hip), *_installed(platform)]


def cache_folder() -> str:
    """Empty if there is no home to keep it in."""
    if named := os.environ.get("JAXRNN_CACHE_DIR"):
        return os.path.abspath(os.path.expanduser(named))
    of_jax = str(jax.config.values["jax_compilation_cache_dir"] or "")
    if of_jax and "://" not in of_jax:
        return os.path.abspath(os.path.join(of_jax, "jaxrnn"))
    for home in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(home):
            return os.path.join(home, "jaxrnn")
    return ""


def current(platform: str, library: str | None = None, cache: str | None = None) -> Toolchain:
    """What the settings ask for now, but for a `library` or a `cache` that is given."""
    paths = [library] if library else libraries(platform)
    folder = cache_folder() if cache is None else cache
    return Toolchain(tuple(map(os.fsencode, paths)), _ADVICE[platform], os.fsencode(folder))
