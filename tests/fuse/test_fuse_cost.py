"""By default a loop is taken only where that costs neither time nor memory."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from cards import CARDS, as_if_on
from fused import check, elman, problem, taken, with_gradients
from helpers import scratch
from jax import lax

import jaxrnn
from benchmarks.corpus import sweep
from benchmarks.corpus.cells import CELLS
from benchmarks.corpus.measure import Job
from benchmarks.corpus.parts import Draw
from benchmarks.loops import LOOPS
from jaxrnn._cost.estimate import estimate
from jaxrnn._cost.rates import Machine
from jaxrnn._fuse import choice, memory

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a CPU's decisions")


def shapes(*sizes):
    return [jax.ShapeDtypeStruct(size, jnp.float32) for size in sizes]


def corpus_takes(table, loop, size, training):
    _, fused, arguments, _ = Job(table, loop, size, 0, training, None).programs()
    return taken(fused, *arguments)


@pytest.fixture
def h100():
    with as_if_on(CARDS["h100"]):
        yield


@pytest.mark.parametrize(
    ("table", "loop", "training", "expected"),
    [
        ("others", "attention_decoder", False, False),
        ("others", "attention_decoder", True, False),
        ("traps", "delta_rule_by_broadcast", False, False),
        ("traps", "delta_rule_many_rows", True, False),
        ("rows", "tiny_hmm_filter", True, True),
        ("matrices", "selective_scan", True, True),
        ("matrices", "matrix_memory", True, True),
    ],
)
@pytest.mark.usefixtures("no_row_kernels")
def test_the_decisions_for_a_gpu(h100, table, loop, training, expected):
    assert corpus_takes(table, loop, "real", training) == expected


@on_cpu
@pytest.mark.parametrize(
    ("table", "loop"),
    [("matrices", "matrix_memory"), ("rows", "tiny_hmm_filter"), ("traps", "rare_branch")],
)
def test_a_loop_that_a_cpu_runs_faster_stays_the_same_program(table, loop):
    plain, fused, arguments, _ = Job(table, loop, "tiny", 0, False, None).programs()
    assert jax.jit(fused).lower(*arguments).as_text() == jax.jit(plain).lower(*arguments).as_text()
    (record,) = jaxrnn.explain(fused, *arguments)
    assert re.search(r"an estimated [\d,]+ .s, against [\d,]+ .s as written", record.reason)


def swept(name, sizes, training, **options):
    """A cell of the sweep under `fuse`, and its arguments."""
    fn, arguments = sweep.problem(CELLS[name], sizes, "float32", "tiny", Draw())
    fused = jaxrnn.fuse(fn, **options)
    return jax.grad(lambda *a: fused(*a).sum()) if training else fused, *arguments


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(Machine, "default", lambda: Machine("cpu", 2))


@on_cpu
@pytest.mark.parametrize(
    ("name", "sizes", "training"),
    [
        ("gru", (4, 4, 512), False),  # packing the weights takes longer than the steps
        ("checkpointed", (2, 1, 256), True),
        ("unrolled_gru", (2, 2048, 32), True),  # XLA has both threads too
        ("projected", (100, 2048, 32), False),  # short rows gain too little for a busy machine
        ("projected", (10, 2048, 32), False),
        ("projected", (4, 2048, 32), False),
        ("projected", (30, 2048, 32), True),
        ("lstm", (30, 4, 384), False),  # a short pass loses while its threads share a core
        ("softmax", (30, 4, 2048), False),
        ("runge_kutta", (30, 16, 512), False),  # XLA's threads split the weights between them
        ("runge_kutta", (30, 16, 384), False),
        ("gate_by_gate", (100, 4, 640), False),
        ("oscillators", (4, 2048, 32), False),  # the interpreter dispatches for each short row
        ("oscillators", (4, 2048, 32), True),
        ("gru", (100, 1, 8), False),  # XLA runs the scan on the caller's thread
        ("two_layers", (100, 1, 8), False),
        ("softmax", (100, 2048, 1), False),  # a reduction over one unit costs nothing
        ("state_space", (400, 256, 1), True),  # XLA would take a hoisted exp one number at a time
        ("read_out", (4, 2048, 32), True),  # its scratch would take new pages at every call
        ("gate_by_gate", (4, 4, 1024), True),
        ("read_out", (2, 1, 1024), True),  # XLA adds up a weight's gradient in its result
        ("read_out", (2, 4, 1), True),  # a call takes longer than the loop
        ("biquad", (1000, 128, 5), False),  # XLA takes the short rows as one
        ("normed_lstm", (2000, 64, 1), False),  # and puts several in one vector
        ("returns", (2000, 4, 512), False),  # its arithmetic hides behind its reading
        ("delta", (2000, 1, 16), True),  # the threads would share cache lines
    ],
)
@pytest.mark.usefixtures("two_cores")
def test_a_cpu_leaves_what_its_kernels_run_slower(name, sizes, training):
    assert not taken(*swept(name, sizes, training))


@on_cpu
@pytest.mark.usefixtures("two_cores")
def test_a_cpu_leaves_a_gradients_loops_that_need_new_pages_only_with_their_residuals():
    """Its scratch and its residuals are each under 32 MiB. Fused, it takes twice as long."""
    fn, arguments = sweep.problem(CELLS["read_out"], (100, 256, 16), "float32", "tiny", Draw())
    assert not taken(jaxrnn.fuse(jax.grad(lambda *a: (fn(*a) ** 2).sum())), *arguments)


@on_cpu
@pytest.mark.parametrize("implementation", ["xla", "native"])
@pytest.mark.parametrize("name", ["elman", "gru", "lstm"])
@pytest.mark.parametrize("sizes", [(100, 1, 6), (20, 4, 32)])
def test_the_estimate_knows_which_programs_a_cpu_dispatches(name, sizes, implementation):
    fn, *arguments = swept(name, sizes, False, implementation=implementation)
    flops = jax.jit(fn).lower(*arguments).compile().cost_analysis()["flops"]
    estimated = estimate(jax.make_jaxpr(fn)(*arguments), Machine.default())
    assert estimated.is_dispatched == (flops >= 1000)


@on_cpu
@pytest.mark.parametrize("name", ["elman", "read_out", "runge_kutta"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_total_over_time_is_not_taken_for_scratch(name, rows):
    """It would raise the bound on the fused loop, which is twice the plain one's scratch."""
    gradient, *arguments = swept(name, (2, rows, 256), True, implementation="xla")
    estimated = estimate(jax.make_jaxpr(gradient)(*arguments), Machine.default())
    assert estimated.bytes <= 1.1 * scratch(gradient, *arguments) + 2**16


