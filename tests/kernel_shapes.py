"""Sizes and device limits that lead the planner to each shape of the tensor-core kernels."""

import jax
import pytest

from jaxrnn._runtime import native as _native

# As native/plan/tensor_shapes.h numbers them.
BULK_SHAPE, WIDE_SHAPE = 12, 13
STREAMED_SHAPES, DIRECT_SHAPES = [*range(14, 19)], [*range(19, 25)]
NO_CLUSTERS = {"clusters": [0] * 17, "barred": STREAMED_SHAPES + DIRECT_SHAPES}
NO_BULK = {**NO_CLUSTERS, "warpgroups": False}
ONE_SMALL_TEAM = {**NO_BULK, "multiprocessors": 20}
RTX = {**NO_BULK, "shared_bytes": 99 * 1024}


def few_blocks(count):
    return {**NO_CLUSTERS, "multiprocessors": count}


def one_cluster(blocks, direct=False):
    clusters = [int(n == blocks) for n in range(17)]
    return {"clusters": clusters, "cooperative": False, "barred": [] if direct else DIRECT_SHAPES}


TALL = r"tiles? of \d\d rows"

# name: hidden, batch, the device's limits, the kernel, and a pattern for its plan
SHAPES = {
    "small_block": (23, 5, NO_CLUSTERS, "block", "of 64 units"),
    "small_block_of_pairs": (45, 7, few_blocks(2), "block", "of 64 units, 1 tile of 7 rows"),
    "block": (101, 7, NO_CLUSTERS, "block", "of 128 units"),
    "block_of_pairs": (101, 7, few_blocks(2), "block", "of 128 units, 1 tile of 4 rows"),
    "wide": (104, 29, few_blocks(2), "block", "of 112 units, 1 tile of 15 rows, 2 waves"),
    "cluster": (201, 3, one_cluster(7), "cluster", "of 32 units, 1 tile"),
    "two_tiles": (499, 13, one_cluster(16), "cluster", "of 32 units, 2 tiles"),
    "cluster_of_pairs": (131, 7, one_cluster(3), "cluster", "of 64 units, 1 tile of 7 rows"),
    "cluster_two_panels": (421, 7, one_cluster(7), "cluster", "of 64 units"),
    "two_large_blocks": (233, 7, one_cluster(2), "cluster", "of 128 units"),
    "grid": (301, 5, ONE_SMALL_TEAM, "grid", "1 tile of 5 rows, 2 waves"),
    "two_crews": (301, 13, ONE_SMALL_TEAM, "grid", "2 tiles"),
    "squads": (301, 61, ONE_SMALL_TEAM, "grid", "[3-8] tiles"),
    "two_panels": (1333, 3, RTX, "grid", "1 tile"),
    "squads_two_panels": (1189, 21, RTX, "grid", "[3-8] tiles"),
    "bulk": (330, 235, few_blocks(24), "grid", TALL + ", 4 waves"),
    "bulk_odd": (717, 63, few_blocks(96), "grid", TALL),
    "bulk_short_ring": (2046, 61, {}, "grid", "2 " + TALL),
}


def direct(hidden, batch, blocks, units):
    return hidden, batch, one_cluster(blocks, True), "cluster", f"of {units} units.*direct"


# A cluster's backward pass has fewer shapes than its forward one.
DIRECT = {
    "direct_block": (100, 7, {"only": (DIRECT_SHAPES[0], 1)}, "block", "direct"),
    "direct_odd_block": (37, 5, {"only": (DIRECT_SHAPES[0], 1)}, "block", "direct"),
    "direct_cluster": direct(201, 3, 7, 32),
    "direct_cluster_of_pairs": direct(224, 7, 7, 32),
    "direct_large_blocks": direct(250, 4, 4, 64),
    "direct_large_pairs": direct(172, 7, 3, 64),
    "direct_second_chunks": direct(301, 7, 5, 64),
    "direct_two_tiles": direct(256, 13, 4, 64),
}


def streamed(hidden, batch, nth, units, tiles):
    limits = {"only": (STREAMED_SHAPES[nth], tiles)}
    return hidden, batch, limits, "grid", f"of {units} units, {tiles} tile"


# These differ only in their sizes, so each runs with few cells. No ring holds a whole slab.
STREAMED = {
    "streamed_16": streamed(1101, 45, 0, 16, 2),
    "streamed_24": streamed(1160, 61, 1, 24, 2),
    "streamed_32": streamed(1160, 29, 2, 32, 1),
    "streamed_32_tall": streamed(1102, 131, 3, 32, 2),
    "streamed_64": streamed(1152, 21, 4, 64, 2),
}
EVERY_SHAPE = SHAPES | DIRECT | STREAMED


def require(shape):
    hidden, _, limits, kernel, _ = EVERY_SHAPE[shape]
    device = _native.device(_native.platform_of(jax.devices()[0]))
    cluster = limits["clusters"].index(1) if kernel == "cluster" else 0
    if not device["tensor_cores"] or (cluster and not device["clusters"][cluster]):
        pytest.skip(f"this card has no such {kernel} kernel")
    if shape.startswith("bulk") and not device["warpgroups"]:
        pytest.skip("this card has no warpgroup MMA")
    if shape in DIRECT and not device["roles_apart"]:
        pytest.skip("this card cannot move registers between warps")
    if kernel == "grid" and device["multiprocessors"] < (hidden + 63) // 64 * 4:
        pytest.skip("this card has too few multiprocessors")
    whole_second_panel = shape in ("cluster_two_panels", "two_large_blocks", "bulk_short_ring")
    roomy = whole_second_panel or shape in ("wide", "streamed_32_tall", "streamed_64")
    if roomy and device["shared_bytes"] < 200 * 1024:
        pytest.skip("this card has too little shared memory")
