"""What only a process of its own can show: start-up, the compilation cache, several hosts."""

import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from processes import PACKAGE, python

from jaxrnn._runtime import native as _native

EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"
CALL = """
import jax, numpy as np, jaxrnn
weights = jaxrnn.Weights(np.ones((1, 1), "f4"), np.ones((1, 1), "f4"))
def layer(x, **options):
    return jaxrnn.rnn(weights, x, activation="relu", **options)[1].sum()
x = np.ones((3, 1), "f4")
"""


@pytest.fixture
def checkout(tmp_path):
    """A folder with the package's Python files, and none of its extension modules."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(PACKAGE, tmp_path / "jaxrnn", ignore=ignored)
    return tmp_path


def test_a_checkout_borrows_the_installed_extensions(checkout):
    script = f"{CALL}print(jaxrnn.__file__, layer(x, implementation='native'))"
    file, total = python("-W", "error", "-c", script, cwd=checkout).stdout.split()
    assert Path(file).is_relative_to(checkout.resolve())
    assert float(total) == 3


@pytest.mark.parametrize("fault", ["was not built", "failed to load"])
def test_a_build_without_kernels_says_so(checkout, fault):
    shutil.copy(_native.modules["plan"].__file__, checkout / "jaxrnn")
    if fault == "failed to load":
        (checkout / "jaxrnn" / "_cpu.so").write_text("not a library")
    script = f"{CALL}print(layer(x), layer(x[1:])); layer(x, implementation='native')"
    done = python("-W", "always", "-c", script, cwd=checkout, status=1, JAX_PLATFORMS="cpu")
    assert done.stdout.split() == ["3.0", "2.0"]
    assert len(re.findall(f"RuntimeWarning: .*_cpu {fault}.*pip install", done.stderr)) == 1
    assert re.search(f'NotFused: .*"native" cannot run on cpu: jaxrnn._cpu {fault}', done.stderr)
    report = python("-m", "jaxrnn", cwd=checkout, status=1, JAX_PLATFORMS="cpu").stdout
    assert f"No kernels on cpu: jaxrnn._cpu {fault}" in report


def test_the_persistent_cache_hits(tmp_path):
    script = f"""{CALL}
jax.monitoring.register_event_listener(lambda event, **_: print(event))
print(jax.jit(jax.grad(lambda x: layer(x, implementation="native")))(x).tolist())
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    kernels = tmp_path / "jaxrnn"
    first = python("-c", script, JAXRNN_CACHE_DIR=None, **cache).stdout
    assert kernels.exists() == (jax.default_backend() == "gpu")
    shutil.rmtree(kernels, ignore_errors=True)
    second = python("-c", script, JAXRNN_CACHE_DIR=None, **cache).stdout
    assert kernels.exists() == (jax.default_backend() == "gpu")
    assert "/cache_misses" in first
    assert "/cache_hits" in second
    assert "/cache_misses" not in second
    assert second.endswith("[[1.0], [1.0], [1.0]]\n")


def test_importing_starts_no_back_end_and_opens_no_gpu_library():
    script = """
import jax
def mapped():
    return {line.split()[-1] for line in open("/proc/self/maps")}
before = mapped()  # JAX's own plugin may have opened some
import jaxrnn
print(mapped() - before)
jax.config.update("jax_num_cpu_devices", 3)  # which a started back end refuses
"""
    maps = python("-c", script).stdout
    assert "jaxrnn/_cuda." in maps
    assert not re.search("libcuda|nvrtc|amdhip|hiprtc", maps)


def test_two_processes_train_like_one():
    pytest.importorskip("optax")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        pair = ["--processes", 2, "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--rank"]

    def train(options):
        return python(EXAMPLE, "--updates", 50, *options, JAX_PLATFORMS="cpu", XLA_FLAGS="").stdout

    with ThreadPoolExecutor(3) as pool:
        alone, *together = pool.map(train, [[], [*pair, 0], [*pair, 1]])

    def losses(output):
        return [float(value) for value in re.findall(r"loss (\S+)", output)]

    assert losses(alone)[-1] < losses(alone)[0] / 2
    for output in together:
        assert "32 rows on each of 2 devices" in output
        assert re.search(r"lstm_backward +native", output)
        np.testing.assert_allclose(losses(output), losses(alone), rtol=1e-4)
