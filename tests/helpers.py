"""Random problems, the accuracy table, and proof of which kernels a program runs."""

import contextlib
import dataclasses
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from oracle import oracle

import jaxrnn
from jaxrnn._runtime import native as _native

FORWARD, BACKWARD = "jaxrnn_forward", "jaxrnn_backward"


def tolerance(dtype, precision=None):
    """The promised bound on ‖result − float64‖ / ‖float64‖, on the default back end."""
    tf32 = jax.default_backend() == "gpu" and precision != "highest"
    table = {
        "float64": 1e-12,
        "float32": 1e-3 if tf32 else 1e-5,
        "float16": 1.5e-3,
        "bfloat16": 1e-2,
    }
    return table[jnp.dtype(dtype).name]


def assert_close(actual, expected, bound):
    """Holds each leaf to a relative error of `bound`; where zeros are expected, to exact zeros."""
    leaves = jax.tree.leaves_with_path(actual)
    assert leaves
    failures = []
    for (path, a), e in zip(leaves, jax.tree.leaves(expected), strict=True):
        a, e = (np.asarray(v).astype(np.float64) for v in (a, e))
        assert a.shape == e.shape, jax.tree_util.keystr(path)
        error, size = np.linalg.norm(a - e), np.linalg.norm(e)
        if not error <= bound * size:
            failures.append(f"{jax.tree_util.keystr(path)}: {error / (size or np.nan):.2e}")
    assert not failures, f"relative errors above {bound}: {', '.join(failures)}"


def assert_same_bits(actual, expected):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        assert np.asarray(a).tobytes() == np.asarray(e).tobytes()


def kernels(program):
    """The recurrence's FFI targets that a compiled program calls, sorted, once per call."""
    return sorted(re.findall(f'custom_call_target="({FORWARD}|{BACKWARD})"', program.as_text()))


def kernels_in(fn, *args):
    """The jaxrnn FFI targets in `fn`'s lowered program, without compiling it."""
    return set(re.findall(r"custom_call @(jaxrnn_\w+)", jax.jit(fn).lower(*args).as_text()))


def compile_with(expected, fn, *args):
    """`fn` compiled for `args`, having checked that it calls exactly the `expected` kernels."""
    # On a CPU, optimising the machine code around the kernels would double the suite's time.
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    program = jax.jit(fn).lower(*args).compile(options)
    assert kernels(program) == sorted(expected)
    return program


def run_with(expected, fn, *args):
    return compile_with(expected, fn, *args)(*args)


def scratch(fn, *args):
    """The bytes of scratch memory that `fn` takes, compiled as a user would."""
    return jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def run_on_the_cpu(fn, *args):
    """For a reference: compiled quickly, and on the CPU even where the default device is a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})(*args)


def launches(implementation, layers=1, *, gradient=True):
    """The kernels of one call: a launch per layer and pass, whatever the directions."""
    return ([FORWARD, BACKWARD] if gradient else [FORWARD]) * layers * (implementation != "xla")


@contextlib.contextmanager
def restricted(limits):
    """Makes the GPU pass for a smaller card, so that the kernels of that card run."""
    module = _native.modules[_native.platform_of(jax.devices()[0])]
    module.restrict(limits)
    _native._describe.cache_clear()
    try:
        yield
    finally:
        module.restrict(None)
        _native._describe.cache_clear()


@contextlib.contextmanager
def without_row_kernels():
    """A context or a decorator, in which a GPU has only the kernels that a CPU has too."""
    with mock.patch("jaxrnn._rows.operation.PLATFORMS", ()):
        yield


def soft_gate(x):
    """A gate's activation that the oracle knows."""
    return 0.5 + jax.nn.soft_sign(x) / 2


def random_like(shapes, rng, scale=1.0):
    return jax.tree.map(lambda s: (scale * rng.uniform(-1, 1, s.shape)).astype(s.dtype), shapes)


