"""Decides which GPU back end to build, for which architectures, and with which compiler.

The build requirements, CMake and the set-up script all ask here, so they cannot disagree. It needs
only the standard library. Run it with one of:

    choice  prints the back end and its architectures
    cmake   prints back end|architectures|compiler|library folder
    jax     prints the requirement for the JAX that suits this machine
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

NVCC_REQUIREMENT = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.*"
OLDEST_NVCC = (12, 4)
OLDEST_DRIVER_FOR_CUDA_13 = 580
# For a CUDA build on a machine without the card, as in a container image.
USUAL_CUDA_ARCHS = ["80", "90"]


class CannotBuild(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(f"jaxrnn: {problem} To build without GPU kernels, set JAXRNN_GPU=none.")


class Choice(NamedTuple):
    backend: str  # cuda, rocm or none
    archs: list[str]


def _output(*command: str | Path) -> str:
    """What a program prints; nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def _programs(name: str, variable: str, usual_home: str) -> list[str]:
    homes = [os.environ.get(variable), usual_home]
    first, last = (home and shutil.which(name, path=f"{home}/bin") for home in homes)
    return [path for path in (first, shutil.which(name), last) if path]


def _ask_nvidia_driver(field: str) -> list[str]:
    answer = _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    return re.findall(r"^\d+\.\d+", answer, re.MULTILINE)


def driver_cuda_version() -> int:
    """The newest major version of CUDA that the NVIDIA driver runs; 13 without a driver."""
    majors = [int(version.split(".")[0]) for version in _ask_nvidia_driver("driver_version")]
    return 12 if majors and majors[0] < OLDEST_DRIVER_FOR_CUDA_13 else 13


def present_archs(backend: str) -> list[str]:
    if backend == "cuda":
        found = [version.replace(".", "") for version in _ask_nvidia_driver("compute_cap")]
    else:
        agents = _programs("rocm_agent_enumerator", "ROCM_PATH", "/opt/rocm")[:1]
        found = [a for path in agents for a in re.findall(r"gfx(?!000)\w+", _output(path))]
    return list(dict.fromkeys(found))


def _wanted_archs() -> dict[str, list[str]]:
    wanted: dict[str, list[str]] = {}
    for word in re.findall(r"[^,;\s]+", os.environ.get("JAXRNN_GPU_ARCHS", "").lower()):
        if cuda := re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)a?", word):
            wanted.setdefault("cuda", []).append(cuda[1] + cuda[2])
        elif re.fullmatch(r"gfx[0-9a-f]{3,4}(:\w+[+-])*", word):
            wanted.setdefault("rocm", []).append(word)
        else:
            raise CannotBuild(
                f"JAXRNN_GPU_ARCHS holds {word!r}, which is no GPU architecture. Give a list such "
                "as 80,90 for NVIDIA or gfx90a,gfx942 for AMD."
            )
    return {backend: list(dict.fromkeys(archs)) for backend, archs in wanted.items()}


def choose() -> Choice:
    """Reads JAXRNN_GPU and JAXRNN_GPU_ARCHS, and looks at the machine for what they leave open."""
    backend = os.environ.get("JAXRNN_GPU", "").strip().lower() or "auto"
    if backend not in ("auto", "cuda", "rocm", "none"):
        raise CannotBuild(f"JAXRNN_GPU is {backend!r}, but must be auto, cuda, rocm or none.")
    if backend == "none":
        return Choice("none", [])
    wanted = _wanted_archs()
    if backend == "auto":
        candidates = list(wanted) or [b for b in ("cuda", "rocm") if present_archs(b)]
        if not candidates:
            return Choice("none", [])
        backend = candidates[0]
    if others := [arch for b, archs in wanted.items() if b != backend for arch in archs]:
        raise CannotBuild(
            f"JAXRNN_GPU_ARCHS holds {', '.join(others)}, but this is a {backend} build. One build "
            "serves one vendor: change JAXRNN_GPU or JAXRNN_GPU_ARCHS."
        )
    archs = wanted.get(backend) or present_archs(backend)
    if not archs and backend == "rocm":
        raise CannotBuild(
            "JAXRNN_GPU is rocm, but rocm_agent_enumerator finds no AMD GPU here. Name the card "
            "to build for, as in JAXRNN_GPU_ARCHS=gfx90a."
        )
    return Choice(backend, archs or USUAL_CUDA_ARCHS)


