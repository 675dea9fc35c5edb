"""Opens another library's elementwise primitive, through the rules that the library gave JAX.

Its value comes from its lowering rule, which is what runs under `jit`, and its derivative from its
JVP rule. Example: a spike that lowers to `compare GE` and `convert`, and has a surrogate gradient,
becomes `(v >= 0).astype(v.dtype)` with that gradient as its `custom_jvp`.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jax.extend.mlir import ir

from jaxrnn._core import jaxprs
from jaxrnn._core.explain import DESCRIBERS
from jaxrnn._core.jaxprs import Obstacle
from jaxrnn._fuse.graph import LAYOUTS
from jaxrnn._step.operations import of_primitive

# The operations of StableHLO and CHLO that have another name in `lax`.
_RENAMED = {
    "and": "bitwise_and",
    "cosine": "cos",
    "divide": "div",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "maximum": "max",
    "minimum": "min",
    "multiply": "mul",
    "negate": "neg",
    "not": "bitwise_not",
    "or": "bitwise_or",
    "power": "pow",
    "remainder": "rem",
    "sine": "sin",
    "subtract": "sub",
    "xor": "bitwise_xor",
}
_OTHERS: dict[str, Callable[..., Array]] = {
    "round_nearest_afz": lax.round,
    "round_nearest_even": jnp.rint,
    "select": lax.select,
}
_TYPED = ("broadcast_in_dim", "constant", "convert", "reshape")  # these read their result's type
_TYPE_PREFIXES = {"bf": "bfloat", "f": "float", "i": "int", "ui": "uint"}


def opened(eqn: JaxprEqn) -> Callable[..., Sequence[Array]] | None:
    """The equation as a function of JAX's own operations; None if it cannot be written so."""
    if not _may_be_foreign(eqn):
        return None
    written = functools.partial(_bound, eqn)
    try:  # the library's rules, which may raise anything
        module, mapped = _lowered(eqn), _mapped(eqn)
        is_differentiable = _is_differentiable(eqn)
    except Exception:
        return None
    try:
        closed = _as_jaxpr(module, eqn)
    except Obstacle:
        return None
    # A batching rule that does more than the primitive does would be lost under a later `vmap`.
    if not _names(mapped) <= {eqn.primitive.name, *_names(closed), *LAYOUTS, *jaxprs.CALLS}:
        return None
    value = jaxpr_as_fun(closed)
    if not is_differentiable:
        return value

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        return jax.jvp(
            lambda some: written(*jaxprs.replaced(primals, some)),
            [{i: primals[i] for i in moving}],
            [moving],
        )

    function = jax.custom_jvp(lambda *operands: list(value(*operands)))
    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _bound(eqn: JaxprEqn, *operands: Array) -> list[Array]:
    return list(jaxprs.bind(eqn, operands))


def _may_be_foreign(eqn: JaxprEqn) -> bool:
    """Whether its primitive is not JAX's or ours, and it has an elementwise one's shapes."""
    primitive, name = eqn.primitive, eqn.primitive.name
    is_known = of_primitive(name) or name in LAYOUTS or primitive in DESCRIBERS
    if is_known or getattr(lax, f"{name.replace('-', '_')}_p", None) is primitive:
        return False
    if eqn.effects or any(True for _ in jaxprs_in_params(eqn.params)):
        return False
    shapes = [{getattr(v.aval, "shape", None) for v in some} for some in (eqn.invars, eqn.outvars)]
    return len(shapes[1]) == 1 and shapes[1] <= shapes[0]


def _is_differentiable(eqn: JaxprEqn) -> bool:
    try:
        jaxprs.derivative(eqn)
    except NotImplementedError:  # it has no rule, so the program never differentiates it
        return False
    return True


def _mapped(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The equation under `vmap`; None if it has no rule for that."""

    def mapped(*operands: Array) -> list[Array]:
        return jax.vmap(functools.partial(_bound, eqn))(*(lax.broadcast(x, [2]) for x in operands))

    try:
        return jax.make_jaxpr(mapped)(*jaxprs.types_of(eqn.invars))
    except NotImplementedError:
        return None


def _names(closed: ClosedJaxpr | None) -> set[str]:
    eqns = closed.jaxpr.eqns if closed else ()
    return {inner.primitive.name for eqn in eqns for inner in jaxprs.nested(eqn)}


def _lowered(eqn: JaxprEqn) -> ir.Module:
    """What the equation lowers to on the default device."""
    avals = jaxprs.types_of(eqn.invars)
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        lowered = jax.jit(functools.partial(_bound, eqn), keep_unused=True).lower(*types)
    return cast(ir.Module, lowered.compiler_ir())


def _as_jaxpr(module: ir.Module, eqn: JaxprEqn) -> ClosedJaxpr:
    """The equation's module, read back. Raises an `Obstacle` unless it is elementwise."""
    functions = {ir.StringAttr(op.attributes["sym_name"]).value: op for op in module.body}

    def call(name: str, arguments: Sequence[Array]) -> list[Array]:
        (block,) = functions[name].regions[0].blocks
        known = dict(zip(block.arguments, arguments, strict=True))
        *operations, last = (op.operation for op in block.operations)
        for op in operations:
            operands = [known[value] for value in op.operands]
            if op.name == "func.call":
                results = call(ir.FlatSymbolRefAttr(op.attributes["callee"]).value, operands)
            else:
                results = [_operation(op, operands)]
            known.update(zip(op.results, results, strict=True))
        return [known[value] for value in last.operands]

    def main(*operands: Array) -> list[Array]:
        return list(map(jaxprs.conform, call("main", operands), jaxprs.types_of(eqn.outvars)))

    return jax.make_jaxpr(main)(*jaxprs.types_of(eqn.invars))


def _operation(op: ir.Operation, operands: Sequence[Array]) -> Array:
    """The result of one operation of StableHLO or CHLO."""
    (dialect, _, name), attributes = op.name.partition("."), op.attributes
    if name == "compare" and "TOTALORDER" not in str(op):
        direction = str(attributes["comparison_direction"]).lower()
        (name,) = re.findall(r"\b(eq|ne|lt|le|gt|ge)>", direction)
    name = _RENAMED.get(name, name)
    is_known = name in (*_RENAMED.values(), *_OTHERS, *_TYPED) or of_primitive(name)
    if dialect not in ("chlo", "stablehlo") or not is_known or name == "reduce_precision":
        raise Obstacle(op.name)
    result = ir.RankedTensorType(op.result.type)
    shape, dtype = tuple(result.shape), _dtype(result.element_type)
    if name == "constant":
        dense = ir.DenseElementsAttr(attributes["value"])
        if not dense.is_splat:
            raise Obstacle("a constant that is an array")
        number = dense.get_splat_value().value  # type: ignore[attr-defined]
        return lax.full(shape, np.array(number).astype(dtype))
    if name == "convert":
        return lax.convert_element_type(operands[0], dtype)
    if name == "reshape":
        return lax.reshape(operands[0], shape)
    if name == "broadcast_in_dim":
        axes = list(ir.DenseI64ArrayAttr(attributes["broadcast_dimensions"]))
        return lax.broadcast_in_dim(operands[0], shape, axes)
    return (_OTHERS.get(name) or getattr(lax, name))(*operands)


def _dtype(element: ir.Type) -> np.dtype:
    """Example: bfloat16 for `bf16`."""
    if not (found := re.fullmatch(r"(bf|f|i|ui)(1|8|16|32|64)", str(element))):
        raise Obstacle(f"numbers of type {element}")
    return jnp.dtype(bool if found[2] == "1" else _TYPE_PREFIXES[found[1]] + found[2])
