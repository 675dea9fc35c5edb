"""Descriptions of NVIDIA cards, as the planner takes them."""


def card(multiprocessors, shared_kib, clusters=(), warpgroups=False):
    return {
        "multiprocessors": multiprocessors,
        "shared_bytes": shared_kib * 1024,
        "tensor_cores": True,
        "cooperative": True,
        "clusters": [*clusters, *[0] * (17 - len(clusters))],
        "warpgroups": warpgroups,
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
