"""The GPU planner, against descriptions of several cards. No GPU is needed."""

import itertools
import math

import jax
import pytest
from cards import AMD, CARDS, T4, as_if_on, card
from cells import problem_of
from kernel_shapes import DIRECT_SHAPES, STREAMED_SHAPES, WIDE_SHAPE

import jaxrnn
from jaxrnn._runtime import native as _native

planner = _native.modules["plan"]


HIDDEN = [1, 32, 63, 64, 65, 128, 129, 200, 256, 257, 384, 512]
HIDDEN += [513, 650, 768, 1024, 1150, 1536, 2048]  # past any cluster
HIDDEN += [2049, 4096, 8192]  # past any chip
BATCH = [1, 2, 7, 8, 9, 33, 100, 256, 1023, 4096]
FIGURES = ("teams", "blocks", "units", "tiles", "rows", "waves")
EXACT = {"dtype": "float32", "precision": "highest"}


def problem(hidden, batch=32, **changes):
    return problem_of(hidden=hidden, batch=batch, **changes)


def plan(name, *args, **changes):
    return planner.plan(problem(*args, **changes), "cuda", CARDS[name])


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", CARDS)
def test_every_plan_covers_its_problem_and_fits_its_card(name, dtype, backward):
    device = CARDS[name]
    for hidden, batch, groups in itertools.product(HIDDEN, BATCH, [1, 2, 9]):
        chosen = plan(name, hidden, batch, groups=groups, dtype=dtype, backward=backward)
        if chosen["kernel"] == "portable":
            # Only a layer with too many units for the card's blocks may leave the tensor cores.
            assert hidden > device["multiprocessors"] // 4 * 4 * 32
            continue
        teams, blocks, units, tiles, rows, waves = map(chosen["figures"].get, FIGURES)
        at_once = {
            "block": device["multiprocessors"],
            "cluster": device["clusters"][min(blocks, 16)],
            "grid": device["multiprocessors"] // blocks,
        }[chosen["kernel"]]
        assert blocks * units >= hidden
        assert chosen["figures"]["shared_bytes"] <= device["shared_bytes"]
        if chosen["figures"]["shape"] in STREAMED_SHAPES:
            assert rows <= 32
        elif chosen["kernel"] == "grid":
            assert rows <= (32 if device["warpgroups"] else 8)
        elif chosen["figures"]["shape"] == WIDE_SHAPE:
            assert rows <= 16
            assert hidden % 4 == 0
        else:
            assert rows <= 8
            assert rows * units <= 2 * 256  # a cell thread takes up to two units
        assert groups * math.ceil(batch / (tiles * rows)) <= waves * at_once
        assert chosen["kernel"] != "grid" or teams <= at_once  # or it would wait for ever


@pytest.mark.parametrize(
    ("name", "hidden", "kernel"),
    [
        ("h100", 48, "block"),
        ("h100", 384, "cluster"),
        ("h100", 650, "grid"),
        ("h100", 2048, "grid"),
        ("h100", 8448, "grid"),
        ("h100", 8449, "portable"),
        ("a100", 128, "block"),
        ("a100", 384, "grid"),
        ("a100", 8192, "portable"),
        ("rtx_4090", 1024, "grid"),
        ("rtx_4090", 1150, "grid"),
        ("rtx_4090", 1536, "grid"),
        ("rtx_4090", 8192, "portable"),
        ("rtx_3060", 2048, "portable"),
        ("small_clusters", 256, "cluster"),
        ("small_clusters", 512, "grid"),
    ],
)
def test_the_kernel_follows_the_card(name, hidden, kernel):
    assert [plan(name, hidden, 8, backward=b)["kernel"] for b in (False, True)] == [kernel] * 2


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("hidden", [520, 1023, 1150, 2048])
def test_wide_batches_get_tall_tiles_only_where_there_are_warpgroups(hidden, backward):
    def rows(device):
        return planner.plan(problem(hidden, 512, backward=backward), "cuda", device)["figures"][
            "rows"
        ]

    assert rows(CARDS["h100"]) > 16
    assert rows(CARDS["h100"] | {"warpgroups": False, "barred": STREAMED_SHAPES}) <= 8


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_weights_are_streamed_only_where_the_card_cannot_hold_them_well(dtype, backward):
    def streams(name, hidden, batch, cell="lstm"):
        chosen = plan(name, hidden, batch, cell=cell, dtype=dtype, backward=backward)
        return chosen["figures"].get("shape") in STREAMED_SHAPES

    assert all(streams("h100", hidden, 32) for hidden in (2049, 3000, 4096, 8192))
    assert all(streams(name, 2048, 64) for name in ("a100", "rtx_4090"))
    assert streams("a100", 1024, 128)
    assert not any(streams("h100", h, b) for h in HIDDEN if h <= 2048 for b in (1, 32, 64))
    assert not any(streams("h100", h, 256) for h in HIDDEN if h <= 1150)
    assert not any(streams(name, 384, 32) for name in ("a100", "rtx_4090"))
    assert not any(streams("h100", 4096, 32, cell) for cell in ("normed", "early_gru"))