def _objection(nvcc: str | Path, archs: list[str]) -> str | None:
    """Why this compiler will not do."""
    release = re.search(r"release (\d+)\.(\d+)", _output(nvcc, "--version"))
    if not release:
        return f"{nvcc} does not run"
    version = int(release[1]), int(release[2])
    if version < OLDEST_NVCC:
        return f"{nvcc} is {release[0]}, older than {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]}"
    if version[0] > driver_cuda_version():
        return f"{nvcc} is {release[0]}, too new for this NVIDIA driver"
    known = re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))
    if unknown := [arch for arch in archs if arch not in known]:
        return f"{nvcc} cannot compile for {', '.join(unknown)}, only for {', '.join(known)}"
    return None


def installed_nvcc(archs: list[str]) -> str | None:
    """This machine's nvcc if it will do, or None to take the one from PyPI."""
    if named := os.environ.get("CUDACXX"):
        if objection := _objection(named, archs):
            raise CannotBuild(f"CUDACXX names the compiler, but {objection}. Change or unset it.")
        return named
    found = {n: _objection(n, archs) for n in _programs("nvcc", "CUDA_HOME", "/usr/local/cuda")}
    if usable := [nvcc for nvcc, objection in found.items() if not objection]:
        return usable[0]
    if driver_cuda_version() < 13:
        raise CannotBuild(
            f"{'; '.join(filter(None, found.values())) or 'there is no nvcc here'}, and the one on "
            f"PyPI needs NVIDIA driver {OLDEST_DRIVER_FOR_CUDA_13} or later. Update the driver, or "
            f"install a CUDA 12 toolkit ({OLDEST_NVCC[0]}.{OLDEST_NVCC[1]} or later) and put its "
            "nvcc on PATH."
        )
    return None


def _pypi_toolkit(archs: list[str]) -> Path:
    spec = find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or []:
        toolkit = Path(folder, "cu13")
        if (toolkit / "bin/nvcc").exists():
            if objection := _objection(toolkit / "bin/nvcc", archs):
                raise CannotBuild(f"{objection}. Set CUDACXX to an nvcc that can.")
            return toolkit
    raise CannotBuild(
        "there is no usable nvcc. An isolated build fetches one by itself; otherwise run "
        f"pip install '{NVCC_REQUIREMENT}', or set CUDACXX to the nvcc of a CUDA toolkit."
    )


def compiler(choice: Choice) -> tuple[str, str]:
    """The GPU compiler, and the folder of its libraries if it cannot find them by itself."""
    if choice.backend == "cuda":
        if nvcc := installed_nvcc(choice.archs):
            return nvcc, ""
        toolkit = _pypi_toolkit(choice.archs)
        return str(toolkit / "bin/nvcc"), str(toolkit / "lib")
    if choice.backend == "rocm":
        if named := os.environ.get("HIPCXX"):
            return named, ""
        if found := _programs("hipcc", "ROCM_PATH", "/opt/rocm"):
            return found[0], ""
        raise CannotBuild(
            "a ROCm build needs hipcc, which is neither on PATH nor in /opt/rocm/bin. Install "
            "ROCm's HIP compiler, or set ROCM_PATH to where ROCm is."
        )
    return "", ""


def jax_requirement(choice: Choice) -> str:
    """JAX with its GPU plugin only if the card is here: a plugin without one fails to start."""
    if choice.backend == "none" or not present_archs(choice.backend):
        return "jax"
    return f"jax[cuda{driver_cuda_version()}]" if choice.backend == "cuda" else "jax[rocm7-local]"


def main(question: str) -> str:
    choice = choose()
    if question == "choice":
        return " ".join([choice.backend, *choice.archs])
    if question == "jax":
        return jax_requirement(choice)
    return "|".join([choice.backend, ",".join(choice.archs), *compiler(choice)])


if __name__ == "__main__":
    try:
        print(main(sys.argv[1]))
    except CannotBuild as problem:
        sys.exit(str(problem))
