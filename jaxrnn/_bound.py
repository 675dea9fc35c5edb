"""Values that the converters bind to a `Layer`, for what its options cannot otherwise say.

Pickles and exported programs store this module's path, these classes' names and fields, and the
keys of `_FORMULAS`. Add to them, and change none.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, nn

# The functions of `jax.nn` that are formulas under their own names, and take no parameter.
_PLAIN = (
    *("hard_silu", "hard_tanh", "log_sigmoid", "mish", "relu", "relu6", "selu", "silu"),
    *("soft_sign", "softplus", "sparse_plus"),
)
# Each takes x and then the `parameters` of its `Formula`.
_FORMULAS: dict[str, Callable[..., Array]] = {
    **{name: getattr(nn, name) for name in (*_PLAIN, "celu", "elu", "leaky_relu", "squareplus")},
    "affine": lambda x, slope, offset: slope * x + offset,
    "exp": jnp.exp,
    "gelu": lambda x: nn.gelu(x, approximate=False),
    "gelu_tanh": nn.gelu,
    "hard_shrink": lambda x, edge: jnp.where(jnp.abs(x) > edge, x, 0),
    "hard_sigmoid": lambda x, slope, offset: jnp.clip(slope * x + offset, 0, 1),
    "scaled_tanh": lambda x, outer, inner: outer * jnp.tanh(inner * x),
    "sigmoid": nn.sigmoid,
    "soft_shrink": lambda x, edge: x - jnp.clip(x, -edge, edge),
    "tanh": jnp.tanh,
    "tanh_shrink": lambda x: x - jnp.tanh(x),
    "thresholded_relu": lambda x, edge: jnp.where(x > edge, x, 0),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Formula:
    """An `activation` or `gate_activation` that is equal by value and is stored as data."""

    name: str
    parameters: tuple[float, ...] = ()
    clip: float | None = None  # on x's magnitude, before the formula
    mirrored: bool = False  # 1 - f(-x): a forget gate whose weights negate the input gate's

    def __call__(self, x: Array) -> Array:
        if self.clip is not None:
            x = jnp.clip(x, -self.clip, self.clip)
        formula = _FORMULAS[self.name]
        return 1 - formula(-x, *self.parameters) if self.mirrored else formula(x, *self.parameters)

    def __repr__(self) -> str:
        parts = [f"{number:g}" for number in self.parameters]
        parts += [f"clip={self.clip:g}"] if self.clip else []
        parts += ["mirrored"] if self.mirrored else []
        return f"{self.name}({', '.join(parts)})" if parts else self.name


@dataclasses.dataclass(frozen=True)
class PerDirection:
    """An option that differs between the two directions of one layer."""

    forward: object
    backward: object


@dataclasses.dataclass(frozen=True)
class Join:
    """A `merge` of the two directions of one layer: their "product" or their "mean"."""

    name: str


@dataclasses.dataclass(frozen=True)
class Undecided:
    """Stands in a `Layer`'s options for an argument that the user has yet to give.

    A converter binds it where the default would give other numbers than the source, and no error:
    as the `time_major` of a source that was not batch first, and as the `lengths` or the "state"
    that the source computes outside the layer.
    """

    source: str  # what is known of it, such as "a PyTorch module with batch_first=False"


# The functions of `jax.nn` that have a formula.
JAX_FUNCTIONS = {
    **{name: Formula(name) for name in ("sigmoid", "tanh", *_PLAIN)},
    "celu": Formula("celu", (1.0,)),
    "elu": Formula("elu", (1.0,)),
    "gelu": Formula("gelu_tanh"),
    "hard_sigmoid": Formula("hard_sigmoid", (1 / 6, 0.5)),
    "identity": Formula("affine", (1.0, 0.0)),
    "leaky_relu": Formula("leaky_relu", (0.01,)),
    "sparse_sigmoid": Formula("hard_sigmoid", (0.5, 0.5)),
    "squareplus": Formula("squareplus", (4.0,)),
}


def for_direction(options: dict[str, Any], direction: int) -> dict[str, Any]:
    """`options` as direction 0 or 1 sees them."""
    differing = {name: v for name, v in options.items() if isinstance(v, PerDirection)}
    return options | {name: (v.forward, v.backward)[direction] for name, v in differing.items()}