@on_cpu
def test_a_loop_that_another_repeats_does_not_pay_for_a_dispatch_each_time():
    fn, ((weights, x), starts) = sweep.problem(
        CELLS["peephole"], (30, 2, 5), "float32", "tiny", Draw()
    )

    def outer(xs):
        return lax.map(lambda x: fn((weights, x), starts), xs)

    assert not taken(jaxrnn.fuse(fn), (weights, x), starts)
    assert taken(jaxrnn.fuse(outer), jnp.stack([x] * 50))


@on_cpu
@pytest.mark.parametrize("name", ["leaky", "slstm-heads", "normed-lstm", "deep", "flax-policy"])
@pytest.mark.parametrize("sizes", [(128, 32, 128), (64, 16, 512)])
@pytest.mark.usefixtures("two_cores")
def test_a_cpu_takes_the_benchmarks_loops(name, sizes):
    model, done = LOOPS[name].model(sizes[2]), jnp.zeros(sizes[:2], bool)
    fused = jaxrnn.fuse(lambda weights, x: model.plain(weights, x, done).sum())
    assert taken(jax.grad(fused), model.weights, *shapes(sizes))
    # That forward pass gains only a fifth, and loses while its threads share a core.
    assert taken(fused, model.weights, *shapes(sizes)) == ((name, sizes[2]) != ("leaky", 512))


@on_cpu
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("leaky", (128, 32, 128)), ("low-rank", (128, 32, 128)), ("slstm-heads", (64, 16, 512))],
)
@pytest.mark.usefixtures("two_cores")
def test_so_it_does_with_fuse_around_their_gradient(name, sizes):
    model, done = LOOPS[name].model(sizes[2]), jnp.zeros(sizes[:2], bool)

    def train(weights, x, dy):
        y, pull_back = jax.vjp(lambda weights, x: model.plain(weights, x, done), weights, x)
        return y, pull_back(dy)

    assert taken(jaxrnn.fuse(train), model.weights, *shapes(sizes, sizes))


@on_cpu
@pytest.mark.parametrize("name", ["read_out", "normed_lstm"])
def test_a_cpu_transposes_no_sequence_for_the_gradient_of_a_hoisted_product(name):
    gradient, *arguments = swept(name, (50, 7, 32), True, implementation="native")
    compiled = jax.jit(gradient).lower(*arguments).compile().as_text()
    assert re.search(r"f32\[350,(128|512)\]", compiled)
    assert not re.search(r"f32\[(128|512),350\]", compiled)


@pytest.mark.parametrize("units", [2048, 3072])
@pytest.mark.usefixtures("no_row_kernels")
def test_a_gpu_leaves_true_float32_whose_weights_each_row_would_read(h100, units):
    """The general kernel takes 10 to 50 times as long as the scan."""
    arguments = shapes((5, units), (units, units), (4, units), (30, 4, 5))
    assert not taken(jaxrnn.fuse(elman), *arguments)
    assert not taken(with_gradients(jaxrnn.fuse(elman)), *arguments)


