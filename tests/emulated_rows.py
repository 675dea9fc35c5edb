"""Runs row kernels through JAX with no card: the real handler and text, on tests/native/emulated.

An index outside a kernel's array ends the process, as does one outside an operand or a result, and
any undefined behaviour. So does a race between two threads of a block. In a process that has loaded
AddressSanitizer, that watches the kernels and the handler, in place of the check for races.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import jax
import pytest

from jaxrnn._rows import operation

TESTS = Path(__file__).parent
NATIVE, MACHINE = TESTS.parent / "native", TESTS / "native" / "emulated"
FOLDER = TESTS.parent / "build" / "emulated-rows"
OPTIONS = ["-std=c++17", "-fPIC", "-pipe", f"-I{NATIVE}", f"-I{MACHINE.parent}"]
ADDRESSES = ["-fsanitize=address"] * hasattr(ctypes.CDLL(None), "__asan_init")
KERNEL_OPTIONS = [
    *OPTIONS,
    *(ADDRESSES or ["-fsanitize=thread"]),
    "-DJAXRNN_EMULATED",
    "-ffp-contract=off",
    "-fsanitize=bounds,shift,signed-integer-overflow,integer-divide-by-zero,float-cast-overflow",
    "-fsanitize-undefined-trap-on-error",
]
HEADER = '#include "gpu/rows/operations.cuh"\n'
BARRIER = 'extern "C" void pass_barrier();\n#define __syncthreads pass_barrier\n'
START = """
extern "C" void start(const void* addresses) {
  using namespace jaxrnn::gpu::rows;
  row_steps(*static_cast<const Addresses*>(addresses));
}
"""


def _digest(*texts):
    return hashlib.sha256("".join(map(str, texts)).encode()).hexdigest()[:24]


def _built(path, arguments, text=None):
    """Other processes share the folder, so a file appears only when it is whole."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        aside = f"{path}.{os.getpid()}"
        subprocess.run(["c++", *arguments, "-o", aside], input=text, text=True, check=True)
        os.replace(aside, path)
    return path


@functools.cache
def card():
    """The library, whose `launches` counts the kernels that have run."""
    sources = [TESTS / "rows/emulated_card.cc", NATIVE / "ffi/gpu_rows.cc"]
    headers = sorted([*MACHINE.glob("*.h"), *NATIVE.glob("gpu/rows/*"), NATIVE / "gpu/vendor.h"])
    shared = _digest(*(path.read_text() for path in headers))
    machine = FOLDER / f"machine-{_digest(shared, (MACHINE / 'machine.cc').read_text())}.o"
    _built(machine, [*OPTIONS, "-O1", "-c", MACHINE / "machine.cc"])
    version = _digest(machine, ADDRESSES, jax.__version__, *(path.read_text() for path in sources))
    options = [*OPTIONS, *ADDRESSES, "-O1", "-shared", "-w", f"-I{jax.ffi.include_dir()}"]
    path = _built(FOLDER / f"card-{version}.so", [*options, *sources, machine])
    library = ctypes.CDLL(str(path))
    folder = FOLDER / _digest(shared, KERNEL_OPTIONS)
    _built(
        folder / "all.h.gch",
        [*KERNEL_OPTIONS, "-x", "c++-header", "-w", NATIVE / "gpu/rows/operations.cuh"],
    )

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
    def compile_kernel(source):
        text = source.decode().replace(HEADER, BARRIER) + START
        arguments = [*KERNEL_OPTIONS, "-include", folder / "all.h", "-c", "-x", "c++", "-"]
        try:  # linked apart, so that ThreadSanitizer's library stays out
            compiled = _built(folder / f"{_digest(text)}.o", arguments, text)
            made = _built(folder / f"{_digest(text, path)}.so", ["-shared", compiled, path])
        except subprocess.CalledProcessError:
            return None
        library.last = ctypes.create_string_buffer(bytes(made))
        return ctypes.addressof(library.last)

    library.callback = compile_kernel
    ctypes.c_void_p.in_dll(library, "compile_kernel").value = ctypes.cast(
        compile_kernel, ctypes.c_void_p
    ).value
    jax.ffi.register_ffi_target(operation.TARGET, jax.ffi.pycapsule(library.drive))
    return library


def launches():
    return ctypes.c_int.in_dll(card(), "launches").value


@contextlib.contextmanager
def row_kernels():
    """Within this, row kernels run on the default device, be it a GPU or not."""
    if jax.default_backend() == "gpu":
        yield
        return
    if not shutil.which("c++"):
        pytest.skip("needs a GPU or a C++ compiler")
    card()
    with mock.patch.object(operation, "PLATFORMS", (*operation.PLATFORMS, "cpu")):
        yield
