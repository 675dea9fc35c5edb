"""Writes the programs that the C++ checks run, in the form that cells.cc reads.

Usage: write_programs.py OUTPUT
"""

import itertools
import sys
from pathlib import Path

import jax

sys.path.append(str(Path(__file__).resolve().parents[1]))

import cells

from jaxrnn._dense import program
from jaxrnn._dense.cell import Kind, Silent

DTYPES = ("float16", "bfloat16", "float32", "float64")  # in the order of Dtype


def lines_of(name, dtype, resets):
    cell = cells.cell_of("low_clip" if name == "peephole" else name, dtype, resets)
    held = sum(i.kind is Kind.HELD for i in cell.inputs)
    yield name, DTYPES.index(dtype), int(resets), held, int(name in ("relu", "linear"))
    for words in (
        program.forward(cell, cell.floats),
        program.forward(cell, None),
        program.backward(cell, cell.floats, Silent()),
        program.backward(cell, cell.floats, Silent(outputs=tuple(range(len(cell.outputs))))),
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
