"""How types, numbers and elementwise operations are written in a row kernel's text.

The operation `x` is the function `op_x` of native/gpu/rows/operations.cuh.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrnn._rows.arrays import LaxFunction
from jaxrnn._step.operations import OPERATIONS, of_primitive
from jaxrnn._step.step import Value

_NARROW = {np.dtype("float16"): "Half", np.dtype(jnp.bfloat16): "Bfloat16"}
# The type in which a kernel holds each dtype.
TYPES: dict[np.dtype, str] = {
    np.dtype("bool"): "bool",
    np.dtype("float32"): "float",
    np.dtype("float64"): "double",
    np.dtype("complex64"): "Complex<float>",
    np.dtype("complex128"): "Complex<double>",
    **dict.fromkeys(_NARROW, "float"),
    **{np.dtype(f"{u}int{n}"): f"{u}int{n}_t" for u in ("", "u") for n in (8, 16, 32, 64)},
}
FUSES = (np.dtype("float32"), np.dtype("float64"))  # a product and a sum into one operation
COMPLEX = LaxFunction.LINEAR | {
    "abs", "add", "div", "eq", "exp", "log", "mul", "ne", "neg", "select_n", "stop_gradient", "sub",
}  # fmt: skip

# The cycles until a result is ready, and the instructions that it takes, by `Op.cost`.
_COSTS = {"cheap": (4, 1), "quotient": (36, 8), "curve": (50, 13), "libm": (110, 28)}


def is_spelled(name: str) -> bool:
    """Of a primitive that is none of `expansions`."""
    if name in LaxFunction.NAMES or name == "lgamma":
        return True
    op = of_primitive(name)
    return op is not None and op.runs_on_kernels and not op.across_units and name != "rounded"


def function_of(value: Value) -> str:
    if value.op == "round":
        return "rint" if value.params[0] == lax.RoundingMethod.TO_NEAREST_EVEN else "round"
    return str(value.params[0].name) if value.op == "laxfunction" else value.op


def cost(name: str, dtype: np.dtype) -> tuple[int, int]:
    latency, instructions = _COSTS[OPERATIONS[name].cost if name in OPERATIONS else "cheap"]
    if dtype.kind in "iu" and name in ("div", "rem"):
        return 60, 15
    parts = 3 if dtype.kind == "c" and name not in LaxFunction.LINEAR else 1
    wide = 2 if dtype.name in ("float64", "complex128") else 1
    rounds = dtype in _NARROW
    return latency * wide * min(parts, 2) + 12 * rounds, instructions * wide**2 * parts + 2 * rounds


def seldom_run(name: str, dtype: np.dtype) -> int:
    """Instructions that are compiled too: a library's rare cases, and rounding on older cards."""
    is_long = name in OPERATIONS and OPERATIONS[name].cost == "libm"
    return 3 * cost(name, dtype)[1] * is_long + 12 * (dtype in _NARROW)


def words(dtype: np.dtype) -> int:
    """How many registers hold one number."""
    return max(dtype.itemsize // 4, 1)


def held(dtype: np.dtype) -> np.dtype:
    return FUSES[0] if dtype in _NARROW else dtype


def in_memory(dtype: np.dtype) -> str:
    return _NARROW.get(dtype, TYPES[dtype])


def widened(text: str, dtype: np.dtype) -> str:
    return f"to_float({text})" if dtype in _NARROW else text


def narrowed(text: str, dtype: np.dtype) -> str:
    return f"from_float<{_NARROW[dtype]}>({text})" if dtype in _NARROW else text


def rounded(text: str, dtype: np.dtype) -> str:
    return f"rounded<{_NARROW[dtype]}>({text})" if dtype in _NARROW else text


def literal(number: complex, dtype: np.dtype) -> str:
    if dtype.kind == "b":
        return "true" if number else "false"
    if dtype.kind in "iu":
        whole = int(number.real)
        return f"{TYPES[dtype]}({whole if abs(whole) < 2**31 else f'{whole % 2**64}ul'})"
    if dtype.kind == "c":
        part = np.finfo(dtype).dtype
        return f"({TYPES[dtype]}{{{literal(number.real, part)}, {literal(number.imag, part)}}})"
    real = float(np.asarray(number.real).astype(dtype))
    if not math.isfinite(real):
        return f"{TYPES[dtype]}(bits_as<float>({np.float32(real).view(np.uint32):#x}u))"
    return repr(real) + "f" * (TYPES[dtype] == "float")


def neutral(join: str, dtype: np.dtype) -> float:
    """The number that the operation `join` leaves any other unchanged with."""
    if join in ("add", "mul", "or", "xor"):
        return int(join == "mul")
    if dtype.kind == "b":
        return join != "max"
    if dtype.kind not in "iu":
        return -math.inf if join == "max" else math.inf
    limits = np.iinfo(dtype)
    return {"max": limits.min, "min": limits.max, "and": -1 if limits.min else limits.max}[join]
