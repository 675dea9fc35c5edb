"""Paddle's calling conventions for `sequence_expand`. `jaxrnn.compat` offers them.

A LoD is a list of levels of offsets, outermost first, and `[]` is none. It is always concrete.
"""

from collections.abc import Sequence

import jax
import numpy as np

from jaxrnn._core import checks
from jaxrnn._core.types import ArrayInput, CheckedArray, Implementation
from jaxrnn._sequence import counts, functions

Lod = Sequence[ArrayInput] | np.ndarray


def sequence_expand(
    x: ArrayInput,
    x_lod: Lod,
    y_lod: Lod,
    ref_level: int = -1,
    *,
    implementation: Implementation = None,
) -> tuple[jax.Array, list[list[int]]]:
    """Paddle's `sequence_expand`: sequence s of `x` is repeated as often as y's is long.

    Args:
      x: `[N, ...]`.
      x_lod: one level, or `[]` to make every row a sequence.
      y_lod: one level or more.
      ref_level: the level of `y_lod` whose lengths are the repeats; -1 is the last.
      implementation: as for `jaxrnn.sequence_expand`.

    Returns:
      The output and its LoD, which is `[]` if `x_lod` is.
    """
    name = "compat.sequence_expand"
    array = _read_x(name, x)
    rows = int(array.shape[0])
    x_levels, y_levels = _read_lod(name, "x_lod", x_lod, rows), _read_lod(name, "y_lod", y_lod)
    if len(x_levels) > 1:
        raise ValueError(
            f"{name}: x_lod has {len(x_levels)} levels, but may have one at most. "
            "Pass its last level: x_lod[-1:]."
        )
    if not y_levels:
        raise ValueError(
            f"{name}: y_lod is empty, but needs a level whose lengths are the repeats."
        )
    checks.count(name, "ref_level", ref_level, least=-1)
    if ref_level >= len(y_levels):
        raise ValueError(
            f"{name}: ref_level is {ref_level}, but y_lod has {len(y_levels)} levels, so it must "
            f"be from 0 to {len(y_levels) - 1}, or -1 for the last."
        )
    offsets = x_levels[0] if x_levels else None
    sequences = rows if offsets is None else len(offsets) - 1
    repeats = _repeats(name, f"y_lod[{ref_level}]", y_levels[ref_level], sequences)
    out = functions.sequence_expand(array, repeats, offsets=offsets, implementation=implementation)
    if offsets is None:
        return out, []
    return out, [np.asarray(functions.expanded_offsets(offsets, repeats)).tolist()]


def sequence_expand_as(
    x: ArrayInput, y_lod: Lod, *, implementation: Implementation = None
) -> jax.Array:
    """Paddle's `sequence_expand_as`: row s of `x` is repeated as often as y's sequence s is long.

    Args:
      x: `[N, ...]`.
      y_lod: exactly one level, of N sequences. It is also the output's LoD.
      implementation: as for `jaxrnn.sequence_expand`.
    """
    name = "compat.sequence_expand_as"
    array = _read_x(name, x)
    rows = int(array.shape[0])
    levels = _read_lod(name, "y_lod", y_lod)
    if len(levels) != 1:
        raise ValueError(
            f"{name}: y_lod has {len(levels)} levels, but must have exactly one. "
            "To choose among several, use sequence_expand with ref_level."
        )
    repeats = _repeats(name, "y_lod[0]", levels[0], rows)
    return functions.sequence_expand(array, repeats, implementation=implementation)


def _read_x(name: str, x: ArrayInput) -> CheckedArray:
    x = checks.array(name, "x", x)
    if x.ndim < 2:
        raise ValueError(
            f"{name}: x has shape {x.shape}, but Paddle needs at least two axes. "
            "Pass x[:, None], or use jaxrnn.sequence_expand."
        )
    return x


def _read_lod(name: str, argument: str, lod: Lod, rows: int | None = None) -> list[np.ndarray]:
    listed = isinstance(lod, list | tuple) or getattr(lod, "ndim", 0) == 2
    if not listed or any(np.isscalar(level) for level in lod):
        raise TypeError(
            f"{name}: {argument} is {checks.describe(lod)}, but must be a list of levels of "
            "offsets, such as [[0, 2, 5]], or [] for none."
        )
    levels = []
    for i, level in enumerate(lod):
        offsets = counts.read_offsets(name, level, rows, f"{argument}[{i}]")
        if not isinstance(offsets, np.ndarray):
            raise ValueError(
                f"{name}: {argument} is traced, but a LoD sets the output's size. Close over it, "
                "or use jaxrnn.sequence_expand with total_rows."
            )
        levels.append(offsets)
    return levels


def _repeats(name: str, argument: str, level: np.ndarray, sequences: int) -> np.ndarray:
    if len(level) < 2:
        raise ValueError(f"{name}: {argument} holds no sequence, but Paddle needs at least one.")
    if len(level) - 1 != sequences:
        raise ValueError(
            f"{name}: {argument} has {len(level) - 1} sequences, but x has {sequences}. "
            f"It needs {sequences + 1} offsets."
        )
    return np.diff(level)
