"""Which tests `pytest --gpu` runs: those for which it matters that the device is a GPU.

Nearly all of a test's time there is compiling, so the suite leaves out what would only repeat a
CPU's result. A new test is in it until it is listed here. Plain `pytest` runs everything, on any
device.
"""

import collections

# Paths under tests/, each with the words of which one keeps a test there, by its name.
ELSEWHERE = {
    # These never reach a GPU: they run on the CPU device, on a fake driver, or not at all.
    "core/test_auto_pcast.py": (),
    "core/test_sharding.py": (),
    "dense/test_cpu_": (),
    "dense/test_plan.py": (),
    "layers/test_errors.py": (),
    "replay/": (),
    "rows/test_row_choice.py": (),
    "step/": (),
    "runtime/test_gpu_host.py": (),
    "runtime/test_kernel_cache.py": (),
    "sequence/test_sequence_helpers.py": (),
    # These check Python code that ends in the same calls of the kernels as the other tests.
    "frameworks/": ("test_compat_lstm.py", "test_flax_stacks.py"),
    "fuse/test_compare.py": ("only_the_fused_side",),
    "fuse/test_fuse_answers.py": ("clock",),
    "fuse/test_fuse_calls.py": (),
    "fuse/test_fuse_chunks.py": (),
    "fuse/test_fuse_eager.py": (),
    "fuse/test_fuse_hijax.py": (),
    "fuse/test_fuse_left_in_chunks.py": (),
    "fuse/test_fuse_limits.py": (),
    "fuse/test_fuse_loops.py": ("carries_beside_the_state",),
    "fuse/test_fuse_models.py": (),
    "fuse/test_fuse_passes.py": (),
    "fuse/test_fuse_reasons.py": (),
    "fuse/test_fuse_reports.py": (),
    "fuse/test_fuse_uncompiled.py": (),
    "layers/test_reference_data.py": (),
    "layers/test_shared_state.py": (),
    "project/": ("test_gallery.py",),
}

# These run every kernel shape with many cells, and each case compiles two kernels of its own. The
# suite keeps one case for each shape and type, with the cells taking turns. The value is the name
# of the test's parameter for the cell.
IN_TURNS = {"test_every_shape": "cell", "test_a_general_cell_on_the_tensor_cores": "name"}


def skips_file(path):
    """Whether a file, given relative to tests/, need not even be imported."""
    return any(
        path.startswith(start) and not any(w in path or not w.endswith(".py") for w in words)
        for start, words in ELSEWHERE.items()
    )


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _matters(item):
    parameters, name = _parameters(item), item.nodeid.removeprefix("tests/")
    if "xla" in (parameters.get("implementation"), parameters.get("draw_on")):
        return False  # no kernel runs
    return all(
        not name.startswith(start) or any(word in name for word in words)
        for start, words in ELSEWHERE.items()
    )


def select(items):
    """The suite's tests, in the order given."""
    rivals = collections.defaultdict(list)
    for item in items:
        if item.originalname in IN_TURNS:
            parameters = _parameters(item)
            rivals[item.originalname, parameters["shape"], parameters["real"]].append(item)
    turns, dropped = collections.Counter(), set()
    for (test, _, real), cases in rivals.items():
        cells = [(_parameters(case)[IN_TURNS[test]], real) for case in cases]
        cell = min(cells, key=turns.__getitem__)
        turns[cell] += 1
        dropped |= set(cases) - {cases[cells.index(cell)]}
    return [item for item in items if _matters(item) and item not in dropped]
