"""What `fuse` tells its user: the records of loops that stay, its warnings and its errors."""

import dataclasses
import enum
from collections.abc import Callable, Iterable

from jax.core import ShapedArray

from jaxrnn._core.asked import NotFused
from jaxrnn._core.explain import Record


class Cause(enum.Enum):
    """Why a loop stays as written. This decides who is told, besides `explain`."""

    OBSTACLE = enum.auto()  # "native" raises, and the default warns if nothing else was fused
    BUG = enum.auto()  # an error in jaxrnn; the default always warns
    SPEED = enum.auto()  # the default is silent
    WHILE_LOOP = enum.auto()  # "native" accepts it, and the default treats it as an obstacle
    OUTER = enum.auto()  # an obstacle only if none of the loops within it is recurrent
    EXPECTED = enum.auto()  # training, no recurrence, or the user's own choice: nobody is told


def listed(obstacles: Iterable[str]) -> str:
    """One reason that gives each obstacle once, numbered if there are several."""
    first, *others = dict.fromkeys(obstacles)
    return ". ".join(f"({i}) {o}" for i, o in enumerate([first, *others], 1)) if others else first


@dataclasses.dataclass(frozen=True)
class Left:
    """The note on a loop that stays as written. Calling it gives the record for `explain`."""

    cause: Cause
    reason: str
    source: str | None
    op: str = "scan"

    def __call__(self, _: ShapedArray) -> Record:
        return Record(self.op, "xla", "as written", self.reason, 0, 0, source=self.source)

    def error(self) -> NotFused:
        return NotFused(
            f'fuse: implementation="native" cannot take the loop at {self.source}: {self.reason}. '
            "implementation=None leaves such a loop as written."
        )

    def warning(self) -> str:
        stays = f"the loop at {self.source} stays as written"
        if self.cause is Cause.BUG:
            return (
                f"fuse: {stays}: {self.reason}. Its results are not affected. Please report this, "
                'with the traceback that implementation="native" gives.'
            )
        return (
            f"fuse: no loop was fused, and {stays}: {self.reason}. jaxrnn.explain lists every "
            'loop. If this is meant, pass implementation="xla".'
        )


_REFUSED_BY_NATIVE = (Cause.OBSTACLE, Cause.SPEED)


@dataclasses.dataclass
class Findings:
    """What one call of a fused function has met. With no `warn`, it neither warns nor raises."""

    implementation: str | None
    warn: Callable[[Left], None] | None
    fused: bool = False  # something runs on the kernels, if only a named layer
    decided: bool = False  # a loop was taken or is empty, or an inner `fuse` has seen to one
    left: list[Left] = dataclasses.field(default_factory=list)

    @property
    def strict(self) -> bool:
        return self.implementation == "native" and self.warn is not None

    def add(self, left: Left) -> None:
        """Says at once what cannot wait: a custom rule's loops are met after the call is over."""
        if self.strict and left.cause in _REFUSED_BY_NATIVE:
            raise left.error()
        self.left.append(left)
        if self.warn and self.implementation is None and left.cause is Cause.BUG:
            self.warn(left)

    def merge(self, other: "Findings") -> None:
        self.fused |= other.fused
        self.decided |= other.decided
        for left in other.left:
            self.add(left)

    def _first(self, *causes: Cause) -> Left | None:
        return next((left for cause in causes for left in self.left if left.cause is cause), None)

    def warn_if_nothing_was_fused(self) -> None:
        if not self.warn or self.implementation or self.fused or self._first(Cause.BUG):
            return
        left = self._first(Cause.OBSTACLE, Cause.WHILE_LOOP)
        if not (left or self.decided or self._first(Cause.SPEED)):
            left = self._first(Cause.OUTER)
        if left:
            self.warn(left)

    def require_a_loop(self) -> None:
        if self.decided:
            return
        if outer := self._first(Cause.OUTER):
            raise outer.error()
        raise NotFused(
            'fuse: implementation="native" found no recurrent loop: a scan whose floating-point '
            "carry depends on itself. A Python loop, a while_loop or a training loop is not one."
        )
