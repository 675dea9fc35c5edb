"""Compiles for AMD's cards with no ROCm installed, and reads the machine code.

Everything comes from one conda environment, whose packages `.ci/run` names. Its hipRTC is older
than gfx950, so clang compiles for that card, with hipRTC's own header and device libraries.
"""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

from jaxrnn._runtime import native

LLVM_VERSION = 22
UNKNOWN_TO_HIPRTC = ("gfx950",)
STANDARD_HEADERS = ("algorithm", "cstdint", "cstring", "iterator", "type_traits")
INSTRUCTIONS = {"Mfma": "v_mfma", "Wmma11": "v_wmma", "Wmma12": "v_wmma"}


def _tool(prefix: Path, name: str, *arguments: str, folder: str) -> str:
    command = [str(prefix / "bin" / f"{name}-{LLVM_VERSION}"), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def _builtin_header(prefix: Path) -> str:
    """The declarations that hipRTC puts before every source text."""
    builtins = ctypes.CDLL(str(prefix / "lib" / "libhiprtc-builtins.so"))
    size = ctypes.c_uint.in_dll(builtins, "__hipRTC_header_size").value
    return (ctypes.c_char * size).in_dll(builtins, "__hipRTC_header").value.decode()


def compile_with_clang(prefix: Path, source: str, architecture: str) -> bytes:
    texts = native.modules["rocm"].headers()
    texts |= dict.fromkeys(STANDARD_HEADERS, '#include "gpu/compile/standard.cuh"\n')
    texts |= {"hiprtc.h": _builtin_header(prefix), "kernels.hip": source}
    options = [
        *("-std=c++17", "-O3", "-DJAXRNN_ROCM", "-D__HIPCC_RTC__"),
        f"-D__AMDGCN_WAVEFRONT_SIZE={64 if architecture.startswith('gfx9') else 32}",
        *(f"--offload-arch={architecture}", "--offload-device-only", "--no-gpu-bundle-output"),
        *("-nogpuinc", "-nostdinc", "-I.", "-include", "hiprtc.h"),
        f"--rocm-device-lib-path={prefix}/lib/amdgcn/bitcode",
    ]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        _tool(prefix, "clang", *options, "kernels.hip", "-o", "kernels.o", folder=folder)
        return Path(folder, "kernels.o").read_bytes()


def code_object(prefix: Path, source: str, architecture: str) -> bytes:
    if architecture in UNKNOWN_TO_HIPRTC:
        return compile_with_clang(prefix, source, architecture)
    library = str(prefix / "lib" / "libhiprtc.so")
    return native.compile_source(source, architecture, library=library, cache="").image


def fault(prefix: Path, source: str, architecture: str, may_spill: bool) -> str:
    """What is wrong with a module, if anything. AMD's compilers say nothing of spills."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "kernels.o").write_bytes(code_object(prefix, source, architecture))
        except RuntimeError as error:
            return str(error)
        notes = _tool(prefix, "llvm-readelf", "--notes", "kernels.o", folder=folder)
        code = _tool(prefix, "llvm-objdump", "--disassemble", "kernels.o", folder=folder)
    scratch = max(map(int, re.findall(r"\.private_segment_fixed_size: +(\d+)", notes)))
    if scratch and not may_spill:
        return f"a thread uses {scratch} bytes of scratch memory"
    if "gpu/portable/matrix/" in source:
        cores = native.modules["plan"].amd_limits(architecture)["matrix_cores"]
        number = "bf16" if "Real = Bfloat16" in source else "f16"
        if not re.search(rf"{INSTRUCTIONS[cores]}_f32_16x16x16_?{number}", code):
            return f"the machine code has no {INSTRUCTIONS[cores]} for {number}"
    return ""
