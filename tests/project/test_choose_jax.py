"""scripts/choose_jax.py, on machines that are imitated by small scripts on PATH."""

import runpy
from pathlib import Path

import pytest

requirement = runpy.run_path(Path(__file__).parents[2] / "scripts/choose_jax.py")["requirement"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Adds a program to a machine that has no GPU, whatever the real one has."""
    monkeypatch.delenv("JAXRNN_GPU", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))

    def program(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    return program


def nvidia_smi(cards, driver="580.65.06"):
    listed = "; ".join(f"echo {card}" for card in cards)
    return "nvidia-smi", f"case $1 in *cap) {listed};; *) echo {driver};; esac"


def test_without_a_card_there_is_no_plugin(install):
    assert requirement() == "jax"
    install("nvidia-smi", "echo NVIDIA-SMI has failed; exit 9")
    install("rocm_agent_enumerator", "echo gfx000")
    assert requirement() == "jax"


@pytest.mark.parametrize(
    ("cards", "driver", "jax"),
    [
        (["8.6", "9.0", "8.6"], "580.65.06", "jax[cuda13]"),
        (["8.6", "9.0", "8.6"], "550.54", "jax[cuda12]"),
        (["12.0"], "590.1", "jax[cuda13]"),
        (["7.5"], "580.65.06", "jax[cuda13]"),  # T4
        (["7.0"], "580.65.06", "jax[cuda12]"),  # V100
        (["9.0", "6.0"], "580.65.06", "jax[cuda12]"),  # H100 and P100
    ],
)
def test_cuda_suits_the_driver_and_the_oldest_card(install, cards, driver, jax):
    install(*nvidia_smi(cards, driver))
    assert requirement() == jax


@pytest.mark.parametrize(
    ("setting", "jax"),
    [("", "jax[cuda13]"), ("cuda", "jax[cuda13]"), ("ROCm", "jax[rocm7-local]"), ("none", "jax")],
)
def test_the_variable_chooses_between_vendors(install, monkeypatch, setting, jax):
    install("rocm_agent_enumerator", "echo gfx000; echo gfx90a")
    assert requirement() == "jax[rocm7-local]"
    install(*nvidia_smi(["9.0"]))
    monkeypatch.setenv("JAXRNN_GPU", setting)
    assert requirement() == jax


def test_a_wrong_setting_is_named(install, monkeypatch):
    monkeypatch.setenv("JAXRNN_GPU", "yes")
    with pytest.raises(SystemExit, match="'yes', but must be auto, cuda, rocm or none"):
        requirement()