@pytest.mark.parametrize("backward", [False, True])
def test_streamed_weights_are_copied_once_at_most(backward):
    def copies(hidden, dtype):
        sizes = problem(hidden, dtype=dtype, backward=backward)
        return sum(planner.workspace(sizes, "cuda")[:2]) / (2 * 4 * hidden**2)

    assert copies(4096, "bfloat16") < (0.15 if backward else 1.15)
    assert 1 < copies(4096, "float32") < 1.15
    assert 1 < copies(4095, "bfloat16") < 1.15


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_only_wide_batches_of_small_plain_cells_get_the_wide_shape(dtype, backward):
    def is_wide(hidden, batch, cell="lstm"):
        chosen = plan("h100", hidden, batch, cell=cell, dtype=dtype, backward=backward)
        return chosen["figures"]["shape"] == WIDE_SHAPE

    assert all(is_wide(hidden, 4096) for hidden in (32, 64, 100, 128))
    assert not any(is_wide(hidden, 128) for hidden in (32, 64, 100, 128))
    assert not any(is_wide(hidden, 4096) for hidden in (63, 66, 132))
    assert not any(is_wide(64, 4096, cell) for cell in ("normed", "early_gru"))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_only_small_plain_cells_on_hopper_get_a_direct_shape(dtype, backward):
    def is_direct(name, hidden, cell="lstm"):
        chosen = plan(name, hidden, 32, cell=cell, dtype=dtype, backward=backward)
        return chosen["figures"]["shape"] in DIRECT_SHAPES

    assert all(is_direct("h100", h, cell) for h in (33, 100, 192, 256) for cell in ("lstm", "gru"))
    assert not any(is_direct(name, 128) for name in ("a100", "small_clusters"))
    assert not any(is_direct("h100", 128, cell) for cell in ("normed", "early_gru", "six_gates"))
    assert not is_direct("h100", 385)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "float64"},
        {"dtype": "float32", "exact": True},
    ],
)
def test_what_float16_operands_cannot_do_is_portable(changes):
    assert plan("h100", 128, **changes)["kernel"] == "portable"


@pytest.mark.parametrize("cell", ["relu", "adaptive"])
def test_an_unbounded_operand_in_float32_gets_the_tensor_cores(cell):
    kernels = [plan("h100", h, 8, cell=cell, dtype="float32")["kernel"] for h in (64, 400, 900)]
    assert kernels == ["block", "cluster", "grid"]


@pytest.mark.parametrize("backward", [False, True])
def test_the_number_of_steps_never_changes_the_kernel_to_compile(backward):
    for hidden, batch in itertools.product(HIDDEN, BATCH):
        plans = [plan("h100", hidden, batch, steps=t, backward=backward) for t in (1, 9, 5000)]
        assert len({p["figures"]["shape"] for p in plans}) == 1


@pytest.mark.parametrize(("batch", "steps"), [(1, 32), (32, 32), (64, 8), (128, 4), (4096, 4)])
def test_the_pointwise_kernel_fetches_fewer_steps_ahead_with_more_units(batch, steps):
    problem = problem_of("filter", "float32", backward=False, hidden=1024, batch=batch)
    source = _native.modules["plan"].sources(problem, CARDS["h100"])["pointwise"]
    assert f"kStepsAhead = {steps};" in source


def test_positions_past_32_bits_are_portable():
    assert plan("h100", 8, 2**15, steps=2**13)["kernel"] == "block"
    assert plan("h100", 8, 2**15, steps=2**17)["kernel"] == "portable"


def default_records(device, hidden, batch=32, steps=200, dtype="bfloat16", **options):
    """What `explain` says of an LSTM's two passes on a card."""
    params = jax.eval_shape(lambda: jaxrnn.init_lstm(jax.random.key(0), 8, hidden, dtype=dtype))
    x = jax.ShapeDtypeStruct((batch, steps, 8), dtype)
    with as_if_on(device):
        gradient = jax.grad(lambda p, x: jaxrnn.lstm(p, x, **options)[0].sum())
        return jaxrnn.explain(gradient, params, x)