@pytest.mark.parametrize(("rows", "expected"), [(8, True), (64, False)])
def test_a_gpu_leaves_a_wide_layer_norm_whose_rows_take_several_waves(h100, rows, expected):
    """With 64 rows, its forward pass takes the kernel 1.3 times as long as the scan."""
    sizes = 300, rows, 1536
    fn, arguments = sweep.problem(CELLS["normed"], sizes, "bfloat16", "real", Draw(True))
    assert taken(jaxrnn.fuse(fn), *arguments) == expected


@pytest.mark.parametrize(("steps", "rows", "expected"), [(4, 4096, False), (1000, 16, True)])
def test_a_gpu_leaves_a_short_loop_whose_rows_are_interleaved(h100, steps, rows, expected):
    """The gradient of w sums over the batch, so a row is one unit, whose numbers lie far apart."""

    def loss(w, h, xs):
        return (lax.scan(lambda h, x: (jax.nn.relu(x + w * h), None), h, xs)[0] ** 2).sum()

    gradient = jax.vmap(jax.grad(jaxrnn.fuse(loss), (0, 2)), (None, None, 0))
    arguments = shapes((1024,), (rows // 4, 1024), (4, steps, rows // 4, 1024))
    assert taken(gradient, *arguments) == expected


@pytest.mark.parametrize("steps", [10, 500])
def test_an_ordinary_small_cell_is_taken(steps):
    arguments = problem(steps=steps, rows=4, hidden=32)
    assert taken(jaxrnn.fuse(elman), *arguments)
    assert taken(with_gradients(jaxrnn.fuse(elman)), *arguments)


@pytest.mark.parametrize(("platform", "arrays"), [("cpu", 1), ("cuda", 2)])
def test_a_function_cannot_overwrite_what_cublas_has_written(platform, arrays):
    jaxpr = jax.make_jaxpr(lambda x, w: jnp.tanh(x @ w) @ x)(*shapes([1000, 8], [8, 1000]))
    assert estimate(jaxpr, Machine(platform)).bytes == arrays * 4e6


def test_nor_a_product_that_it_reads_in_another_shape():
    def fn(x, w):
        return jnp.tanh((x @ w).reshape(10, 100, 1000)) @ x

    arguments = shapes([1000, 8], [8, 1000])
    assert estimate(jax.make_jaxpr(fn)(*arguments), Machine("cpu")).bytes == 8e6


def test_a_broadcast_costs_an_array_only_where_a_loop_reads_it():
    def bytes_of(use):
        jaxpr = jax.make_jaxpr(lambda x: use(jnp.broadcast_to(x, (1000, 1000))))(*shapes([1000]))
        return estimate(jaxpr, Machine("cuda")).bytes

    assert bytes_of(lambda wide: wide * 2) == 0
    assert (
        4e6 <= bytes_of(lambda wide: lax.scan(lambda c, x: (c * x, None), wide[0], wide)[0]) < 5e6
    )


@pytest.mark.parametrize("implementation", [None, "native"])
@pytest.mark.parametrize("loop", ["million_steps", "shared_input_rows", "mapped_read_out"])
def test_what_fusing_would_write_is_bounded(loop, implementation):
    _, fused, arguments, own = Job("traps", loop, "real", 0, False, implementation).programs()
    assert scratch(fused, *arguments) <= max(memory.ALWAYS_ALLOWED, 4 * own)


def from_one_input(r, h, xs):
    """As written, its gradient saves one state a step, and fusing saves the four gates too."""

    @jax.checkpoint
    def step(h, x):
        a, b, c, d = jnp.split(jnp.tanh(h @ r + x), 4, -1)
        return a * b + c * d, None

    return lax.scan(step, h, xs)[0].sum()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, over: jax.grad(lambda *a: over(f)(*a).sum()),
        lambda f, over: over(jax.grad(f)),
        lambda f, over: over(jax.jit(jax.grad(f))),
    ],
    ids=["grad of vmap", "vmap of grad", "vmap of a jitted grad"],
)
def test_a_gradient_under_vmap_is_bounded(transform):
    over = functools.partial(jax.vmap, in_axes=(None, 0, None))
    arguments = shapes((64, 256), (16, 32, 64), (4000, 256))
    plain, fused = (transform(f, over) for f in (from_one_input, jaxrnn.fuse(from_one_input)))
    assert scratch(fused, *arguments) <= 2 * scratch(plain, *arguments)


def test_native_and_chunk_size_take_a_loop_whatever_its_time(monkeypatch):
    monkeypatch.setattr(choice, "is_faster", lambda *_: False)
    assert not taken(jaxrnn.fuse(elman), *problem())
    assert taken(jaxrnn.fuse(elman, chunk_size=2), *problem())
    check(elman, *problem())
