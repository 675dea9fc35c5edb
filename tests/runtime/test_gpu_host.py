"""The GPU's host code, from the handlers down, over a driver that runs nothing: fake_cuda.cc."""

import ast
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import jax
import pytest
from kernel_shapes import DIRECT_SHAPES
from processes import PATH, python

HERE = Path(__file__).parent
PREAMBLE = """
import os, sys, warnings
import jax, numpy as np, jaxrnn
from jaxrnn._runtime import native, toolchain
import fake_gpu
sys.stdout.reconfigure(line_buffering=True)
def expand(x, implementation="native"):
    return jaxrnn.sequence_expand(x, np.array([2, 0, 1]), implementation=implementation)
rows = np.arange(12, dtype="f4").reshape(3, 4)
"""


@pytest.fixture(scope="module")
def driver_folder(nvrtc, tmp_path_factory):
    if importlib.util.find_spec("jax_plugins"):
        pytest.skip("JAX's plugin needs the real driver")
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    folder = tmp_path_factory.mktemp("driver")
    options = ["-std=c++17", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}"]
    source, library = HERE / "fake_cuda.cc", folder / "libcuda.so.1"
    subprocess.run(["c++", *options, source, "-o", library], check=True)
    return folder


@pytest.fixture
def on_fake(driver_folder, tmp_path, nvrtc):
    def run(script, **settings):
        usual = {
            "LD_LIBRARY_PATH": f"{driver_folder}:{Path(nvrtc).parent}",
            "PYTHONPATH": f"{PATH}:{HERE}",
            "JAX_PLATFORMS": "cpu",
            "JAXRNN_CACHE_DIR": tmp_path / "cache",
            "FAKE_SM": 90,
        }
        return python("-c", PREAMBLE + script, **usual | settings).stdout

    return run


