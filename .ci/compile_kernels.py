"""Compiles the kernels of cells, and the small fixed ones, for many cards and with none at hand.

On NVIDIA it is an error if a packet does not move in one access, or if a named cell spills with
NVRTC 13, for which the kernels are tuned. On AMD it is an error if a named cell or a fixed kernel
uses scratch memory, or if a kernel for matrix cores lacks their instruction.
Every shape and pass is compiled for every card by every compiler, with the cells, types and hidden
sizes taking turns. The streamed shapes, which differ only in their sizes, take turns too.
"""

import argparse
import collections
import functools
import importlib.metadata
import itertools
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "rows"))

import amd_code
import jax
import matrix_rules
from cards import CARDS, T4, amd_card, card
from cells import NAMED, problem_of
from jax.extend.core import jaxpr_as_fun
from kernel_shapes import BULK_SHAPE, DIRECT_SHAPES, STREAMED_SHAPES, WIDE_SHAPE
from row_moves import MOVES, loop_of

from jaxrnn._core import jaxprs
from jaxrnn._rows import kernel, lowering, operation, scans
from jaxrnn._runtime import native, toolchain

AMD_MULTIPROCESSORS = {"gfx90a": 104, "gfx942": 304, "gfx950": 256, "gfx1100": 48, "gfx1201": 32}
DEVICES = {
    "sm_60": card(56, 48) | {"tensor_cores": False, "matrix_cores": "None"},
    "sm_75": T4,
    "sm_80": CARDS["a100"],
    "sm_86": card(84, 99),
    "sm_89": CARDS["rtx_4090"],
    "sm_90a": CARDS["h100"],
    "sm_100": card(148, 227, CARDS["h100"]["clusters"]),
    "sm_120": CARDS["small_clusters"],
    **{name: amd_card(name, count) for name, count in AMD_MULTIPROCESSORS.items()},
}
# AMD's compiler is slow, so only one card of each width gets every small kernel.
THOROUGH_AMD = ("gfx90a", "gfx1100")
DTYPES = ("bfloat16", "float32", "float16", "float64")
HIDDEN = (24, 64, 100, 128, 200, 256, 512, 650, 1024, 1150, 2048)
FEATURES = (8, 64, 24)
IN_16_BITS_TOO = ("integers", "log_space", "products", "reductions", "shifts")
STREAMED = "gpu/tensor/streamed/"
LARGEST_BACKUP = "BackupTile tile() { return {256, 128,"
# What NVRTC 12.1, the oldest that JAX accepts, and NVRTC 13 do not know.
UNKNOWN_CARDS = {"libnvrtc.so.12": ("sm_100", "sm_120"), "libnvrtc.so.13": ("sm_60",)}
# These have the instructions of sm_80, so without `--all` only NVRTC 13 compiles for them.
LIKE_SM_80 = ("sm_86", "sm_89")


class Job(NamedTuple):
    architecture: str
    library: str  # NVRTC, or for AMD the environment that amd_code.py takes
    title: str
    source: str
    may_spill: bool = False


def recurrences(device: dict[str, Any], turn: random.Random, every: bool) -> dict[str, str]:
    """Sources by title: all cells and types if `every`, or else those least used so far."""
    kinds = collections.defaultdict(dict)
    sizes = turn.sample(HIDDEN, len(HIDDEN))
    for cell, dtype, backward in itertools.product(NAMED, DTYPES, (False, True)):
        flags = {"resets": turn.random() < 0.5, "inference": not backward and turn.random() < 0.3}
        flags["ragged"] = flags["resets"]
        flags["window"] = flags["inference"] and dtype == "float32" and not flags["ragged"]
        for hidden in sizes:
            problem = problem_of(cell, dtype, backward=backward, hidden=hidden, batch=256, **flags)
            words = [cell, dtype, f"H={hidden}", *(flag for flag in flags if flags[flag])]
            for shape, source in native.modules["plan"].sources(problem, device).items():
                kind = f"{shape} {'backward' if backward else 'forward'}"
                kinds[kind].setdefault((cell, dtype), (" ".join([kind, *words]), source))
            problem["features"] = features = FEATURES[hidden % len(FEATURES)]
            for source in native.modules["plan"].sources(problem, device).values():
                title = " ".join([f"x·W inside I={features}", *words])
                kinds["x·W inside"].setdefault((cell, dtype), (title, source))
    if every:
        return dict(found for choices in kinds.values() for found in choices.values())
    streamed = [kind for kind in kinds if STREAMED in next(iter(kinds[kind].values()))[1]]
    for kind in turn.sample(streamed, len(streamed))[2:]:
        del kinds[kind]
    chosen, used = {}, collections.Counter()
    for _, choices in zip(range(max(len(kinds), len(NAMED))), itertools.cycle(kinds.values())):
        pair = min(turn.sample(list(choices), len(choices)), key=lambda p: (used[p[0]], used[p[1]]))
        used.update(pair)
        chosen.update([choices[pair]])
    return chosen


