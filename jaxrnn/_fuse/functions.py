"""`fuse` and `scan`."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import EllipsisType
from typing import ParamSpec, TypeVar, cast, overload

from jax import lax

from jaxrnn._core import checks
from jaxrnn._core.types import Implementation, PyTree
from jaxrnn._fuse import linen_methods, modules
from jaxrnn._fuse.fuser import Fuser

P = ParamSpec("P")
R = TypeVar("R")
Carry = TypeVar("Carry")


@overload
def fuse(
    fn: Callable[P, R], *, implementation: Implementation = None, chunk_size: int | None = None
) -> Callable[P, R]: ...


@overload
def fuse(
    *, implementation: Implementation = None, chunk_size: int | None = None
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def fuse(
    fn: Callable[P, R] | EllipsisType = ...,
    *,
    implementation: Implementation = None,
    chunk_size: int | None = None,
) -> Callable[P, R] | Callable[[Callable[P, R]], Callable[P, R]]:
    """`fn`, with each recurrent loop in it running on the kernels.

    A recurrent loop is a `scan`, in any library and at any depth, whose floating-point carry
    depends on itself. It is taken if the carry passes only through matrix products with fixed
    weights, reductions over a row's units, and pointwise operations. On a GPU, so is almost any
    loop in which each row has a small state of its own. Any other stays as written, and `explain`
    says why.

    `fn` is traced at every call, so `jit(fuse(fn))` is the fastest; outside `jit`, each loop is
    compiled once for its shapes. `fuse` may go inside `grad`, or around a whole training step. A
    call that fuses nothing because of an obstacle warns once.

    Args:
      fn: A pure function, such as a model's `apply`; or an NNX or Equinox module, which stays a
        module with the same parameters; or a method of an NNX, Equinox or Linen module. Arrays
        among its arguments are traced, NNX objects keep their updates, and the rest is passed as it
        is. Without `fn`, the result is a decorator: `@fuse(chunk_size=64)`.
      implementation: "native" raises `NotFused` if a recurrent loop is left or there is none,
        and "xla" leaves them all. None takes those that the kernels speed up.
      chunk_size: In each recurrent loop, taken or left, keep one carry for every so many steps,
        and recompute the rest for a gradient that is taken around `fuse`. "xla" ignores it.

    A named layer within `fn`, such as `lstm`, follows both options unless it has its own.
    """
    checks.implementation("fuse", implementation)
    chunk_size = checks.chunk_size("fuse", chunk_size)
    if fn is ...:
        return functools.partial(fuse, implementation=implementation, chunk_size=chunk_size)
    if not callable(fn):
        raise TypeError(
            f"fuse: fn is of type {type(fn).__name__}, but must be callable. Pass the function, "
            "not its result: fuse(fn)(*args). Options go by name: @fuse(chunk_size=64)."
        )
    modules.refuse_hidden_weights("fuse", fn)
    fuser = Fuser(implementation, chunk_size)
    if (holder := modules.fused_with_weights(fn, fuser)) is not None:
        return holder
    return _fused_function(fn, fuser)


def fuse_quietly(fn: Callable[P, R], implementation: Implementation) -> Callable[P, R]:
    """`fuse` for a layer that promises to run any cell, so that leaving one is worth no warning."""
    return _fused_function(fn, Fuser(implementation, None, quiet=True))


def _fused_function(fn: Callable[P, R], fuser: Fuser) -> Callable[P, R]:
    @functools.wraps(fn, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        method, given = (fn.__func__, (fn.__self__, *args)) if inspect.ismethod(fn) else (fn, args)
        if given and inspect.isfunction(method) and linen_methods.is_bound_module(given[0]):
            if "compact" in attributes:  # `@nn.compact` was written above `@fuse`
                method = sys.modules["flax.linen"].compact(method)
            return cast(R, linen_methods.call_lifted(fuser, method, *given, **kwargs))
        return fuser.call(fn, args, kwargs, owner=getattr(fn, "__self__", fn))

    attributes = vars(fused)  # `fused` does not name itself, or only the collector would free `fn`
    # Lifting enters a Linen method's scope itself. This keeps Linen from doing so a second time.
    attributes["method_handler_wrapped"] = True
    return fused


def scan(
    f: Callable[[Carry, PyTree], tuple[Carry, PyTree]],
    init: Carry,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    implementation: Implementation = None,
    chunk_size: int | None = None,
) -> tuple[Carry, PyTree]:
    """`jax.lax.scan` under `fuse`. `unroll` applies only if the loop stays as written."""
    checks.implementation("scan", implementation)
    fuser = Fuser(implementation, checks.chunk_size("scan", chunk_size))
    loop = functools.partial(lax.scan, f, init, xs, length, reverse, unroll)
    return fuser.call(loop, (), {}, owner=getattr(f, "__self__", f))