@dataclasses.dataclass(frozen=True)
class Problem:
    """One call of a layer, with cotangents for its results. Everything is a NumPy array."""

    layer: str
    params: tuple
    x: np.ndarray
    state: object
    lengths: object
    resets: object
    cotangents: tuple
    options: dict
    mask: object = None
    reset_state: object = None

    replace = dataclasses.replace

    @property
    def arguments(self):
        rare = self.mask is not None or self.reset_state is not None
        more = (self.mask, self.reset_state) if rare else ()
        return self.params, self.x, self.state, self.lengths, self.resets, *more

    @property
    def bound(self):
        dtype = self.options.get("dtype", self.x.dtype)
        return tolerance(dtype, self.options.get("precision"))

    def function(self, implementation="native"):
        """`(*arguments) -> (y, state)`."""
        layer = functools.partial(getattr(jaxrnn, self.layer), implementation=implementation)
        return lambda params, x, state, lengths, resets, mask=None, reset_state=None: layer(
            params,
            x,
            state,
            lengths=lengths,
            resets=resets,
            mask=mask,
            reset_state=reset_state,
            **self.options,
        )

    def with_gradients(self, implementation="native", wrap=lambda f: f):
        """`(*arguments, cotangents) -> ((y, state), (dparams, dx, dstate))` of `wrap(function)`.

        The gradient of any `reset_state` is a fourth.
        """
        function = wrap(self.function(implementation))

        def both(*arguments):
            *arguments, cotangents = arguments
            end = 6 if self.reset_state is not None else len(arguments)
            results, pull = jax.vjp(
                lambda *a: function(*a[:3], *arguments[3:end], *a[3:]),
                *arguments[:3],
                *arguments[end:],
            )
            return results, pull(jax.tree.structure(results).unflatten(jax.tree.leaves(cotangents)))

        return both

    def run(self, implementation="native"):
        """Results and gradients under strict promotion, having checked which kernels ran."""
        calls, chunked = self._calls()
        expected = launches(implementation, calls)
        expected += launches(implementation, calls * chunked, gradient=False)
        return self._run(expected, self.with_gradients(implementation), self.cotangents)

    def infer(self, implementation="native"):
        """The results alone, from a program with no gradient in it."""
        expected = launches(implementation, self._calls()[0], gradient=False)
        return self._run(expected, self.function(implementation))

    def expected(self, **more):
        """What `run` should give, in float64."""
        params, x = self.params, self.x
        if "dtype" in self.options:
            params, x = jax.tree.map(lambda a: a.astype(self.options["dtype"]), (params, x))
        options = {"lengths": self.lengths, "resets": self.resets, **self.options, **more}
        options = {"mask": self.mask, "reset_state": self.reset_state, **options}
        results, pull = oracle(self.layer, params, x, self.state, **options)
        dparams, dx, dstate, *d_reset = pull(*self.cotangents)
        return results, (dparams, dx, None if self.state is None else dstate, *d_reset)

    def check(self, implementation="native", times=1):
        """Holds results and gradients to `times` the accuracy table, and returns them."""
        actual = self.run(implementation)
        assert_close(actual, self.expected(), times * self.bound)
        return actual

    def _calls(self):
        """How many time loops the program holds for each pass, and whether they are chunks."""
        steps = self.x.shape[0 if self.options.get("time_major") else -2]
        size = self.options.get("chunk_size") or steps
        if size >= steps:
            return len(self.params), False
        return len(self.params) * len(self.params[0]) * (2 if steps % size else 1), True

    def _run(self, expected, function, *more):
        with (
            jax.enable_x64(self.x.dtype == np.float64),
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
        ):
            if not self.x.size:  # XLA may drop a call that has nothing to compute
                return jax.jit(function)(*self.arguments, *more)
            return run_with(expected, function, *self.arguments, *more)