@pytest.mark.parametrize(
    ("name", "sizes", "faster"),
    [
        *(("h100", {"hidden": hidden, "batch": 64}, "native") for hidden in (1, 257, 1150, 2048)),
        ("h100", {"hidden": 4096, "steps": 25}, "native"),
        ("h100", {"hidden": 1024, "steps": 1}, "xla"),
        ("h100", {"hidden": 4096, "steps": 1, "batch": 8}, "xla"),
        ("h100", {"hidden": 4096, "batch": 1024}, "xla"),
        ("h100", {"hidden": 1024, "steps": 2}, "xla"),
        ("h100", {"hidden": 4096, "batch": 2048, "steps": 6, "dtype": "float32"}, "native"),
        ("h100", {"hidden": 1024, "batch": 128, **EXACT}, "xla"),
        ("rtx_3060", {"hidden": 2048}, "xla"),
        ("mi210", {"hidden": 128, "batch": 1, **EXACT}, "native"),
        ("mi210", {"hidden": 256, **EXACT}, "native"),
        ("mi210", {"hidden": 2048, **EXACT}, "xla"),
        ("lone_blocks", {"hidden": 512, **EXACT}, "xla"),
    ],
)
def test_the_default_leaves_to_xla_what_xla_does_faster(name, sizes, faster):
    cards = CARDS | {"mi210": AMD, "lone_blocks": AMD | {"cooperative": False}}
    records = default_records(cards[name], **sizes)
    loops = [record for record in records if record.op.startswith("lstm")]
    assert [record.implementation for record in loops] == [faster] * 2
    assert all(record.reason for record in loops)


def rated(device, megahertz, gigabytes_per_second, l2_megabytes, float64_ratio):
    return device | {
        "megahertz": megahertz,
        "gigabytes_per_second": gigabytes_per_second,
        "l2_bytes": l2_megabytes << 20,
        "float64_ratio": float64_ratio,
    }


SMALL_CARDS = {
    "rtx_3060": rated(CARDS["rtx_3060"], 1777, 360, 3, 64),
    "l4": rated(card(58, 99), 2040, 300, 48, 64),
    "a100_slice": rated(card(14, 163), 1410, 194, 5, 2),
    "t4": rated(T4, 1590, 320, 4, 32),
}


@pytest.mark.parametrize("name", SMALL_CARDS)
def test_a_small_card_keeps_ordinary_layers(name):
    for hidden, batch in [(128, 512), (256, 8), (512, 512)]:
        records = default_records(SMALL_CARDS[name], hidden, batch, dtype="float16")
        assert [r.implementation for r in records if r.op.startswith("lstm")] == ["native"] * 2


def test_a_layer_past_a_cards_limit_is_not_said_to_be_faster_on_xla():
    for record in default_records(CARDS["rtx_3060"], 2048):
        assert not record.op.startswith("lstm") or "too large" in record.reason


def test_a_kernels_estimate_follows_the_cards_own_figures():
    def slowdown(figure, value, hidden, batch, **changes):
        layer, h200 = problem(hidden, batch, steps=1000, **changes), CARDS["h100"]
        times = [
            planner.plan(layer, "cuda", d)["microseconds"] for d in (h200 | {figure: value}, h200)
        ]
        return times[0] / times[1]

    # One row waits for the clock, and thousands of rows for memory.
    assert slowdown("megahertz", 990, 128, 1) == pytest.approx(2, rel=0.01)
    assert slowdown("gigabytes_per_second", 481, 128, 1) < 1.02
    assert slowdown("gigabytes_per_second", 481, 64, 8192) > 5
    assert slowdown("l2_bytes", 6 << 20, 3072, 8) > 1.1
    assert slowdown("float64_ratio", 64, 256, 256, dtype="float64") > 5
    assert slowdown("float64_ratio", 64, 256, 256, dtype="float32", exact=True) == 1


@pytest.mark.parametrize("backward", [False, True])
def test_a_symbolic_batch_gets_room_for_any_batch(backward):
    def size(hidden, declared, batch):
        fixed, group, row = planner.workspace(problem(hidden, declared, backward=backward), "cuda")
        return fixed + group + batch * row

    for hidden, batch in itertools.product(HIDDEN, BATCH):
        assert size(hidden, -1, batch) >= size(hidden, batch, batch)


@pytest.mark.parametrize("size", ["groups", "batch", "steps", "hidden"])
def test_an_empty_problem_has_a_plan(size):
    empty = problem(200) | {size: 0}
    assert planner.plan(empty, "cuda", CARDS["h100"])["kernel"]
    assert min(planner.workspace(empty, "cuda")) >= 0
