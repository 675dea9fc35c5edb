"""One call of a fused function: traces it, rewrites its loops, and reports."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax

from jaxrnn._core import asked, jaxprs
from jaxrnn._core.types import Implementation
from jaxrnn._fuse import eager, leaks
from jaxrnn._fuse.findings import Cause, Findings, Left
from jaxrnn._fuse.nnx_objects import call_with_objects
from jaxrnn._fuse.rewrite import Rewriter

R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class Fuser:
    """The options of a `fuse`, and the kinds of warning that it has given, each only once."""

    implementation: Implementation
    chunk_size: int | None
    quiet: bool = False  # gives no warning for a call that fuses nothing
    warned: set[Cause] = dataclasses.field(default_factory=set, compare=False, repr=False)

    def _warn(self, left: Left) -> None:
        if left.cause not in self.warned:
            jaxprs.warn_the_caller(left.warning())
            self.warned.add(left.cause)

    def call(
        self,
        fn: Callable[..., R],
        args: Sequence[object],
        kwargs: Mapping[str, object],
        owner: object,
    ) -> R:
        """`fn(*args, **kwargs)`. `owner` is the user's object, which may keep arrays alive."""
        chosen, size = asked.implementation(self.implementation), asked.chunk_size(self.chunk_size)
        no_jit = jax.config.values["jax_disable_jit"]
        if no_jit and chosen != "native":
            return fn(*args, **kwargs)
        findings = Findings(chosen, self._warn)
        rewriter = Rewriter(findings, jaxprs.caller(), size)
        with contextlib.ExitStack() as stack:
            if no_jit:  # or no scan would be traced
                stack.enter_context(jax.disable_jit(False))
            stack.enter_context(asked.by_fuse(chosen, size))
            is_eager = eager.is_eager()
            stack.callback(eager.in_eager_call.reset, eager.in_eager_call.set(is_eager))
            if is_eager:  # under `jit`, such a tracer would be there without `fuse` too
                stack.enter_context(leaks.refused_in_attributes([owner, *args, *kwargs.values()]))
            run = functools.partial(eager.run, rewriter, owner) if is_eager else rewriter.run
            result: R = call_with_objects(run, fn, args, kwargs)
        if self.implementation == chosen == "native":
            findings.require_a_loop()
        if not self.quiet:
            findings.warn_if_nothing_was_fused()
        return result