def make_problem(
    layer="lstm",
    *,
    batch=3,  # None for no batch axis
    steps=5,
    inputs=7,
    hidden=24,
    layers=1,
    directions=1,
    real="float32",  # the type of x and the parameters
    state=True,
    lengths=None,  # True for random ones
    resets=None,  # likewise
    mask=None,  # likewise
    reset_state=False,
    bias=True,
    proj_size=None,
    peephole=False,
    seed=0,
    **options,
):
    """A problem with weights at the scale of `init_*`. It costs no compilation."""
    rng, real = np.random.default_rng(seed), jnp.dtype(real)
    acc = np.promote_types(real, np.float32)
    gates, output = {"lstm": 4, "gru": 3, "rnn": 1}[layer], proj_size or hidden
    joined = output * (1 if options.get("merge") == "sum" else directions)

    def draw(dtype, *shape, scale=1.0):
        return random_like(jax.ShapeDtypeStruct(shape, dtype), rng, scale)

    def weights(width):
        weight = functools.partial(draw, real, scale=hidden**-0.5)
        return jaxrnn.Weights(
            weight(width, gates * hidden),
            weight(output, gates * hidden),
            weight(gates * hidden) if bias else None,
            weight(gates * hidden) if bias else None,
            weight(3, hidden) if peephole else None,
            weight(hidden, output) if proj_size else None,
        )

    rows = () if batch is None else (batch,)
    plane = (steps, *rows) if options.get("time_major") else (*rows, steps)

    def draw_state(lead=rows):
        h, c = (draw(acc, layers * directions, *lead, size) for size in (output, hidden))
        return jaxrnn.LSTMState(h, c) if layer == "lstm" else h

    if lengths is True:
        lengths = rng.integers(0, steps + 1, rows)
    if resets is True:
        resets = rng.random(plane) < 0.25
    return Problem(
        layer,
        tuple(
            tuple(weights(joined if i else inputs) for _ in range(directions))
            for i in range(layers)
        ),
        draw(real, *plane, inputs),
        draw_state() if state else None,
        None if lengths is None else np.asarray(lengths, np.int32),
        None if resets is None else np.asarray(resets, bool),
        (
            draw(jnp.dtype(options.get("dtype", real)), *plane, joined),
            draw_state(plane if options.get("return_all_states") else rows),
        ),
        options,
        rng.random(plane) < 0.6 if mask is True else None if mask is None else np.asarray(mask),
        draw_state() if reset_state else None,
    )


def set_weights(problem, **changes):
    """The problem with `change(field)` in place of each named field of every `Weights`."""

    def change(weights):
        old = weights._asdict()
        return weights._replace(**{k: f(old[k]).astype(old[k].dtype) for k, f in changes.items()})

    return problem.replace(params=tuple(tuple(map(change, layer)) for layer in problem.params))


def share_state(problem, names):
    """The problem with one row in the state's parts `names` ("h", "c"), and its float64 results."""
    shared = jaxrnn.LSTMState("h" in names, "c" in names) if problem.layer == "lstm" else True

    def change(f, state):
        parts = zip(jax.tree.leaves(state), jax.tree.leaves(shared), strict=True)
        return jax.tree.structure(shared).unflatten([f(a) if one else a for a, one in parts])

    repeated = change(lambda a: np.broadcast_to(a[:, :1], a.shape), problem.state)
    results, (*gradients, dstate) = problem.replace(state=repeated).expected()
    expected = results, (*gradients, change(lambda a: a.sum(1, keepdims=True), dstate))
    return problem.replace(state=change(lambda a: a[:, :1], problem.state)), expected


def difference(problem, direction, step=1e-5):
    """The oracle's results and gradients, differentiated along (dparams, dx, dstate)."""

    def at(step):
        params, x, state = jax.tree.map(lambda a, d: a + step * d, problem.arguments[:3], direction)
        return problem.replace(params=params, x=x, state=state).expected()

    return jax.tree.map(lambda a, b: (a - b) / (2 * step), at(step), at(-step))
