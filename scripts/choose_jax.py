"""Prints the requirement for the JAX that suits this machine's GPU. It needs no other package.

JAXRNN_GPU=none asks for a JAX without a GPU plugin, and cuda or rocm for no other vendor's.
"""

import os
import re
import shutil
import subprocess
import sys

OLDEST_DRIVER_FOR_CUDA_13 = 580
OLDEST_CARD_FOR_CUDA_13 = 7.5


def _output(*command: str) -> str:
    """What a program prints; nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def _ask_nvidia_driver(field: str) -> list[float]:
    answer = _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    return [float(version) for version in re.findall(r"^\d+\.\d+", answer, re.MULTILINE)]


def _for_nvidia() -> str | None:
    if not (cards := _ask_nvidia_driver("compute_cap")):
        return None
    old_driver = any(v < OLDEST_DRIVER_FOR_CUDA_13 for v in _ask_nvidia_driver("driver_version"))
    return "jax[cuda12]" if old_driver or min(cards) < OLDEST_CARD_FOR_CUDA_13 else "jax[cuda13]"


def _for_amd() -> str | None:
    folders = [f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/bin", *os.get_exec_path()]
    program = shutil.which("rocm_agent_enumerator", path=os.pathsep.join(folders))
    return "jax[rocm7-local]" if program and re.search("gfx(?!000)", _output(program)) else None


def requirement() -> str:
    """JAX with a GPU plugin only if the card is here: a plugin without one fails to start."""
    wanted = os.environ.get("JAXRNN_GPU", "").strip().lower() or "auto"
    if wanted not in ("auto", "cuda", "rocm", "none"):
        sys.exit(f"jaxrnn: JAXRNN_GPU is {wanted!r}, but must be auto, cuda, rocm or none.")
    for vendor, find in (("cuda", _for_nvidia), ("rocm", _for_amd)):
        if wanted in ("auto", vendor) and (found := find()):
            return found
    return "jax"


if __name__ == "__main__":
    print(requirement())