def general(device: dict[str, Any], turn: random.Random) -> dict[str, str]:
    """Kernels with reductions, and one with no product. Such a cell may spill."""
    sources = {}
    for cell in ("normed", "filter"):
        dtype, backward, hidden = turn.choice(DTYPES), turn.random() < 0.5, turn.choice(HIDDEN[:7])
        problem = problem_of(cell, dtype, backward=backward, hidden=hidden, batch=32)
        found = native.modules["plan"].sources(problem, device)
        # Shape 8 sends its sums through L2, in packets that are partly empty.
        for shape in {turn.choice(list(found)), "shape 8"} & set(found):
            sources[f"{shape} {cell} {dtype} H={hidden} {backward=}"] = found[shape]
    return sources


def on_matrix_cores(device: dict[str, Any], turn: random.Random, every: bool) -> dict[str, str]:
    """The portable kernel's 16-bit products: each pass in each type that the card multiplies."""
    device = device | {"tensor_cores": False}
    sources = {}
    for dtype, backward in itertools.product(("bfloat16", "float16"), (False, True)):
        for cell in NAMED if every else [turn.choice(NAMED)]:
            hidden = turn.choice(HIDDEN[2:8])
            problem = problem_of(cell, dtype, backward=backward, hidden=hidden, batch=64)
            if source := native.modules["plan"].sources(problem, device).get("portable matrix"):
                sources[f"portable matrix {cell} {dtype} H={hidden} {backward=}"] = source
    assert bool(sources) == (device["matrix_cores"] != "None")
    return sources


def past_a_panel(device: dict[str, Any]) -> dict[str, str]:
    """The direct forward kernels, of which some weights pass from shared memory to registers."""
    sources = {}
    for dtype in DTYPES[:2] if device["warpgroups"] else ():
        problem = problem_of("lstm", dtype, backward=False, hidden=320, batch=256)
        found = native.modules["plan"].sources(problem, device)
        sources |= {
            f"shape {n} lstm {dtype} H=320": found[f"shape {n}"] for n in DIRECT_SHAPES[-2:]
        }
    return sources


def misaligned(device: dict[str, Any]) -> dict[str, str]:
    """The variants for misaligned arrays, as native/gpu/alignment.cc writes them."""
    macros = "#define JAXRNN_MISALIGNED_SEQUENCES\n#define JAXRNN_MISALIGNED_WEIGHTS\n"
    cases = [
        (WIDE_SHAPE, "bfloat16", 64, False),
        (WIDE_SHAPE, "float32", 64, True),
        (BULK_SHAPE, "float32", 256, True),
        (STREAMED_SHAPES[2], "bfloat16", 256, True),
        (DIRECT_SHAPES[0], "float16", 64, False),
    ]
    sources = {}
    for shape, dtype, hidden, backward in cases if device["warpgroups"] else ():
        problem = problem_of("gru", dtype, backward=backward, hidden=hidden, batch=256)
        source = native.modules["plan"].sources(problem, device)[f"shape {shape}"]
        sources[f"misaligned shape {shape} gru {dtype}"] = macros + source
    return sources


def both_passes(title: str, loop: Any, arrays: list[jax.ShapeDtypeStruct]) -> dict[str, str]:
    """The sources of one loop's row kernels, which are the same for every card."""
    options, sources = lowering.RowOptions("cuda", "native", None), {}
    run = jaxpr_as_fun(scans.on_row_kernels(jax.make_jaxpr(loop)(arrays), options))
    both = jax.make_jaxpr(lambda *a: jax.vjp(run, *a)[1](run(*a)))(*arrays)
    for eqn in itertools.chain(*map(jaxprs.nested, both.eqns)):
        if eqn.primitive is operation.row_scan.primitive:
            settings, operands = eqn.params["call"].settings, jaxprs.types_of(eqn.invars)
            printed = operation.kernel_for(settings.row, "cuda", operands)
            sources[f"rows {settings.name} {title}"] = printed.source
    return sources


@functools.cache
def row_passes(name: str, dtype: str, team: int, size: int) -> dict[str, str]:
    shapes = (size, size), (3, size, size), (5, 3, size, size)
    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    kernel.fastest.cache_clear()
    with mock.patch.object(kernel, "teams", return_value=[team]):
        return both_passes(f"{name} {dtype} {team=}", loop_of(MOVES[name]), arrays)


@functools.cache
def matrix_passes(name: str, dtype: str) -> dict[str, str]:
    arrays = [jax.ShapeDtypeStruct(a.shape, dtype) for a in matrix_rules.arrays_of(32, 32)]
    return both_passes(f"{name} {dtype}", matrix_rules.loop_of(matrix_rules.RULES[name]), arrays)


def row_kernels(turn: random.Random, every: bool) -> dict[str, str]:
    """Both passes of loops that hold every kind of operation, with types and teams taking turns."""
    always = ["complex_numbers", "functions", "integers"]  # between them, all of the header
    sources = {}
    for name in MOVES if every else dict.fromkeys(always + turn.sample(list(MOVES), 1)):
        dtype = turn.choice(DTYPES if name in IN_16_BITS_TOO else DTYPES[1::2])
        team, size = turn.choice([(32, 5), (96, 9), (1, 2)][: 2 + (name not in always)])
        sources |= row_passes(name, dtype, team, size)
    for name in matrix_rules.RULES if every else [turn.choice(["mamba", "both_ways"])]:
        sources |= matrix_passes(name, turn.choice(DTYPES[:2]))
    return sources


