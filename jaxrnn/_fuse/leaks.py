"""Refuses a function that makes or changes a library's state while `fuse` traces it.

Haiku, Linen, Keras and NumPyro keep state outside a function's arguments and results. What is
stored there under our trace is a tracer that outlives it, and would give JAX's
`UnexpectedTracerError` at some later line. So each library's state is read before and after the
trace, and a tracer that is new is an error. NNX finds such a write itself, and only its message is
replaced. None of the libraries is imported here.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

import jax

from jaxrnn._core.types import PyTree


def _haiku(hk: ModuleType) -> PyTree:
    try:
        return hk.get_params(), hk.get_current_state(), hk.maybe_get_rng_sequence_state()
    except ValueError:  # outside `hk.transform`
        return None


def _linen(nn: ModuleType) -> PyTree:
    scope = getattr(nn.module._context.module_stack[-1], "scope", None)
    return scope and scope.root.mutable_variables()


def _keras(stateless: ModuleType) -> PyTree:
    scope = stateless.get_stateless_scope()
    unset = stateless.global_state.get_global_attribute("uninitialized_variables") or []
    return scope.state_mapping, scope.losses, [_Unset(variable) for variable in unset]


def _numpyro(primitives: ModuleType) -> PyTree:
    return [
        [vars(handler).get(name) for name in ("rng_key", "trace")]
        for handler in primitives._PYRO_STACK
    ]


class _Unset:
    """Stands for a Keras variable that was made under a trace, and has no value yet."""

    def __init__(self, variable: object) -> None:
        self.variable = variable


_KERAS = "keras.src.backend.common.stateless_scope"
# For each library's module: what reads its state, and the rest of the error.
_LIBRARIES: dict[str, tuple[Callable[[ModuleType], PyTree], str]] = {
    "haiku": (
        _haiku,
        "made Haiku parameters, changed Haiku state or drew from hk.next_rng_key, but must be "
        "pure. Wrap the transformed function's apply, not code inside hk.transform: "
        "fuse(hk.transform(f).apply).",
    ),
    "flax.linen": (
        _linen,
        "made or changed variables of a Linen module that it closes over, but must be pure. Wrap "
        "the outermost module's apply, fuse(model.apply), or put @fuse on a method of the module.",
    ),
    _KERAS: (
        _keras,
        "made or changed a Keras variable, a seed or a layer's losses, but must be pure. Build the "
        "model first, and wrap its pure form: fuse(model.stateless_call). For fit, set "
        "model.stateless_call = fuse(model.stateless_call).",
    ),
    "numpyro.primitives": (
        _numpyro,
        "has NumPyro sites, whose handlers are outside it, but must be pure. Wrap the model with "
        "its handlers, as in fuse(log_density)(model, args, kwargs, params), or wrap only the "
        "loop, and keep numpyro.sample and numpyro.param outside it.",
    ),
}
_NNX = (
    "fuse: fn changes or transforms an NNX object that it closes over, but only its arguments keep "
    "their updates. Pass the object as an argument, fuse(fn)(model, x), or wrap the module itself: "
    "fuse(model)."
)


def _traced_state(name: str) -> dict[int, object]:
    """The values in a library's state that belong to a trace, by their identities."""
    leaves = jax.tree.leaves(_LIBRARIES[name][0](sys.modules[name]))
    found: list[object] = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
    found += [leaf.variable for leaf in leaves if isinstance(leaf, _Unset)]
    return {id(value): value for value in found}


@contextlib.contextmanager
def refused() -> Iterator[None]:
    """Raises if what is traced within leaves a tracer in a library's state."""
    keras = sys.modules.get(_KERAS)
    with contextlib.ExitStack() as stack:
        if keras and not keras.in_stateless_scope():
            # The scope collects what Keras would otherwise write into the user's variables.
            stack.enter_context(keras.StatelessScope(collect_losses=True))
        names = [name for name in _LIBRARIES if name in sys.modules]
        before = {name: _traced_state(name) for name in names}
        try:
            yield
        except Exception as error:
            if "different trace level" in str(error):  # NNX has several types of error for this
                raise ValueError(_NNX) from error
            raise
        for name in names:
            if _traced_state(name).keys() - before[name].keys():
                raise ValueError(f"fuse: fn {_LIBRARIES[name][1]}")


@contextlib.contextmanager
def refused_in_attributes(objects: Iterable[object]) -> Iterator[None]:
    """Raises if what is traced within stores a tracer in an attribute of one of these objects.

    That is how a method such as NumPyro's `MCMC.run` gives its results. A pytree is passed as a
    copy, and a Keras layer holds tracers only for the length of a call, so neither is looked at.
    """
    layer = getattr(sys.modules.get("keras"), "Layer", ())
    plain = [x for x in objects if hasattr(x, "__dict__") and not isinstance(x, layer)]
    before = [(x, dict(vars(x))) for x in plain if jax.tree_util.all_leaves([x])]
    yield
    for holder, old in before:
        for name, value in vars(holder).items():
            if value is not old.get(name) and _holds_a_tracer(value):
                raise ValueError(
                    f"fuse: fn stores an array in {type(holder).__name__}.{name}, but must be "
                    "pure, as under jit. Return the array, or wrap only the pure function that "
                    "holds the loop, such as the loss or NumPyro's log_density."
                )


def _holds_a_tracer(value: object) -> bool:
    for leaf in jax.tree.leaves(value, lambda node: isinstance(node, dict)):
        if isinstance(leaf, jax.core.Tracer):
            return True
        if isinstance(leaf, dict) and _holds_a_tracer(list(leaf.values())):  # keys may not sort
            return True
    return False
