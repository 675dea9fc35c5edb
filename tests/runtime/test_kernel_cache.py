"""The compiler and its cache on disk, which need no card."""

import locale
import os
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from processes import finish, python, start

from jaxrnn._runtime import native, toolchain

# It stores 16-bit numbers too, which in a vendor's headers would need a toolkit.
SOURCE = """
#include "gpu/real_types.cuh"
using namespace jaxrnn::gpu;
struct Call { const Half* x; Bfloat16* y; };
extern "C" __global__ void narrow(Call call) { *call.y = from_float<Bfloat16>(to_float(*call.x)); }
"""
PREAMBLE = f"""
import hashlib, os, sys
from jaxrnn._runtime import native
def build(number=0):
    compiled = native.compile_source({SOURCE!r} + f"// {{number}}", "sm_80")
    assert compiled.image.startswith(b"\\x7fELF")
    return compiled
"""


@pytest.fixture
def build(nvrtc, tmp_path):
    def run(source=SOURCE, architecture="sm_80", cache=tmp_path, **options):
        return native.compile_source(source, architecture, cache=str(cache), **options)

    return run


def test_a_new_folder_is_private_and_serves_another_build_of_the_same_sources(nvrtc, tmp_path):
    cache = tmp_path / "a" / "größe b" / "c"
    script = f"{PREAMBLE}print(native.modules['cuda'].__file__, build().cached)"
    bare = {"JAXRNN_CACHE_DIR": cache}
    if "site-packages" in nvrtc:  # pip's needs no toolkit and no library path
        bare |= {"PATH": "", "LD_LIBRARY_PATH": None, "CUDA_HOME": "/none", "CUDA_ROOT": None}
    assert python("-c", script, **bare).stdout.split()[-1] == "False"
    (entry,) = cache.iterdir()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (entry, *entry.parents[:3])]
    assert modes == [0o600, 0o700, 0o700, 0o700]

    copy = tmp_path / "jaxrnn"
    shutil.copytree(Path(native.__file__).parents[1], copy)
    for module in native.modules.values():
        shutil.copy(module.__file__, copy)
    file, cached = python("-c", script, cwd=tmp_path, **bare).stdout.split()
    assert (Path(file).parent, cached) == (copy.resolve(), "True")


def test_whatever_shapes_the_code_is_in_the_key(build):
    header = native.modules["cuda"].headers()["gpu/vendor.h"]
    rounding_down = header.replace("cvt.rn.bf16.f32", "cvt.rz.bf16.f32")
    first = build()
    assert build(headers={"gpu/vendor.h": header}) == (first.image, "", True)
    for other in (
        build(headers={"gpu/vendor.h": rounding_down}),
        build(architecture="sm_86"),
        build(SOURCE.replace("*call.x", "call.x[1]")),
    ):
        assert not other.cached
        assert other.image != first.image
    assert build() == (first.image, "", True)


def test_another_nvrtc_misses(build):
    found = [toolchain.nvrtc_libraries(major)[0] for major in (12, 13)]
    if not all(map(os.path.isabs, found)):
        pytest.skip("needs both nvidia-cuda-nvrtc and nvidia-cuda-nvrtc-cu12")
    assert [build(library=path).cached for path in found * 2] == [False, False, True, True]


def flip(data, index):
    data = bytearray(data)
    data[index] ^= 1
    return data


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data + b"\0",
        lambda data: flip(data, 3),
        lambda data: flip(data, 40),
        lambda data: flip(data, -1000),
    ],
    ids=["emptied", "halved", "longer", "checksum", "key", "code"],
)
def test_a_damaged_entry_is_compiled_again(build, tmp_path, damage):
    image = build().image
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert build() == (image, "", False)
    assert build() == (image, "", True)


def test_a_sound_entry_under_another_name_is_a_miss(build, tmp_path):
    image = build().image
    (entry,) = tmp_path.iterdir()
    build(architecture="sm_86")
    (other,) = set(tmp_path.iterdir()) - {entry}
    other.replace(entry)
    assert build() == (image, "", False)


