"""Each pass of the front end, on its own. Nothing here is compiled.

`checked` also verifies the loop after every pass, and compares its numbers with the body's.
"""

import jax.numpy as jnp
import numpy as np
import pytest
from answers import loop, normal, with_rule
from front_end import NAMES, checked, start
from jax import lax, nn

from jaxrnn._fuse.graph import ancestors
from jaxrnn._fuse.passes import run_passes

clipped = with_rule(lambda x, g: jnp.clip(g, -1, 1))


@pytest.fixture(autouse=True)
def in_float64(x64):
    pass


def passes(step, **sizes):
    return checked(*loop(step, **{"rows": 3, "hidden": 8} | sizes))


def with_carries(step, *carries):
    """`checked`, for `step(carries, x, r) -> carries`."""
    _, r, _, xs = loop(None, rows=3, hidden=8)
    return (
        lambda r, carries, xs: lax.scan(lambda c, x: (step(c, x, r), None), carries, xs),
        r,
        carries,
        xs,
    )


def step_of(split):
    (reading,) = (stage.reading for stage in split.stages if stage.reading)
    return reading.step


def operations(split):
    return [v.op for v in step_of(split).values if v.op not in ("port", "constant")]


def on_the_cycle(split):
    return [node.name for node in split.loop.recurrence]


H = np.ones((3, 8))


def test_the_flat_graph_prints():
    assert str(start(*loop(lambda h, x, r: nn.relu(h @ r.T) + 2 * x, rows=3, hidden=8)).loop) == (
        "loop(const0: f64[8,8], carry0: f64[3,8], x0: f64[3,8])\n"
        "  t0: f64[8,8] = transpose(const0)  # fixed\n"
        "  t1: f64[3,8] = dot_general(carry0, t0)  # carry0\n"
        "  t2: f64[3,8] = custom_jvp_call(t1)  # carry0\n"
        "  t3: f64[3,8] = mul(2.0, x0)  # xs\n"
        "  t4: f64[3,8] = add(t2, t3)  # carry0\n"
        "  return carries: t4; ys: t4"
    )


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda h, x, r: jnp.hstack([x, h]) @ jnp.vstack([r, r]), ["dot_general", "add"]),
        (lambda h, x, r: jnp.log(jnp.exp(h @ r)), ["dot_general"]),
        (lambda h, x, r: jnp.sqrt(h * h), ["abs"]),
        (lambda h, x, r: (x > 0) * h, ["select_n"]),
    ],
)
def test_simplify_body_leaves_less_on_the_cycle(step, expected):
    assert on_the_cycle(passes(step)["simplify_body"]) == expected


@pytest.mark.parametrize(
    ("step", "gone"),
    [
        (lambda h, x, r: lax.cond(x[0, 0] > 0, lambda: jnp.tanh(h @ r), lambda: h), "cond"),
        (lambda h, x, r: (h[:, :, None] * r).sum(1), "reduce_sum"),
        (lambda h, x, r: h * (h @ r[0])[:, None], "dot_general"),
        (lambda h, x, r: jnp.stack([h, x]).max(0), "reduce_max"),
        (lambda h, x, r: lax.fori_loop(0, 3, lambda _, h: jnp.sin(h + x), h), "scan"),
    ],
)
def test_simplify_body_rewrites_what_no_cell_could_hold(step, gone):
    after = passes(step)
    assert gone in on_the_cycle(start(*loop(step, rows=3, hidden=8)))
    assert gone not in on_the_cycle(after["simplify_body"])
    assert not after["save_sums"].obstacles


def test_simplify_body_drops_carries_that_stand_still_or_repeat():
    def fn(r, h, xs):
        def step(carries, x):
            new = jnp.tanh(carries[0] @ carries[2] + carries[1] * x)
            return (new, new, carries[2]), None

        return lax.scan(step, (h, h, r), xs)

    (stage,) = (s for s in checked(fn, *loop(None)[1:])["find_cycles"].stages if s.nodes)
    assert stage.carries == 0b001


def test_a_weight_whose_gradient_is_clipped_counts_as_varying():
    (node, *_) = ancestors(passes(lambda h, x, r: h * clipped(r[0]))["simplify_body"].loop.nexts)[
        -1:
    ]
    assert all(tensor.varying for tensor in node.inputs)


def test_find_cycles_and_sort_stages_put_a_layer_after_the_one_below():
    def step(carries, x, r):
        upper, (h, c) = carries
        c = c / 2 + h @ r + x
        return jnp.tanh(upper @ r + c), (jnp.tanh(c), c)

    after = checked(*with_carries(step, H, (H, H)))
    assert [stage.carries for stage in after["find_cycles"].stages] == [0b001, 0b110]
    assert [stage.carries for stage in after["sort_stages"].stages] == [0b110, 0b001]


@pytest.mark.parametrize(
    ("trace", "first", "stages"),
    [
        (lambda e, h: 0.9 * e + h, H, 1),
        (lambda e, h: 0.9 * e + h.T, H.T, 1),  # its axes are known by their flow
        (lambda e, h: 0.9 * e + jnp.sqrt(h), H, 2),  # NaN in its derivative must not reach h
        (lambda e, h: e + h, H, 2),  # a clock
        (lambda e, h: 0.9 * e + h.sum(0), H[0], 2),
    ],
)
def test_merge_traces(trace, first, stages):
    def step(carries, x, r):
        h = jnp.tanh(carries[0] @ r + x)
        return h, trace(carries[1], h)

    assert len(checked(*with_carries(step, H, first))["merge_traces"].stages) == stages