def test_a_card_is_described_in_its_own_context_and_a_failure_is_not_kept(on_fake):
    output = on_fake(
        """
fake_gpu.cuda.restrict({"warpgroups": False, "multiprocessors": 500})
print(native.why_unavailable("cuda"))
print(fake_gpu.cuda.device(1))
fake_gpu.cuda.restrict(None)
print(fake_gpu.cuda.device(1))
""",
        FAKE_BUSY=1,
    )
    assert re.findall(r"context \d", output) == ["context 1"]
    assert "cannot use this device: counting the GPU's clusters: out of memory" in output
    limited, whole = map(ast.literal_eval, re.findall("{.*}", output))
    assert whole == {
        "multiprocessors": 132,
        "shared_bytes": 227 * 1024,
        "tensor_cores": True,
        "cooperative": True,
        "clusters": [0, 0, *(132 // n for n in range(2, 13)), 0, 0, 0, 0],
        "warpgroups": True,
        "roles_apart": True,
        "matrix_cores": "Mma",
        "weight_registers": 128,
        "megahertz": 1590,
        "gigabytes_per_second": 320,
        "l2_bytes": 4 << 20,
        "float64_ratio": 32,
    }
    assert limited == whole | {"warpgroups": False}


def test_matrix_cores_that_give_a_wrong_product_are_not_used(on_fake):
    output = on_fake(
        """
os.dup2(1, 2)
params, x = jaxrnn.init_lstm(jax.random.key(0), 4, 128, dtype="float16"), np.ones((3, 5, 4), "f2")
jax.block_until_ready(jaxrnn.lstm(params, x, implementation="native"))
print(native.device("cuda")["matrix_cores"])
""",
        FAKE_SM=75,
    )
    assert re.findall(r"launch (\w+)", output) == [
        "check_matrix_cores",
        "portable_pack",
        "portable_forward",
    ]
    assert "launch check_matrix_cores blocks=1 threads=32 " in output
    assert output.count("GPU 1 (sm_75) failed their check: a sum in float16 is 0.0") == 1
    assert output.endswith("None\n")


def test_kernels_compile_with_the_program_and_load_before_any_launch(on_fake):
    output = on_fake("""
import glob, time
params = [jaxrnn.init_lstm(jax.random.key(0), 4, h, dtype="bfloat16") for h in (200, 520)]
def layers(x):
    return [jaxrnn.lstm(p, expand(x), implementation="native")[0] for p in params]
x = np.ones((3, 5, 4), jax.numpy.bfloat16)
program = jax.jit(layers).lower(x).compile()
for _ in range(600):  # for three modules and the stand-in
    if len(glob.glob(os.environ["JAXRNN_CACHE_DIR"] + "/*.kernel")) == 4:
        print("compiled")
        break
    time.sleep(0.1)
jax.block_until_ready(program(x))
print("again")
jax.block_until_ready(program(x))
jax.block_until_ready(jax.jit(layers)(np.ones((3, 9, 4), x.dtype)))
""")
    before, first, later = re.split("compiled\n|again\n", output)
    assert [part.count("load\n") for part in (before, first, later)] == [1, 3, 0]
    assert re.findall(r"context \d", output) == ["context 1"]
    assert re.fullmatch(
        r"(load\n|initialized\n|launch .* stream=0x50\n|executed\n)+", first + later
    )
    assert "launch copy_rows_8 " in first
    assert re.search(r"cluster=[2-9]\d* cooperative=0", first)
    assert re.search(r"shared=\d{5,} cluster=0 cooperative=1", first)


def test_a_long_call_with_lengths_orders_its_rows_and_launches_both_plans(on_fake):
    output = on_fake(f"""
fake_gpu.cuda.restrict(dict(clusters=[0, 0, 0, 0, 30, *[0] * 12], barred={DIRECT_SHAPES}))
params = jaxrnn.init_lstm(jax.random.key(0), 4, 256, dtype="bfloat16")
for steps in (64, 2):
    x, lengths = np.ones((512, steps, 4), jax.numpy.bfloat16), np.ones(512, "i4")
    jax.block_until_ready(jaxrnn.lstm(params, x, lengths=lengths, implementation="native"))
    print("called")
""")
    long, short, _ = output.split("called\n")
    assert re.findall(r"launch tensor_(\w+)", long) == ["order", *["pack", "forward"] * 2]
    assert re.findall(r"launch tensor_(\w+)", short) == ["pack", "forward"]
    assert "load" not in short


def test_a_loop_that_forms_its_gates_launches_and_refuses_an_unfit_card(on_fake):
    output = on_fake("""
params, x = jaxrnn.init_lstm(jax.random.key(0), 5, 32), np.ones((4096, 2, 5), "f4")
program = jax.jit(lambda x: jaxrnn.lstm(params, x, implementation="native")).lower(x).compile()
print("product" if "f32[1,4096,2,1,128]" in program.as_text() else "factors")
jax.block_until_ready(program(x))
fake_gpu.cuda.restrict({"tensor_cores": False, "matrix_cores": "None"})
try:
    jax.block_until_ready(program(x))
except (ValueError, RuntimeError) as error:
    print(error)
""")
    assert "factors" in output
    launches = re.findall(r"launch (\w+)", output)
    assert launches == ["tensor_pack", "tensor_forward", "portable_pack", "portable_forward"]
    assert "compiled for another kind of GPU" in output


def test_float16_products_convert_each_array_once_and_are_all_finished(on_fake):
    output = on_fake("""
from jaxrnn._dense import half_matmul
native.platform_of, half_matmul._pays = lambda _: "cuda", lambda *_: True
params, x = jaxrnn.init_lstm(jax.random.key(0), 133, 16), np.ones((3, 5, 133), "f4")
loss = lambda *a: jaxrnn.lstm(*a, implementation="native")[0].sum()
jax.block_until_ready(jax.jit(jax.grad(loss, (0, 1)))(params, x))
""")
    converted = re.findall(r"launch (\w+_to_half_\d)", output)
    kinds = ["weights_to_half_4", "inputs_to_half_1", "gradient_to_half_4"]
    assert converted == [*kinds, "weights_to_half_4"]
    assert output.count("launch survey_columns") == 1
    assert re.findall(r"launch convert_stretches_(\d)", output) in (["1", "4"], ["4", "1"])
    assert output.count("launch finish_product") == 4


def test_a_misaligned_operand_loads_a_variant_once_and_keeps_the_launches(on_fake):
    output = on_fake("""
params, x = jaxrnn.init_rnn(jax.random.key(0), 8, 32), np.ones((4096, 2, 8), "f4")
program = jax.jit(lambda x: jaxrnn.rnn(params, x, implementation="native")).lower(x).compile()
for moved in "01102":
    print("call")
    os.environ["FAKE_SLICE"] = moved
    try:
        jax.block_until_ready(program(x))
    except (ValueError, RuntimeError) as error:
        print(error)
""")
    _, *calls, refused = output.split("call\n")
    assert [call.count("load\n") for call in calls] == [2, 1, 0, 0]  # the backup has no variant
    (launches,) = {tuple(re.findall("launch .*", call)) for call in calls}
    assert launches[1].startswith("launch tensor_forward")
    assert "the workspace's address is not a multiple of 16 bytes" in refused
    assert "launch" not in refused


def test_a_row_kernel_is_loaded_once_before_it_is_launched(on_fake):
    output = on_fake(
        """
native.platform_of = lambda device: "cuda"
def sums(h):
    return jax.lax.scan(lambda h, _: (h.cumsum(1), None), h, length=9)[0]
run = jax.jit(jaxrnn.fuse(sums, implementation="native"))
native.device("cuda")
print("start")
for _ in range(2):
    run(np.ones((5, 40), "f4")).block_until_ready()
"""
    )
    words = re.findall(
        r"^(?:load|initialized|launch row_steps|executed)", output.split("start")[1], re.M
    )
    assert words == ["load", *["initialized", "launch row_steps", "executed"] * 2]


@pytest.mark.parametrize("shared", [0, 1])
def test_under_mps_the_recurrence_stays_out_of_graphs(on_fake, shared):
    traits = dict(re.findall(r"traits (\d) (\d)", on_fake("jax.devices()", FAKE_MPS=shared)))
    assert traits == dict.fromkeys("01234567", "1") | dict.fromkeys("01", str(1 - shared))


def test_an_exported_program_needs_no_lowering_and_follows_later_settings(on_fake, tmp_path):
    file, late = tmp_path / "exported", tmp_path / "late"
    on_fake(f"""
checks = [jax.export.DisabledSafetyCheck.custom_call("fake_jaxrnn_expand")]
exported = jax.export.export(jax.jit(expand), disabled_checks=checks)(rows)
open({str(file)!r}, "wb").write(exported.serialize())
""", FAKE_SM=75)  # fmt: skip
    output = on_fake(f"""
jax.config.update("jax_compilation_cache_dir", {str(late)!r})
jax.export.deserialize(open({str(file)!r}, "rb").read()).call(rows).block_until_ready()
""", FAKE_SM=75, JAXRNN_CACHE_DIR=None)  # fmt: skip
    assert re.findall(r"launch (\w+)", output) == ["scan_chunks", "copy_rows_16"]
    assert len(list(late.glob("jaxrnn/*.kernel"))) == 1


def test_a_process_may_end_while_it_compiles(on_fake, tmp_path):
    on_fake("import time; jax.jit(expand).lower(rows).compile(); time.sleep(0.2)")
    assert [entry.suffix for entry in (tmp_path / "cache").iterdir()] == [".kernel"] * 2


@pytest.mark.parametrize("fault", ["missing", "no builtins", "unknown card"])
def test_an_unfit_compiler_is_named_with_the_fix(on_fake, driver_folder, nvrtc, tmp_path, fault):
    library, settings = tmp_path / Path(nvrtc).name, {}
    message = f"NVRTC was not found .*{library}"
    if fault == "no builtins":
        on_fake("fake_gpu.cuda.device(1)")  # no cached kernel may hide the fault
        library.symlink_to(nvrtc)
        settings = {"LD_LIBRARY_PATH": driver_folder}
        message = rf"NVRTC \d+\.\d+ at {library} cannot compile for sm_90a .*builtins"
    elif fault == "unknown card":
        library, settings = nvrtc, {"FAKE_SM": 990}
        message = rf"NVRTC \d+\.\d+ at {re.escape(nvrtc)} cannot compile for sm_990 "
    output = on_fake(
        f"""
toolchain.libraries = lambda platform: [{str(library)!r}]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(expand(rows, None)[:, 0], expand(rows[:, :2], None)[:, 0])
for warning in caught:
    print("warning:", repr(warning.message))
try:
    expand(rows)
except ValueError as error:
    print("error:", repr(error))
print("builtins:", "nvrtc-builtins" in open("/proc/self/maps").read())
""",
        **settings,
    )
    if fault == "no builtins" and "builtins: True" in output:
        pytest.skip("this system has NVRTC's builtins on its library path")
    assert "[0. 0. 8.] [0. 0. 8.]" in output
    assert "launch" not in output
    for kind in ("warning: RuntimeWarning", "error: NotFused"):
        (line,) = re.findall(f"{kind}.*", output)
        assert re.search(f"{message}.*pip install --upgrade", line)