def jobs(architectures: list[str], libraries: list[str], every: bool) -> Iterator[Job]:
    expansions = list(native.modules["cuda"].expand_sources().items())
    for i, (architecture, library) in enumerate(itertools.product(architectures, libraries)):
        if architecture in UNKNOWN_CARDS.get(Path(library).name, ()):
            continue
        is_old = library.endswith("libnvrtc.so.12")
        if is_old and architecture in LIKE_SM_80 and not every:
            continue
        turn = random.Random(f"{architecture} {Path(library).name}")
        vector = DEVICES[architecture] | {"matrix_cores": "None"}
        sources = recurrences(vector, turn, every)
        sources |= past_a_panel(DEVICES[architecture])
        all_types = every or architecture in THOROUGH_AMD
        sources |= expansions if all_types else [expansions[0], expansions[1 + i % 4]]
        if DEVICES[architecture]["tensor_cores"]:
            sources["to_half"] = native.modules["cuda"].to_half_source
        elif (cores := DEVICES[architecture]["matrix_cores"]) != "None":
            sources["the check on first use"] = native.modules["cuda"].matrix_check_source(cores)
        if architecture == "sm_90a" or not vector["tensor_cores"]:
            sources |= on_matrix_cores(DEVICES[architecture], random.Random(architecture), every)
        for title, source in sources.items():
            # The backup's largest tile spills a few registers on sm_80 and sm_100.
            spills = LARGEST_BACKUP in source and architecture in ("sm_80", "sm_100")
            yield Job(architecture, library, title, source, is_old or spills)
        spilling = general(vector, turn) | misaligned(DEVICES[architecture])
        if all_types or architecture.startswith("sm"):
            spilling |= row_kernels(turn, every)
        for entry in spilling.items():
            yield Job(architecture, library, *entry, may_spill=True)


def strong_accesses(image: bytes, streamed: bool) -> set[str]:
    """A kernel's accesses at the device's scope and its `cp.async`s, less those of counters."""
    program = importlib.metadata.distribution("nvidia-cuda-nvdisasm").locate_file(
        "nvidia/cu13/bin/nvdisasm"
    )
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(image)
        command = [str(program), "--print-code", "--no-dataflow", file.name]
        code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = set(re.findall(r"\b(?:LDG?|STG?)\.\S*STRONG\.GPU|\bLDGSTS\S*", code))
    return found - {"LDG.E.STRONG.GPU"} if streamed or "UBLKCP" in code else found


def check(job: Job) -> tuple[str, set[str]]:
    """What is wrong, if anything, and the accesses that move packets."""
    if job.architecture.startswith("gfx"):
        return amd_code.fault(Path(job.library), job.source, job.architecture, job.may_spill), set()
    try:
        image, log, _ = native.compile_source(
            job.source, job.architecture, library=job.library, cache=""
        )
    except RuntimeError as error:
        return str(error), set()
    if "spill" in log and not job.may_spill:
        return log, set()
    has_packets = "gpu/tensor/kernels.cuh" in job.source or STREAMED in job.source
    accesses = strong_accesses(image, STREAMED in job.source) if has_packets else set()
    torn = sorted(access for access in accesses if ".128" not in access)
    return f"a packet moves by {', '.join(torn)}" if torn else "", accesses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", help="of the architectures: sm, gfx, or a whole name")
    parser.add_argument(
        "--library",
        action="append",
        help="default: pip's NVRTC 12 and 13. For AMD, a conda environment",
    )
    parser.add_argument("--all", action="store_true", help="every cell and type, which is slow")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    architectures = [name for name in DEVICES if name.startswith(options.prefix)]
    libraries = options.library or [toolchain.nvrtc_libraries(major)[0] for major in (12, 13)]
    failures, seen = 0, collections.defaultdict(set)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        # The first jobs compile while the later ones are still being printed.
        todo = [
            (job, pool.submit(check, job)) for job in jobs(architectures, libraries, options.all)
        ]
        for job, outcome in todo:
            fault, accesses = outcome.result()
            seen[job.architecture] |= {access[:2] for access in accesses}
            if fault:
                failures += 1
                name = f"{job.title}, {job.architecture}, {Path(job.library).name}"
                print(f"FAILED {name}: {fault}", flush=True)
    for name in architectures:
        if DEVICES[name]["tensor_cores"] and seen[name] != {"LD", "ST"}:
            failures += 1
            print(f"FAILED {name}: the machine code shows no loads or no stores of packets")
    print(f"{len(todo)} modules for {', '.join(architectures)}: {failures} failures")
    return int(failures > 0 or not todo)


if __name__ == "__main__":
    sys.exit(main())
