"""Writes the programs that the C++ checks run, in the form that cells.cc reads.

Usage: write_programs.py OUTPUT
"""

import itertools
import sys
from pathlib import Path

import jax

sys.path.append(str(Path(__file__).resolve().parents[1]))

import cells

from jaxrnn._cells import named, program
from jaxrnn._cells.cell import Cell, Kind

DTYPES = ("float16", "bfloat16", "float32", "float64")  # in the order of Dtype


def _linear(products, gates, states, inputs):
    """Like ReLU it works alike at any scale, and it has enough gates for the bulk shapes."""
    a, b, c = (p + x for p, x in zip(products, gates, strict=True))
    v = 0.5 * states[1] + a
    u = 0.25 * (states[0] + v) + 0.5 * (b - jax.nn.relu(c))
    return [u, v], [u]


def form_of(name, dtype, resets):
    # The clip is low enough for a few steps to reach it.
    own = {"peephole": named.lstm(0.6).cell, "linear": Cell("linear", 3, _linear)}
    form = cells.form_of("lstm" if name == "linear" else name, dtype, resets)
    if name not in own:
        return form
    cell = named.with_resets(own[name]) if resets else own[name]
    return form._replace(cell=cell, vectors=0 if name == "linear" else form.vectors)


def lines_of(name, dtype, resets):
    form = form_of(name, dtype, resets)
    moving = tuple(i.dtype != bool for i in form.inputs)
    every, none = (True,) * len(form.outputs), (False,) * len(form.outputs)
    held = sum(i.kind is Kind.HELD for i in form.inputs)
    yield name, DTYPES.index(dtype), int(resets), held, int(name in ("relu", "linear"))
    for words in (
        program.forward(form, moving, every),
        program.forward(form, None, every),
        program.backward(form, moving, every),
        program.backward(form, moving, none),
    ):
        yield len(words), *words


def main(output):
    variants = [*itertools.product((*cells.NAMED, "linear"), (False, True))]
    variants += [(name, False) for name in cells.GENERAL]
    with open(output, "w") as file:
        for (name, resets), dtype in itertools.product(variants, DTYPES):
            with jax.enable_x64(dtype == "float64"):
                for line in lines_of(name, dtype, resets):
                    print(*line, file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
