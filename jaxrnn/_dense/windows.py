"""A forward pass in windows of time, with XLA's scan in the place of the kernels' backup.

The tensor cores cannot take every float32 value (native/plan/hand_over.h). Their own backup then
runs the rows that they have left, and on a large layer the two together take longer than XLA's
scan. So here the kernel runs one *window* of steps at a time, and once a window has left any row,
the later ones return at once. The host then asks whether that has happened. If so, XLA's scan runs
from the start of that window to the end of the sequence.

That wastes one window, so each is only as long as those before it have paid for. For example, 100
steps on a kernel that takes 40% of the scan's time have the windows [0, 7), [7, 25), [25, 70) and
[70, 100). Whichever of them is wasted, the whole takes as long as at most 103 steps of the scan.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrnn._core import tuning
from jaxrnn._core.types import PyTree
from jaxrnn._dense import calls, reference
from jaxrnn._dense.arrays import Recurrence, Results

Outputs = Sequence[Array | None]
States = Sequence[Array | None]


def bounds(steps: int, share: float) -> list[int]:
    """The steps at which windows begin, and then `steps`.

    `share` is the kernel's time over the scan's. A window that ends at step e and begins at b takes
    e·share + (steps - b) of the scan's steps if it is wasted.
    """
    share, found = min(share, tuning.WINDOW_MOST_SHARE), [0]
    while (begin := found[-1]) < steps:
        end = int((begin + tuning.WINDOW_WASTE * steps) / share)
        found.append(min(max(end, begin + 1), steps))
    return found


def forward(kernel: calls.Forward, bounds: Sequence[int]) -> Results:
    """The results of a time-major pass in one direction, with no lengths and no residuals.

    All windows write into the same outputs, and nothing is copied.
    """
    steps, window, scans, flags = bounds[-1], None, [], []
    for begin, end in itertools.pairwise(bounds):
        states = (window or kernel.operands).states
        scans.append(functools.partial(_by_scan, kernel, begin, states=states))
        times = (steps - end, steps - begin) if kernel.loop.reverse else (begin, end)
        window = kernel.window(times, window)
        flags.append(window.unfinished[0])
    assert window

    def finish(so_far: PyTree) -> PyTree:
        """Runs the scan from the first wasted window, and moves that number past the last one."""
        first, (outputs, _) = so_far
        return first + len(scans), lax.switch(first, scans, outputs)

    results = window.outputs, window.states
    finished = sum(flag == 0 for flag in flags)  # the windows before the one that is wasted
    with jax.disable_jit(False):
        if len(scans) == 1:  # the scan keeps nothing of the window's, and the host waits only once
            anew = functools.partial(jax.tree.map, jnp.zeros_like, window.outputs)
            results = lax.cond(finished, lambda: results, lambda: scans[0](anew()))
        else:  # a loop that runs once or never, since for a branch XLA would copy the outputs
            _, results = lax.while_loop(lambda s: s[0] < len(scans), finish, (finished, results))
    return Results(*results, kernel.shapes.residuals)


def _by_scan(kernel: calls.Forward, begin: int, outputs: Outputs, states: States) -> PyTree:
    """The steps from `begin` on, by the reference's step."""
    a = kernel.operands._replace(states=states)
    scan = functools.partial(_scan_in_place, kernel, begin, outputs)
    return reference.forward(kernel.loop, a, kernel.shapes, scan)[:2]


def _at(sequence: Array, time: Array | int) -> Array:
    return lax.dynamic_index_in_dim(sequence, time, 1, False, allow_negative_indices=False)


def _first_gates(kernel: calls.Forward, time: Array | int) -> Array:
    """One step's x·W of the first product, [V, B, D, G*H], from the form that the kernel takes."""
    a = kernel.operands
    if kernel.problem.features and a.x is not None and a.w is not None:
        return jnp.einsum("vbi,vidw->vbdw", _at(a.x, time), a.w, precision=kernel.loop.precision)
    gates = _at(a.gates[0], time)
    return gates if kernel.scales is None else gates * _at(kernel.scales, time)[..., None]


def _scan_in_place(
    kernel: calls.Forward,
    begin: int,
    outputs: Outputs,
    loop: Recurrence,
    step: Callable[[States, PyTree], PyTree],
    states: States,
    xs: PyTree,
) -> PyTree:
    """As the reference's scan, but it slices no sequence beforehand, and updates `outputs`."""
    steps, unroll = kernel.problem.steps, loop.caution.backup_unroll

    def advance(first: Array | int, count: int, states: States, outputs: Outputs) -> PyTree:
        """Runs so many steps from the `first`, and writes all their outputs at once."""
        earliest, written = steps - count - first if loop.reverse else first, {}
        for k in reversed(range(count)) if loop.reverse else range(count):
            (_, *gates), *others = jax.tree.map(functools.partial(_at, time=earliest + k), xs)
            slices = [_first_gates(kernel, earliest + k), *gates], *others
            states, (written[k], _) = step(states, jax.tree.map(lambda x: x.swapaxes(1, 2), slices))

        def update(y: Array, *new: Array) -> Array:
            block = jnp.stack(new, 1).swapaxes(2, 3)
            return lax.dynamic_update_slice_in_dim(
                y, block, earliest, 1, allow_negative_indices=False
            )

        return states, jax.tree.map(update, outputs, *map(written.get, range(count)))

    def unrolled(counted: PyTree) -> PyTree:
        turn, carry = counted
        return turn + 1, advance(turn * unroll + begin, unroll, *carry)

    # One counter, from a constant to a constant, so that XLA knows the count and the host need not
    # ask for it. `lax.scan` could not tell the step its number without a second one.
    turns, rest = divmod(steps - begin, unroll)
    carry = states, outputs
    if turns:
        _, carry = lax.while_loop(
            lambda counted: counted[0] < turns, unrolled, (np.int32(0), carry)
        )
    states, outputs = advance(steps - rest, rest, *carry) if rest else carry
    return states, (outputs, kernel.shapes.residuals)
