"""`fuse` and `scan`."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

import jax
from jax import lax

from jaxrnn._core import checks, jaxprs
from jaxrnn._fuse.arguments import call_with_objects
from jaxrnn._fuse.rewrite import Findings, Rewriter

P = ParamSpec("P")
R = TypeVar("R")
Carry = TypeVar("Carry")
Implementation = Literal["native", "xla"] | None

# What the nearest `fuse` around us asked for. `jit` keys its caches by it.
_asked = jax.make_user_context(None)
_asked_size = jax.make_user_context(None)


def fuse(
    fn: Callable[P, R], *, implementation: Implementation = None, chunk_size: int | None = None
) -> Callable[P, R]:
    """`fn`, with each recurrent loop in it running on the kernels.

    A recurrent loop is a `scan`, in any library and at any depth, whose floating-point carry
    depends on itself. It is taken if the carry passes through one matrix product a step, or several
    side by side, and pointwise operations. Any other stays as written, and `explain` says why.

    `fn` is traced at every call, so write `jit(fuse(fn))`; and put `fuse` inside `grad`.

    Args:
      fn: A pure function, such as a model's `apply`; or an NNX module or its method. Arrays among
        its arguments are traced, NNX objects keep their updates, and the rest is passed as it is.
      implementation: "native" raises a ValueError if a loop is left or there is none, and "xla"
        leaves them all. None takes those that the kernels speed up.
      chunk_size: In each loop that is taken, keep one carry for every so many steps, and
        recompute the rest for the gradient.
    """
    if not callable(fn):
        raise TypeError(
            f"fuse: fn is of type {type(fn).__name__}, but must be callable. "
            "Pass the function, not its result: fuse(fn)(*args)."
        )
    checks.implementation("fuse", implementation)
    chunk_size = checks.chunk_size("fuse", chunk_size)
    warned: list[bool] = []

    def warn(source: str | None) -> None:
        if not warned:
            warned.append(True)
            warnings.warn(
                f"fuse: the loop at {source} stays as written, since JAX has already "
                "differentiated it. Put fuse inside grad: grad(fuse(f)), not fuse(grad(f)).",
                stacklevel=2,
            )

    @functools.wraps(fn, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        chosen, findings = implementation or _asked.value, Findings(warn)
        eager = jax.config.values["jax_disable_jit"]
        if eager and chosen != "native":
            return fn(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if eager:  # or no scan would be traced
                stack.enter_context(jax.disable_jit(False))
            stack.enter_context(_asked(chosen))
            size = chunk_size or _asked_size.value
            stack.enter_context(_asked_size(size))
            rewriter = Rewriter(chosen, findings, jaxprs.caller(), size)
            result = call_with_objects(rewriter.run, fn, args, kwargs)
        if implementation == "native":
            findings.require_a_loop()
        return result  # type: ignore[no-any-return]

    return fused


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    implementation: Implementation = None,
    chunk_size: int | None = None,
) -> tuple[Carry, Any]:
    """`jax.lax.scan` under `fuse`. `unroll` applies only if the loop stays as written."""
    checks.implementation("scan", implementation)
    checks.chunk_size("scan", chunk_size)
    loop = functools.partial(lax.scan, f, init, xs, length, reverse, unroll)
    return fuse(loop, implementation=implementation, chunk_size=chunk_size)()
