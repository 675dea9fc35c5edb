"""Which tests `pytest --gpu` runs: those for which it matters that the device is a GPU.

Nearly all of a test's time there is compiling, so the suite leaves out what would only repeat a
CPU's result. A new test is in it until it is listed here. Plain `pytest` runs everything, on any
device.
"""

import collections
import itertools

# The starts of tests' ids under tests/, each with the words of which one keeps such a test.
ELSEWHERE = {
    # These never reach a GPU: they run on the CPU device, on a fake driver, or not at all.
    "core/test_auto_pcast.py": (),
    "core/test_outer_scans.py": (),
    "core/test_sharding.py": (),
    "dense/test_cpu_": (),
    "dense/test_plan.py": (),
    "dense/test_windows.py::test_no_window": (),
    "fuse/test_fuse_gpu_memory.py": (),
    "layers/test_errors.py": (),
    "replay/": (),
    "rows/test_row_choice.py": (),
    "rows/test_row_keys.py": ("[key]",),
    "rows/test_row_matrices.py": ("[mamba", "[both_ways", "bfloat16"),
    "step/": (),
    "runtime/test_gpu_host.py": (),
    "runtime/test_kernel_cache.py": (),
    "runtime/test_processes.py": ("persistent_cache", "importing"),
    "sequence/test_sequence_helpers.py": (),
    # These check Python code that ends in the same calls of the kernels as the other tests.
    "core/test_forward_mode.py": ("test_jvp", "linearized"),
    "core/test_transformations.py::test_disable_jit": (),
    "core/test_transformations.py::test_hessian": (),
    "core/test_transformations.py::test_second_derivatives": ("lstm",),
    "dense/test_chunks.py::test_dropout": (),
    "dense/test_chunks.py::test_inference_takes_chunks": ("reverse",),
    "dense/test_chunks.py::test_vmap_inside": (),
    "dense/test_wavefront.py": ("that_pays", "test_a_stack[gru", "long_inference"),
    "frameworks/": ("test_compat_lstm.py",),
    "frameworks/test_compat_lstm.py::test_lstm_ref": (),
    "fuse/test_compare.py": ("only_the_fused_side",),
    "fuse/test_fuse_answers.py": ("clock",),
    "fuse/test_fuse_calls.py": (),
    "fuse/test_fuse_casts.py::test_a_float16_layer": ("None",),
    "fuse/test_fuse_casts.py::test_each_member": (),
    "fuse/test_fuse_casts.py::test_flaxs": (),
    "fuse/test_fuse_casts.py::test_such_a_layer_exports": (),
    "fuse/test_fuse_casts.py::test_the_gradient_of_float16": ("recurrent", "input weights"),
    "fuse/test_fuse_caution.py": ("on_any_values",),
    "fuse/test_fuse_chunks.py": (),
    "fuse/test_fuse_cost.py": ("is_taken", "is_bounded"),
    "fuse/test_fuse_dense.py": ("on_the_kernels[an embedding]", "tensor_cores"),
    "fuse/test_fuse_differentiated.py": ("any_magnitude", "16_bits"),
    "fuse/test_fuse_eager.py": (),
    "fuse/test_fuse_hijax.py": (),
    "fuse/test_fuse_inlined.py": (),
    "fuse/test_fuse_left_in_chunks.py": (),
    "fuse/test_fuse_limits.py": ("most_products",),
    "fuse/test_fuse_loops.py": ("carries_beside_the_state",),
    "fuse/test_fuse_models.py": (),
    "fuse/test_fuse_passes.py": (),
    "fuse/test_fuse_phases.py::test_the_custom_rules_of_jax": ("masked",),
    "fuse/test_fuse_reasons.py": (),
    "fuse/test_fuse_reconsider.py": (),
    "fuse/test_fuse_reports.py": (),
    "fuse/test_fuse_rules.py": ("is_the_users", "kink", "literals", "nan"),
    "fuse/test_fuse_uncompiled.py": (),
    "layers/test_activations.py": ("hard_sigmoid", "look_up"),
    "layers/test_options.py::test_packed_sequences": ("lstm",),
    "layers/test_projected.py": ("either_way_is_right",),
    "layers/test_reference_data.py": (),
    "layers/test_shared_state.py": (),
    "layers/test_steps_and_states.py::test_nan_at_masked": ("peephole",),
    "project/": ("test_gallery.py",),
    "released/": ("exported_program",),
    "sequence/test_sequence_rows.py": ("leaf_by_leaf", "constant_counts"),
}

# Each case of these compiles kernels of its own. The suite keeps one case for each combination of
# the first parameters, and the combinations of the second take turns.
IN_TURNS = {
    "test_every_shape": ("shape real", "cell real"),
    "test_a_general_cell_on_the_tensor_cores": ("shape", "name real"),
    "test_every_shape_with_both_roles_in_the_same_warps": ("shape", "cell"),
    "test_the_rows_of_a_tile_keep_their_own_scales_and_their_own_nan": ("shape", "layer"),
    "test_vmap_is_one_launch": ("mapped order", "hidden"),
    "test_at_the_default_precision": ("hidden dtype", "step dtype"),
    "test_either_way_is_right": ("options", "sizes"),
    "test_rows_of_unequal_length_equal_each_row_alone": ("hidden", "layer"),
    "test_the_default_mixes_kernels_and_scans": ("kept", "layer"),
}
DRAWS = 14  # of test_properties.py: each cell twice, and each type at least twice

# These take 20 s or more, so they start first.
LONG = (
    "test_the_self_test_passes",
    "test_either_plan_is_right",
    "test_the_tf32_backup",
    "test_every_shape[streamed_32_tall",
    "test_a_float16_layer_sums",
    "runtime/test_first_call.py",
    "test_the_persistent_cache_hits",
    "test_ten_thousand_calls_leak_nothing",
    "test_a_full_card_stays_in_step",
    "test_a_random_loop_is_right_and_fused_if_in_scope",
)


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


def _key(item, names):
    return item.originalname, *(repr(_parameters(item)[name]) for name in names.split())


def _out_of_turn(items):
    """The cases of `IN_TURNS` that the suite leaves out."""
    rivals = collections.defaultdict(list)
    for item in items:
        if item.originalname in IN_TURNS:
            each, _ = IN_TURNS[item.originalname]
            rivals[_key(item, each)].append(item)
    turns, dropped = collections.Counter(), set()
    for cases in rivals.values():
        keys = {case: _key(case, IN_TURNS[case.originalname][1]) for case in cases}
        chosen = min(cases, key=lambda case: turns[keys[case]])
        turns[keys[chosen]] += 1
        dropped |= set(cases) - {chosen}
    return dropped


def _long_ones_first(items, workers):
    """`--dist worksteal` gives each worker one stretch of the list, so each begins with some."""
    long = [item for word in LONG for item in items if word in item.nodeid]
    rest, ordered = (item for item in items if item not in long), []
    for worker in range(workers):
        own = long[worker::workers]
        stretch = (len(items) - len(ordered)) // (workers - worker)
        ordered += [*own, *itertools.islice(rest, max(stretch - len(own), 0))]
    return [*ordered, *rest]


def select(items, workers):
    """The suite's tests, in the order in which so many workers should get them."""
    items = list(filter(_matters, items))
    dropped = _out_of_turn(items)
    return _long_ones_first([item for item in items if item not in dropped], workers)
