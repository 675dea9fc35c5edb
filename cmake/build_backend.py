"""scikit-build-core, plus nvcc as a build requirement where a CUDA build finds none."""

import sys
from typing import Any

import choose_gpu
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _compiler_requirements() -> list[str]:
    try:
        choice = choose_gpu.choose()
        if choice.backend == "cuda" and not choose_gpu.installed_nvcc(choice.archs):
            return [choose_gpu.NVCC_REQUIREMENT]
        choose_gpu.compiler(choice)  # a missing one is easier to read here than in CMake's output
    except choose_gpu.CannotBuild as problem:
        sys.exit(str(problem))
    return []


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return _compiler_requirements() + build.get_requires_for_build_wheel(config_settings)


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return _compiler_requirements() + build.get_requires_for_build_editable(config_settings)