def test_a_killed_process_leaves_nothing_to_wait_for(build, tmp_path):
    source = native.modules["cuda"].expand_sources()["sequence_expand"]
    script = f"""{PREAMBLE}
import signal
build()
signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)  # of CPU time, so within the compiler
native.compile_source({source!r}, "sm_80")
"""
    python("-c", script, status=-26, JAXRNN_CACHE_DIR=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    assert [build(source).cached for _ in range(2)] == [False, True]


def test_eight_processes_share_a_cache_that_is_being_deleted(nvrtc, tmp_path):
    script = f"""{PREAMBLE}
import shutil, time
def race(deleting):
    children = set()
    for _ in range(8):
        if not (child := os.fork()):
            images = b"".join(build(number % 2).image for number in range(3))
            os.write(1, hashlib.sha256(images).hexdigest().encode() + b"\\n")
            os._exit(0)
        children.add(child)
    while children:
        if deleting:
            shutil.rmtree(os.environ["JAXRNN_CACHE_DIR"], ignore_errors=True)
        children.discard(os.waitpid(-1, os.WNOHANG)[0])
        time.sleep(0.01)
race(deleting=True)
race(deleting=False)
"""
    digests = python("-c", script, JAXRNN_CACHE_DIR=tmp_path / "cache").stdout.split()
    assert digests == digests[:1] * 16
    assert [entry.suffix for entry in (tmp_path / "cache").iterdir()] == [".kernel"] * 2


def test_a_cache_that_cannot_be_written_warns_once(nvrtc, tmp_path):
    (tmp_path / "file").touch()
    twice = "assert not build().cached and not build().cached"
    full_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    unset = dict.fromkeys(["JAXRNN_CACHE_DIR", "XDG_CACHE_HOME", "JAX_COMPILATION_CACHE_DIR"])
    cases = {
        "Not a directory": start("-c", PREAMBLE + twice, JAXRNN_CACHE_DIR=tmp_path / "file" / "a"),
        "File too large": start("-c", f"{PREAMBLE}{full_disk}\n{twice}", JAXRNN_CACHE_DIR=tmp_path),
        "/proc/.cache/jaxrnn": start(
            "-c", PREAMBLE + twice, HOME="/proc", **unset
        ),  # even for root
    }
    for cause, process in cases.items():
        (warning,) = [line for line in finish(process).stderr.splitlines() if "jaxrnn" in line]
        assert cause in warning
        assert "Set JAXRNN_CACHE_DIR" in warning
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("environment", "of_jax", "folder"),
    [
        ({"JAXRNN_CACHE_DIR": "/mine"}, "/jax", "/mine"),
        ({"JAXRNN_CACHE_DIR": "~/mine"}, None, "/home/mine"),
        ({"JAXRNN_CACHE_DIR": ""}, "/jax", "/jax/jaxrnn"),
        ({"XDG_CACHE_HOME": "/xdg"}, "gs://bucket/jax", "/xdg/jaxrnn"),
        ({"XDG_CACHE_HOME": "relative"}, None, "/home/.cache/jaxrnn"),
        ({"HOME": None}, None, ""),
    ],
)
def test_where_the_cache_is(monkeypatch, environment, of_jax, folder):
    usual = {"HOME": "/home", "JAXRNN_CACHE_DIR": None, "XDG_CACHE_HOME": None}
    for name, value in (usual | environment).items():
        monkeypatch.delenv(name, False) if value is None else monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "pwd", None)  # a user whom the system does not list
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", of_jax)
    try:
        assert toolchain.cache_folder() == folder
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


def test_no_folder_is_no_cache(build):
    assert [build(cache="").cached for _ in range(2)] == [False, False]


@pytest.mark.parametrize("major", [12, 13])
def test_the_compiler_is_that_of_the_plugin(monkeypatch, major):
    found = {f"jax_cuda{major}_plugin": True}
    monkeypatch.setattr(toolchain, "_from_pip", lambda package, file: [f"/{package}/{file}"])
    monkeypatch.setattr(toolchain.importlib.util, "find_spec", found.get)
    monkeypatch.setenv("CUDA_ROOT", "/toolkit")
    folder, name = {12: "cuda_nvrtc", 13: "cu13"}[major], f"libnvrtc.so.{major}"
    expected = [f"/nvidia/{folder}/lib/{name}", name, f"/toolkit/lib64/{name}"]
    assert toolchain._installed.__wrapped__("cuda") == expected


def test_an_error_in_the_source_is_short_has_the_fix_and_is_not_kept(build, tmp_path):
    """A handler gives the first line alone. `compile_source` adds the whole log."""
    with pytest.raises(RuntimeError) as caught:
        build(f"#warning first\nint x = nonsense{'_' * 2000};\nint y = more;")
    message, log = str(caught.value).split("\n", 1)
    assert re.search(r'for sm_80 .*"nonsense.*pip install --upgrade.*implementation="xla"', message)
    assert len(message) < 1000
    assert '"more"' in log
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("major", [12, 13])
def test_compiling_keeps_the_encoding_of_text_files(build, major):
    """NVRTC 12.1 changes the locale of the thread that calls it."""
    library, before = toolchain.nvrtc_libraries(major)[0], locale.getencoding()
    if not os.path.isabs(library):
        pytest.skip(f"needs pip's NVRTC {major}")
    build(library=library)
    assert locale.getencoding() == before


def test_a_spill_shows_in_the_log(build):
    assert (
        "spill"
        in build("""
    extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
      float kept[64];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) kept[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) x[63 - i] = kept[i];
    }""").log
    )


def test_hiprtc_is_looked_for_beside_the_hip_that_is_loaded(tmp_path):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    hip = tmp_path / "libamdhip64.so.7.2.70204"
    command = ["c++", "-shared", "-Wl,-soname,libamdhip64.so.7", "-x", "c++", "-", "-o", hip]
    subprocess.run(command, input=b"", check=True)
    script = f"""
import ctypes
from jaxrnn._runtime import toolchain
ctypes.CDLL({str(hip)!r})
print(toolchain.libraries("rocm")[0])
"""
    assert python("-c", script).stdout == f"{tmp_path}/libhiprtc.so.7\n"
