"""Casts to narrower float types in a loop's body, and the gradients that pass through them.

Take `h @ r.astype(float16)`, with r in float32. The loop as written casts each step's gradient of r
back, and sums those in float32. If the cast simply moved out of the loop, that sum would be taken
in float16, and overflow. So `SimpleGraph` delays the cast: what does not vary is computed in the
wide type, rounded, and cast only at the end. Whatever uses it at each step then takes the
`wide_source`, and sums its gradient in that type.
"""

import string
from collections.abc import Sequence

import jax
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike

from jaxrnn._core import jaxprs
from jaxrnn._dense.products import contract
from jaxrnn._fuse.graph import LAYOUTS, REDUCTIONS, Node, Tensor, wide_source
from jaxrnn._step.operations import of_primitive
from jaxrnn._step.rounding import loses_range

_PRODUCTS = frozenset({"conv_general_dilated", "dot_general"})
_ALONG_AXES = REDUCTIONS | LAYOUTS | {"cumsum", "dynamic_update_slice", "gather", "pad", "rev"}


def can_widen(eqn: JaxprEqn) -> bool:
    """Whether the equation computes the same function in any float type."""
    avals = [variable.aval for variable in (*eqn.invars, *eqn.outvars)]
    real = all(jaxprs.is_float(aval) or not jaxprs.is_inexact(aval) for aval in avals)
    op = of_primitive(name := eqn.primitive.name)
    return real and (op.any_type if op else name in _ALONG_AXES | _PRODUCTS)


def in_wide_type(eqn: JaxprEqn, *operands: Array) -> list[Array]:
    """The equation's results, computed in the widest float type among these operands."""
    floats = [jax.typeof(x) for x in operands if jaxprs.is_float(jax.typeof(x))]
    wide = max((aval.dtype for aval in floats), key=lambda dtype: dtype.itemsize)
    if eqn.primitive.name in _PRODUCTS:
        eqn = eqn.replace(params=eqn.params | {"preferred_element_type": wide})
    return list(jaxprs.bind(eqn, [_as(x, wide) for x in operands]))


def _as(x: Array, dtype: DTypeLike) -> Array:
    return lax.convert_element_type(x, dtype) if jaxprs.is_float(jax.typeof(x)) else x


def may_overflow(values: Sequence[Tensor]) -> bool:
    """Whether any value was cast from a type that holds larger numbers, and so larger sums."""
    return any((wide := wide_source(v)) and loses_range(wide.dtype, v.dtype) for v in values)


def with_wide_sums(node: Node, operands: Sequence[Array]) -> list[Array] | None:
    """The results of a node that varies, given the `wide_source` of each input that has one.

    None if the node is better given its inputs as they were. A product in bfloat16 is: it sums
    in float32 anyway, and rounding that sum once loses nothing.
    """
    eqn, result = node.eqn, node.outputs[0]
    if not can_widen(eqn) or (node.name in _PRODUCTS and not may_overflow(node.inputs)):
        return None
    if node.name != "dot_general" or any(v.dtype != result.dtype for v in node.inputs):
        wide = in_wide_type(eqn, *operands)
        return [_as(y, v.dtype) for y, v in zip(wide, node.outputs, strict=True)]
    order = 1 if node.inputs[0].varying else -1  # so that the weights come second
    *letters, of_result = _letters(node)
    (x, weights), sharding = operands[::order], result.aval.sharding
    spec = f"{','.join(letters[::order])}->{of_result}"
    placed = sharding if sharding.mesh.explicit_axes else None
    return [contract(spec, x, weights, eqn.params["precision"], placed)]


def _letters(node: Node) -> tuple[str, str, str]:
    """The subscripts of a `dot_general`'s two inputs and its result, as `einsum` takes them."""
    summed, batch = node.params["dimension_numbers"]
    rank, other_rank = (len(value.shape) for value in node.inputs)
    left = string.ascii_letters[:rank]
    paired = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    right = "".join(string.ascii_letters[paired.get(a, rank + a)] for a in range(other_rank))
    free = [c for c in left + right if (c in left) != (c in right)]
    return left, right, "".join([*(left[axis] for axis in batch[0]), *free])
