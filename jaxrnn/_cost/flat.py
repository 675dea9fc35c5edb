"""A jaxpr as one list of operations on buffers, with its calls written out."""

import dataclasses
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxrnn._core import hijax, jaxprs


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These compile to nothing: their results are their last operands.
_IDENTITIES = names(
    "copy device_put mapped_with mesh_cast name optimization_barrier pvary random_unwrap "
    "random_wrap reconsider reshard sharding_constraint stop_gradient tag"
)
# So do these, if the result has as many elements as the operand.
_RESHAPES = names(
    "broadcast_in_dim concatenate dynamic_slice pad reduce_sum reshape slice split squeeze stack "
    "unstack"
)
_CALLS = jaxprs.CALLS | names("custom_jvp_call custom_vjp_call row_loop shard_map two_ways")


def type_of(atom: Var | Literal) -> ShapedArray:
    return cast(ShapedArray, atom.aval)


def local_shape(aval: ShapedArray) -> tuple[int, ...]:
    """The shape of one device's shard, where the type has a sharding."""
    shape, sharding = getattr(aval, "shape", ()), getattr(aval, "sharding", None)
    if sharding is None or not sharding.mesh.explicit_axes:
        return shape
    return sharding.shard_shape(shape)


def local_size(aval: ShapedArray) -> int:
    return math.prod(local_shape(aval))


def local_bytes(aval: ShapedArray) -> int:
    return local_size(aval) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


@dataclasses.dataclass(eq=False)
class Buffer:
    """A value, which XLA may or may not come to store."""

    bytes: int
    varies: bool = True  # from step to step, in the body of a loop
    whole: int = 0  # the bytes of the sequence that it is one step of


@dataclasses.dataclass(eq=False)
class Instruction:
    """An equation; or, with none, a loop's reading or writing of one step of a sequence."""

    name: str
    inputs: list[Buffer]
    outputs: list[Buffer]
    eqn: JaxprEqn | None = None


def _only_reshapes(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if len(eqn.outvars) > 1 or name not in (*_RESHAPES, "convert_element_type", "transpose"):
        return False
    operand, result = type_of(eqn.invars[0]), type_of(eqn.outvars[0])
    if name == "transpose":
        order = [axis for axis in eqn.params["permutation"] if operand.shape[axis] != 1]
        return order == sorted(order) or operand.ndim == 2  # a product takes a matrix either way
    return (operand.size, operand.dtype) == (result.size, result.dtype)


def _as_gather_and_scatter(eqn: JaxprEqn) -> Jaxpr:
    """What a sparse product compiles to, from its entries, their places and its operand."""
    data, operand, result = map(type_of, (eqn.invars[0], eqn.invars[-1], eqn.outvars[0]))
    summed, batch = eqn.params.get("dimension_numbers", (((), (0,)), ((), ())))
    matrices = math.prod(data.shape[: len(batch[0])])
    depth = max(matrices * math.prod(operand.shape[axis] for axis in summed[1]), 1)
    columns = max(operand.size // depth, 1)

    def product(entries: jax.Array, places: jax.Array, x: jax.Array) -> jax.Array:
        zeros = jnp.zeros((result.size // columns, columns), x.dtype)
        return zeros.at[places].add(entries * x[places]) if x.size and zeros.size else zeros

    shapes = (data.size, 1), (data.size,), (depth, columns)
    dtypes = result.dtype, jnp.int32, result.dtype
    return jax.make_jaxpr(product)(*map(jax.ShapeDtypeStruct, shapes, dtypes))


def flatten(closed: Jaxpr, inputs: Sequence[Buffer], ops: list[Instruction]) -> list[Buffer]:
    """Appends the jaxpr's operations to `ops`, and returns its results."""
    jaxpr, _ = jaxprs.opened(closed)
    known = {v: Buffer(local_bytes(v.aval), varies=False) for v in jaxpr.constvars}
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: jaxprs.Arrays) -> list[Buffer]:
        return [Buffer(0, varies=False) if isinstance(a, Literal) else known[a] for a in atoms]

    for eqn in hijax.equations(jaxpr):
        name, given = eqn.primitive.name, read(eqn.invars)
        if not eqn.outvars:
            continue
        if name in _IDENTITIES:
            results = given[-len(eqn.outvars) :]
        elif _only_reshapes(eqn):
            results = given[:1]
        elif name in _CALLS:
            results = flatten(next(iter(jaxprs_in_params(eqn.params))), given, ops)
        elif name in jaxprs.SPARSE_PRODUCTS:
            results = flatten(_as_gather_and_scatter(eqn), [*given[:2], given[-1]], ops)
        else:
            varies = any(buffer.varies for buffer in given)
            results = [Buffer(local_bytes(v.aval), varies) for v in eqn.outvars]  # type: ignore[arg-type]
            ops.append(Instruction(name, given, results, eqn))
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)