def test_read_cells_follows_the_layout_and_keeps_only_the_arithmetic():
    def step(h, x, r):
        z = (jnp.hstack([r, r * r]).T @ h.T).reshape(2, 8, 3).transpose(0, 2, 1)
        return nn.sigmoid(z[0]) * z[1] + x

    assert sorted(operations(passes(step)["read_cells"])) == [
        "add",
        "logistic",
        "mul",
        "product",
        "product",
    ]


def test_read_cells_cuts_a_packed_carry_into_states():
    def step(packed, x, r):
        h, c = jnp.split(packed[0], 2, 1)
        return (jnp.hstack([jnp.tanh(c), c / 2 + h * x]),)

    step = step_of(checked(*with_carries(step, np.ones((3, 16))))["read_cells"])
    assert [port.label.view for port in step.inputs["states"]] == [(0, (16, 1)), (8, (16, 1))]


@pytest.mark.parametrize("rows", [3, 8])
def test_read_cells_tells_rows_from_units_whatever_their_sizes(rows):
    over_units = passes(lambda h, x, r: x + (h @ r).T.sum(0)[:, None], rows=rows)
    over_rows = passes(lambda h, x, r: x + (h @ r).T.sum(1), rows=rows + 5 * (rows < 8))
    assert "unit_sum" in operations(over_units["read_cells"])
    assert "runs over rows" in str(*over_rows["read_cells"].obstacles)


def test_read_cells_holds_integers_as_floats_that_wrap():
    after = passes(lambda h, x, r: x + ((h > 0).astype("uint8") + 200) * 3 / 256)
    assert "floor" in operations(after["read_cells"])


def test_confine_layers_masks_only_a_narrower_layer():
    after = passes(lambda h, x, r: nn.standardize(nn.standardize(h @ r[:, :5]) @ r[:5]) + x)
    assert "within" in operations(after["read_cells"])
    step = step_of(after["confine_layers"])
    assert [v.args[1].number for v in step.values if v.op == "lt"] == [5]
    assert "lt" not in operations(passes(lambda h, x, r: nn.standardize(h @ r))["confine_layers"])


def test_drop_operand_roundings():
    def step(h, x, r):
        return (h.astype("bfloat16") @ r.astype("bfloat16")).astype(h.dtype) + x

    after = passes(step, dtype="float32")
    assert operations(after["confine_layers"])[:2] == ["rounded", "product"]
    assert operations(after["drop_operand_roundings"])[0] == "product"


def test_group_gates_moves_the_sequence_and_sums_the_weights():
    step = step_of(passes(lambda h, x, r: (r[0] + h @ r) + (h @ r.T + x))["group_gates"])
    (product,) = (value for value in step.values if value.op == "product")
    assert (len(product.params), product.args[1].label.tensor.varying) == (2, True)
    assert step.outputs["states"][0].args[0] is product


def test_group_gates_leaves_a_sum_that_is_used_twice():
    step = step_of(passes(lambda h, x, r: ((z := h @ r + r[0]) + x) * z)["group_gates"])
    assert [len(value.args) for value in step.values if value.op == "product"] == [1]


def test_open_products_orders_them_and_stores_a_spare_sequence():
    after = passes(lambda h, x, r: jnp.tanh(x * ((h * nn.sigmoid(h @ r + x**2)) @ r.T)))
    step = step_of(after["open_products"])
    assert [(p.label.product, p.label.added) for p in step.inputs["products"]] == [
        (0, True),
        (1, False),
    ]
    assert step.outputs["operands"][0] is step.inputs["states"][0]
    assert all(gate.label for gate in step.inputs["gates"])
    assert not step.inputs["inputs"]


def test_open_products_keeps_a_rule_in_the_first_operand_one_call():
    step = step_of(passes(lambda h, x, r: (c := clipped(h * x)) + c @ r + x)["open_products"])
    assert [value.op for value in step.values if value.once] == ["custom_vjp_call"]


@pytest.mark.parametrize(("kept", "operand"), [(jnp.sin, "copy"), (jnp.zeros_like, "port")])
def test_keep_wide_operand(kept, operand):
    def step(h, x, r):
        return kept(h) + (h.astype("float16") @ r.astype("float16")).astype(h.dtype)

    assert (
        step_of(passes(step, dtype="float32")["keep_wide_operand"]).outputs["operands"][0].op
        == operand
    )


def test_save_sums_lists_those_after_the_product():
    step = step_of(
        passes(lambda h, x, r: nn.standardize((h - h.mean(1)[:, None]) @ r))["save_sums"]
    )
    assert [value.op for value in step.outputs["sums"]] == ["unit_sum"] * 2


def test_check_limits_refuses_too_many_gates():
    def step(h, x, r):
        return sum(jnp.sin(h @ r[k]) for k in range(17))

    fn, _, h, xs = loop(step, rows=3, hidden=8)
    after = checked(fn, normal(17, 8, 8), h, xs, last=NAMES[-1])
    assert not after["save_sums"].obstacles
    assert "more gates in one product than the limit" in str(*after["check_limits"].obstacles)


def test_a_short_axis_that_is_the_units_is_read_again_as_a_reduction():
    step = lambda h, x, r: x + h @ r / (1 + (h * h).sum(1, keepdims=True))  # noqa: E731
    split = run_passes(start(*loop(step, rows=3, hidden=4)))
    assert not split.obstacles
