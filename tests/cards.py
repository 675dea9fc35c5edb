"""Descriptions of cards, as the planner takes them."""

import contextlib
from unittest import mock

from jaxrnn._runtime import native


def card(multiprocessors, shared_kib, clusters=(), warpgroups=False):
    return {
        "multiprocessors": multiprocessors,
        "shared_bytes": shared_kib * 1024,
        "tensor_cores": True,
        "cooperative": True,
        "clusters": [*clusters, *[0] * (17 - len(clusters))],
        "warpgroups": warpgroups,
        "matrix_cores": "Mma",
    }


_H100_CLUSTERS = [0, 0, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7]

CARDS = {
    "h100": card(132, 227, _H100_CLUSTERS, warpgroups=True),
    "smaller_hopper": card(114, 227, [0, 0, 57, 35, 26, 21, 14, 14, 13, *[7] * 6, 6, 6], True),
    "a100": card(108, 163),
    "rtx_4090": card(128, 99),
    "rtx_3060": card(28, 99),
    "small_clusters": card(170, 99, [0, 0, 85, 55, 40, 33, 22, 22, 20]),
}
T4 = card(40, 64) | {"tensor_cores": False, "matrix_cores": "MmaFloat16"}
# Hopper under AMD's limits, as `python -m benchmarks --device-limits amd` has it.
AMD = card(104, 64) | {"tensor_cores": False}


def amd_card(architecture, multiprocessors):
    limits = native.modules["plan"].amd_limits(architecture)
    return AMD | limits | {"multiprocessors": multiprocessors}


@contextlib.contextmanager
def as_if_on(device, platform="cuda"):
    """Programs are traced and explained as on a card of that description. None can run."""
    stand_ins = {"platform_of": lambda _: platform, "why_unavailable": lambda _: None}
    with mock.patch.multiple(native, device={platform: device}.get, **stand_ins):
        yield
