"""`fuse` of something that holds weights gives something that holds the same weights.

A plain function around a module would hide them: stored in another module, it would be neither
trained nor saved. So an NNX or Equinox module becomes an instance of a subclass whose `__call__` is
fused, with the same attributes and so the same checkpoints. Any other callable pytree, and a bound
method or a `functools.partial` of a module, becomes a `Fused` pytree.
"""

import copyreg
import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxrnn._core.jaxprs import replaced
from jaxrnn._core.types import Implementation
from jaxrnn._fuse.fuser import Fuser
from jaxrnn._fuse.nnx_objects import is_nnx_object

AnyFunction = Callable[..., Any]

_KERAS_LOOPS = ("evaluate", "fit", "predict", "predict_on_batch", "test_on_batch", "train_on_batch")


def _is_instance(value: object, module: str, name: str) -> bool:
    """Whether it is of a library's class. The library is optional, and is never imported here."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_module(value: object) -> bool:
    return is_nnx_object(value) or _is_instance(value, "equinox", "Module")


def refuse_hidden_weights(caller: str, fn: AnyFunction) -> None:
    """Raises for the modules whose weights no fused object could hold."""
    if inspect.isclass(fn) and any("__call__" in vars(base) for base in fn.__mro__):
        raise TypeError(
            f"{caller}: fn is the class {fn.__name__}, so only its constructor would be fused. Put "
            "@fuse on its __call__, or pass an instance, or in Linen an instance's apply."
        )
    name = type(fn).__name__
    if _is_instance(fn, "keras", "Layer"):
        raise TypeError(
            f"{caller}: fn is a Keras {name}, whose weights would be neither trained nor saved, "
            f"but must be pure. Pass its pure form: {caller}(layer.stateless_call)."
        )
    if (
        _is_instance(getattr(fn, "__self__", None), "keras", "Model")
        and fn.__name__ in _KERAS_LOOPS
    ):
        raise TypeError(
            f"{caller}: fn is Keras's {fn.__name__}, which cannot be traced. Before you call it, "
            "set model.stateless_call = fuse(model.stateless_call)."
        )
    # A Linen module can only be called while it is bound, and is pure only if nothing is mutable.
    if _is_instance(fn, "flax.linen", "Module") and getattr(vars(fn).get("scope"), "mutable", True):
        raise TypeError(
            f"{caller}: fn is a Linen {name}, whose variables would be lost, but must be pure. "
            f"Pass the outermost module's apply: {caller}(model.apply)."
        )


def fused_with_weights(fn: AnyFunction, fuser: Fuser) -> AnyFunction | None:
    """`fn` under `fuser`, holding what `fn` holds. None if `fn` holds no weights."""
    if _is_module(fn):
        return _fused_module(fn, fuser)
    template, holders = taken_apart(fn)
    if not holders:
        return None
    if nnx := sys.modules.get("flax.nnx"):
        nnx.register_data_type(Fused)
    return Fused(fuser, template, holders)


# NNX and Equinox modules.


def _fused_module(module: Any, fuser: Fuser) -> AnyFunction:
    base: Any = type(module)
    cls, shared = _fused_class(base, fuser.implementation, fuser.chunk_size)
    shared.warned.clear()  # the class is shared, but each `fuse` may warn once
    fused: AnyFunction = object.__new__(cls)
    # The very same dict, so that `module.eval()` reaches the fused module, and what a call stores
    # on the fused module is found on the original.
    object.__setattr__(fused, "__dict__", vars(module))
    return fused


@functools.cache
def _fused_class(
    base: type, implementation: Implementation, chunk_size: int | None
) -> tuple[type, Fuser]:
    """One class for each choice, so that two fused modules of one kind have equal structures."""
    fuser = Fuser(implementation, chunk_size)

    def plain(module: Any, /, *args: object, **kwargs: object) -> object:
        return super(cls, module).__call__(*args, **kwargs)

    def call(module: object, /, *args: object, **kwargs: object) -> object:
        return _call(fuser, types.MethodType(plain, _hole), [module], args, kwargs)

    def hashed(module: Any) -> int:
        # `jax.jit(fuse(module))` hashes its function, and Equinox would hash the arrays.
        try:
            return int(super(cls, module).__hash__())
        except TypeError:
            return id(module)

    if inspect.isfunction(base.__call__):
        call = functools.wraps(base.__call__)(call)
    members = {
        "__call__": call,
        "__hash__": hashed,
        "__doc__": base.__doc__,
        "__module__": __name__,
    }
    options = {"pytree": False} if getattr(base, "_pytree__is_pytree", True) is False else {}
    metaclass = _picklable(type(base))
    cls: Any = metaclass(f"Fused{base.__name__}", (base,), members, **options)
    _recipes[cls] = (base, implementation, chunk_size)
    return cls, fuser


_recipes: dict[type, tuple[type, str | None, int | None]] = {}


def unpickle_class(base: type, implementation: Implementation, chunk_size: int | None) -> type:
    """Pickles of fused modules name this function, so it may not move or change its arguments."""
    return _fused_class(base, implementation, chunk_size)[0]


@functools.cache
def _picklable(metaclass: type) -> type:
    """A metaclass whose classes are pickled as their recipes, since no import would find them."""
    if metaclass in copyreg.dispatch_table and metaclass.__module__ == __name__:
        return metaclass
    own = type(metaclass.__name__, (metaclass,), {"__module__": __name__})
    copyreg.pickle(
        own, lambda c: (unpickle_class, _recipes[c]) if c in _recipes else c.__qualname__
    )
    return own


# Other things that hold weights.


def _hole() -> None:
    """Stands in a template for something that holds weights."""


def _is_pytree(value: object) -> bool:
    return not jax.tree_util.all_leaves([value])


def _substitute(fn: Any, change: Callable[[Any], object]) -> Any:
    """`fn`, with `change` applied to each thing in it that holds weights, or to each hole.

    For example `partial(model.encode, train=True)` gives `partial(<encode of change(model)>,
    train=True)`. Other arguments of a partial are left alone, as a closure's are.
    """
    if fn is _hole or _is_module(fn) or (callable(fn) and _is_pytree(fn)):
        return change(fn)
    if inspect.ismethod(fn) and (
        fn.__self__ is _hole or _is_module(fn.__self__) or _is_pytree(fn.__self__)
    ):
        return types.MethodType(fn.__func__, change(fn.__self__))
    if type(fn) is functools.partial:
        parts: list[Any] = [_substitute(part, change) for part in (fn.func, *fn.args)]
        keywords = {name: _substitute(value, change) for name, value in fn.keywords.items()}
        return functools.partial(parts[0], *parts[1:], **keywords)
    return fn


def taken_apart(fn: AnyFunction) -> tuple[AnyFunction, list[object]]:
    """A template of `fn` with a hole for each thing in it that holds weights, and those things."""
    holders: list[object] = []

    def take(holder: object) -> AnyFunction:
        holders.append(holder)
        return _hole

    return _substitute(fn, take), holders


def filled(template: AnyFunction, holders: Iterable[object]) -> Any:
    """The inverse of `taken_apart`."""
    remaining = iter(holders)
    return _substitute(template, lambda _: next(remaining))


def _call(
    fuser: Fuser,
    template: AnyFunction,
    holders: Sequence[object],
    args: Sequence[object],
    kwargs: dict[str, object],
) -> object:
    """NNX objects become arguments, so that they keep their updates; the rest is closed over."""
    leaves, structure = jax.tree.flatten(list(holders), is_nnx_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_nnx_object(leaf)}

    def fn(objects: dict[int, object], /, *args: object, **kwargs: object) -> object:
        own = jax.tree.unflatten(structure, replaced(leaves, objects)) if objects else holders
        return filled(template, own)(*args, **kwargs)

    return fuser.call(fn, (objects, *args), kwargs, owner=holders[0])


@jax.tree_util.register_pytree_with_keys_class
class Fused:
    """A fused callable, whose leaves and attributes are those of the original."""

    def __init__(self, fuser: Fuser, template: AnyFunction, holders: Sequence[object]) -> None:
        self._fuser, self._template, self._holders = fuser, template, holders

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return _call(self._fuser, self._template, self._holders, args, kwargs)

    @property
    def __wrapped__(self) -> Any:
        return filled(self._template, self._holders)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return f"fuse({self.__wrapped__!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], "_FusedStructure"]:
        # A pytree gives its own children, so that the paths in its checkpoints stay.
        root = self._holders[0] if self._template is _hole else self._holders
        children, structure = jax.tree.flatten_with_path(root, lambda node: node is not root)
        return [(path[0], c) for path, c in children], _FusedStructure(
            self._fuser, self._template, structure
        )

    @classmethod
    def tree_unflatten(cls, static: "_FusedStructure", children: Iterable[object]) -> "Fused":
        root = static.structure.unflatten(children)
        return cls(static.fuser, static.template, [root] if static.template is _hole else root)


@dataclasses.dataclass(frozen=True)
class _FusedStructure:
    fuser: Fuser
    template: AnyFunction
    structure: jax.tree_util.PyTreeDef
