"""A cell: a step of one unit, and the products with shared weights that feed it."""

from typing import NamedTuple

from jaxrnn._cells.cell import Product, accumulator
from jaxrnn._step.step import Step

__all__ = ["Cell", "Product", "accumulator"]


class Cell(NamedTuple):
    """In each step of time, every product multiplies its operand by its matrix, and `step` runs."""

    name: str
    step: Step
    products: tuple[Product, ...]
    apart: frozenset[int] = frozenset()
