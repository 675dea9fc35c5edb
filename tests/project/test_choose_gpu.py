"""cmake/choose_gpu.py, on machines that are imitated by small scripts on PATH."""

import importlib.util
import shutil
from pathlib import Path

import pytest

_path = Path(__file__).parents[2] / "cmake/choose_gpu.py"
_spec = importlib.util.spec_from_file_location("choose_gpu", _path)
choose_gpu = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(choose_gpu)


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.set = folder, monkeypatch.setenv

    def program(self, name, body):
        path = self.folder / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return str(path)

    def nvidia(self, *capabilities, driver="580.65.06"):
        cards = "; ".join(f"echo {capability}" for capability in capabilities)
        self.program("nvidia-smi", f"case $1 in *cap) {cards};; *) echo {driver};; esac")

    def nvcc(self, release):
        return self.program("nvcc", f"echo release {release}, compute_80 compute_86 compute_90")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """No GPU and no compiler, whatever the real machine has."""
    for name in ("JAXRNN_GPU", "JAXRNN_GPU_ARCHS", "CUDACXX", "HIPCXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, path=None: which(name))
    monkeypatch.setattr(choose_gpu, "find_spec", lambda _: None)
    return Machine(tmp_path, monkeypatch)


def test_without_a_gpu_nothing_is_built_even_with_a_toolkit(machine):
    machine.nvcc("13.0")
    machine.program("nvidia-smi", "echo NVIDIA-SMI has failed; exit 9")
    machine.program("rocm_agent_enumerator", "echo gfx000")
    assert choose_gpu.main("cmake") == "none|||"
    assert choose_gpu.main("jax") == "jax"


@pytest.mark.parametrize(
    ("driver", "release", "jax"),
    [("580.65.06", "13.0", "jax[cuda13]"), ("550.54", "12.4", "jax[cuda12]")],
)
def test_auto_builds_for_the_cards_that_are_present(machine, driver, release, jax):
    machine.nvidia("8.6", "9.0", "8.6", driver=driver)
    nvcc = machine.nvcc(release)
    assert choose_gpu.main("cmake") == f"cuda|86,90|{nvcc}|"
    assert choose_gpu.main("jax") == jax


def test_auto_finds_an_amd_card(machine):
    machine.program("rocm_agent_enumerator", "echo gfx000; echo gfx90a")
    hipcc = machine.program("hipcc", "")
    assert choose_gpu.main("cmake") == f"rocm|gfx90a|{hipcc}|"
    assert choose_gpu.main("jax") == "jax[rocm7-local]"


@pytest.mark.parametrize("archs", ["80,120", "80;120", "8.0 12.0", "sm_80, SM_120a, 80"])
def test_architectures_in_the_usual_spellings(machine, archs):
    machine.set("JAXRNN_GPU_ARCHS", archs)
    assert choose_gpu.choose() == ("cuda", ["80", "120"])


@pytest.mark.parametrize(("release", "card"), [(None, "9.0"), ("11.8", "9.0"), ("12.4", "12.0")])
def test_nvcc_comes_from_pypi_where_none_will_do(machine, release, card):
    machine.nvidia(card)
    if release:
        machine.nvcc(release)
    assert choose_gpu.installed_nvcc(choose_gpu.choose().archs) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"JAXRNN_GPU": "yes"}, "'yes', but must be auto, cuda, rocm or none"),
        ({"JAXRNN_GPU_ARCHS": "hopper"}, "'hopper', which is no GPU architecture"),
        ({"JAXRNN_GPU": "cuda", "JAXRNN_GPU_ARCHS": "gfx90a"}, "gfx90a, but this is a cuda build"),
        ({"JAXRNN_GPU": "rocm"}, "as in JAXRNN_GPU_ARCHS=gfx90a"),
        ({"JAXRNN_GPU_ARCHS": "gfx90a"}, "needs hipcc"),
        ({"JAXRNN_GPU": "cuda"}, "no usable nvcc"),
        ({"JAXRNN_GPU": "cuda", "CUDACXX": "missing"}, "CUDACXX .* missing does not run"),
    ],
)
def test_a_build_that_cannot_work_says_why(machine, settings, message):
    for name, value in settings.items():
        machine.set(name, value)
    with pytest.raises(choose_gpu.CannotBuild, match=message):
        choose_gpu.main("cmake")


def test_an_old_driver_never_gets_kernels_that_it_cannot_load(machine):
    machine.nvidia("8.0", driver="535.104.05")
    machine.nvcc("13.0")
    with pytest.raises(choose_gpu.CannotBuild, match=r"too new for this NVIDIA driver.*580"):
        choose_gpu.main("cmake")
