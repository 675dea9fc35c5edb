"""What surrounds an ONNX node: states and lengths that are stored, widened, sliced or computed."""

import io
import pickle
import warnings

import jax
import numpy as np
import pytest
from agreement import assert_agree, normal
from helpers import assert_same_bits
from onnx_models import (
    BATCH,
    HIDDEN,
    INPUTS,
    STEPS,
    X,
    from_array,
    graph,
    helper,
    in_onnx_layout,
    model,
    onnx,
    recurrent,
    run,
)

import jaxrnn
from jaxrnn.convert import from_onnx, to_onnx

WIDENED = ("expanded", "tiled", "added", "gathered", "filled", "zeros")
STATES = ("absent", "constant", "input", "computed", *WIDENED)
LENGTHS = ("absent", "constant", "input", "full")


class Builder:
    """Writes nodes, and gives their outputs' names. An array as an input becomes a constant."""

    def __init__(self):
        self.nodes, self.arrays = [], {}

    def __call__(self, op, *inputs, **attributes):
        names = [i if isinstance(i, str) else self.constant(i) for i in inputs]
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.arrays[name := f"c{len(self.arrays)}"] = np.asarray(value)
        return name

    def size(self, axis, of="X"):
        return self("Gather", self("Shape", of), [axis])

    def around(self, node, arrays, inputs, **given):
        """The model that feeds `node` the values in `given`."""
        nodes = [helper.make_node("Identity", [name], [role]) for role, name in given.items()]
        arrays = {role: array for role, array in arrays.items() if role not in given}
        return model([*self.nodes, *nodes, node], self.arrays | arrays, inputs)


def draw_state(op, rng, kind, directions, batch, name):
    """A state `[D, B, H]`. Half are rows of a larger one, as in a stack's export."""
    rows = directions * int(rng.integers(1, 3))
    learned = rng.normal(size=(rows, 1, HIDDEN)).astype(np.float32)
    shape = op("Concat", [rows], batch, [HIDDEN], axis=0)
    if kind in ("input", "computed"):
        return name if kind == "input" else op("Tanh", op("Add", name, learned[:directions]))
    whole = {
        "constant": lambda: op.constant(rng.normal(size=(rows, BATCH, HIDDEN)).astype(np.float32)),
        "expanded": lambda: op("Expand", op("Tanh", learned), shape),
        "tiled": lambda: op("Tile", learned, op("Concat", [1], batch, [1], axis=0)),
        "added": lambda: op("Add", op("ConstantOfShape", shape), learned),
        "gathered": lambda: op("Gather", learned, op("Expand", [0], batch), axis=1),
        "filled": lambda: op("ConstantOfShape", shape, value=from_array(learned[0, 0, :1])),
        "zeros": lambda: op("ConstantOfShape", shape),
    }[kind]()
    return whole if rows == directions else op("Slice", whole, [directions], [rows], [0])


def draw(seed, layout):
    """A model, its node's type and directions, and how each optional input is made."""
    rng, op = np.random.default_rng(seed), Builder()
    kind = ("LSTM", "GRU", "LSTM", "RNN")[seed % 4]
    attributes = {"direction": str(rng.choice(["forward", "reverse", "bidirectional"]))}
    directions = 2 if attributes["direction"] == "bidirectional" else 1
    if kind == "GRU":
        attributes["linear_before_reset"] = int(rng.integers(2))
    if kind == "RNN":
        attributes["activations"] = [str(rng.choice(["Tanh", "Relu"]))] * directions
    made = {"sequence_lens": rng.choice(LENGTHS), "initial_h": STATES[seed // 4 % len(STATES)]}
    made |= {"initial_c": rng.choice(STATES)} if kind == "LSTM" else {}
    made = {role: how for role, how in made.items() if how != "absent"}
    optional = [role for role in ("B", "P")[: 1 + (kind == "LSTM")] if rng.integers(2)]
    node, arrays = recurrent(kind, *optional, *made, layout=layout, **attributes)

    sizes = ["T" if rng.integers(2) else STEPS, "B"]
    inputs = {"X": (*(sizes[::-1] if layout else sizes), INPUTS)}
    batch, given = op.size(1 - layout, op("Relu", "X") if rng.integers(2) else "X"), {}
    for role, how in made.items():
        if role != "sequence_lens":
            inputs |= {role[-1]: (directions, "B", HIDDEN)} if how in ("input", "computed") else {}
            state = draw_state(op, rng, how, directions, batch, role[-1])
            given[role] = op("Transpose", state, perm=[1, 0, 2]) if layout else state
        elif how == "input":
            inputs["lengths"], given[role] = ("B",), "lengths"
        elif how == "full":
            given[role] = op(
                "Cast", op("Expand", op.size(layout), batch), to=onnx.TensorProto.INT32
            )
    return op.around(node, arrays, inputs, **given), directions, made


@pytest.mark.parametrize("seed", range(4 * len(STATES)))
def test_drawn_models_match_onnxruntime(seed):
    # onnxruntime has only layout 0, so it runs that twin of a model in layout 1.
    twin, directions, made = draw(seed, 0)
    (layer,) = from_onnx(draw(seed, seed // 3 % 2)[0])
    states = {role: how for role, how in made.items() if role != "sequence_lens"}
    passed = {role for role, how in states.items() if how in ("input", "computed")}
    learned = set(states.values()) - {"input", "computed", "zeros"}
    assert (layer.state is not None) == bool(learned)

    batch = BATCH if "constant" in made.values() else 7
    x, lengths = normal(batch, STEPS, INPUTS), np.arange(batch, dtype=np.int32) % STEPS + 1
    h, c = normal(2, directions, batch, HIDDEN)
    feeds = {"X": x.swapaxes(0, 1), "lengths": lengths, "h": h, "c": c}
    twin.graph.output.extend(map(helper.make_empty_tensor_value_info, sorted(passed)))
    results = run(twin, {value.name: feeds[value.name] for value in twin.graph.input})
    results = dict(zip((value.name for value in twin.graph.output), results, strict=True))

    state = None
    if passed:
        bound = jax.tree.leaves(layer.state) or [0 * h, 0 * c]
        roles = ("initial_h", "initial_c")[: 1 + ("Y_c" in results)]
        state = [results.pop(role, part) for role, part in zip(roles, bound, strict=False)]
        state = state if len(state) == 2 else state[0]
    options = {"lengths": lengths} if made.get("sequence_lens") == "input" else {}
    if passed and (learned or "computed" in states.values()):
        with pytest.raises(ValueError, match="state is not given"):
            layer(x, **options)
    else:
        jax.eval_shape(lambda: layer(x, **options))
    assert_agree(in_onnx_layout(*layer(x, state, **options)), list(results.values()))


LEARNED = normal(1, 1, HIDDEN)
FREE = {"X": ("T", "B", INPUTS)}


def with_state(make, inputs=FREE):
    op = Builder()
    shape = op("Concat", [1], op.size(1), [HIDDEN], axis=0)
    return op.around(*recurrent("RNN", "initial_h"), inputs, initial_h=make(op, shape))


def branches(op, condition, then, otherwise):
    def branch(name):
        return graph([helper.make_node("Identity", [name], [f"{name}_out"])], inputs=())

    return op("If", condition, then_branch=branch(then), else_branch=branch(otherwise))


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda op, shape: op("Expand", LEARNED, shape), {"X": None}),
        (lambda op, shape: op("Expand", LEARNED, shape), {"X": (STEPS, BATCH, INPUTS)}),
        (lambda op, shape: op("Expand", op("CastLike", LEARNED.astype(float), "X"), shape), FREE),
        (
            lambda op, shape: branches(
                op, False, op("ConstantOfShape", shape), op("Expand", LEARNED, shape)
            ),
            FREE,
        ),
        (
            lambda op, shape: op("Gather", op("Expand", LEARNED, shape), "lengths", axis=1),
            FREE | {"lengths": ("B",)},
        ),
    ],
    ids=["unknown_rank", "fixed_sizes", "CastLike", "If", "sorted_by_length"],
)
def test_a_learned_state_is_found(make, inputs):
    assert_same_bits(from_onnx(with_state(make, inputs))[0].state, LEARNED)


def test_a_sparse_state():
    whole = with_state(lambda op, shape: op("Expand", "sparse", shape))
    values, indices = from_array(np.float32([7]), "sparse"), from_array(np.array([[0, 0, 2]]))
    whole.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, LEARNED.shape))
    assert from_onnx(whole)[0].state.tolist() == [[[0, 0, 7, 0]]]


@pytest.mark.parametrize(
    "make",
    [
        lambda op, shape: op("Slice", normal(1, 9, HIDDEN), [0], op.size(1), [1]),
        lambda op, shape: op("Expand", op("Cast", op("Div", op.size(0), op.size(1)), to=1), shape),
        lambda op, shape: op("Where", op("IsNaN", "X"), LEARNED, "X"),
        lambda op, shape: op("Gather", normal(1, 9, HIDDEN), "lengths", axis=1),
        lambda op, shape: op("Dropout", op("Expand", LEARNED, shape)),
        lambda op, shape: op("Mystery", op("ConstantOfShape", shape), domain="local"),
        lambda op, shape: branches(op, op("IsNaN", "X"), op.constant(LEARNED), "X"),
    ],
    ids=["a_row_each", "sizes", "Where", "table", "Dropout", "unknown_operation", "If"],
)
def test_a_state_that_cannot_be_bound_must_be_passed(make):
    (layer,) = from_onnx(with_state(make, {"X": None, "lengths": ("B",)}))
    assert layer.state is None
    with pytest.raises(ValueError, match=r"state is not given.*RNN node 'it', whose initial_h"):
        layer(X)


def test_a_learned_start_of_a_loop_must_be_passed():
    node, arrays = recurrent("RNN", "initial_h")
    arrays["start"] = arrays.pop("initial_h")
    body = graph([node], inputs=("step", "go", "initial_h"))
    loop = helper.make_node("Loop", ["X", "", "start"], ["Z"], body=body)
    (layer,) = from_onnx(model([loop], arrays))
    with pytest.raises(ValueError, match=r"state is not given.*whose initial_h"):
        pickle.loads(pickle.dumps(jax.jit(lambda layer: layer)(layer)))(X)
    start, exported = arrays["start"], to_onnx(layer)
    assert_agree(layer(X, start), jaxrnn.rnn(layer.params, X, start))
    assert_agree(run(exported, {"x": X, "initial_h": start}), list(layer(X, start)))
    with pytest.raises(ValueError, match="initial_h"):
        run(exported, {"x": X})


def test_lengths_that_follow_the_shapes_must_be_passed():
    op = Builder()
    lengths = op("Expand", np.int32([2]), op.size(1))
    whole = op.around(*recurrent("RNN", "sequence_lens"), FREE, sequence_lens=lengths)
    (layer,) = from_onnx(whole)
    with pytest.raises(ValueError, match=r"lengths is not given.*whose sequence_lens"):
        layer(X)
    assert_agree(layer(X, lengths=None), jaxrnn.rnn(layer.params, X))
    given, exported = {"lengths": np.full(len(X), 2, np.int32)}, to_onnx(layer)
    assert_agree(run(exported, {"x": X} | given), list(layer(X, **given)))
    with pytest.raises(ValueError, match="lengths"):
        run(exported, {"x": X})


def exported(module, dynamo):
    torch, _ = map(pytest.importorskip, ("torch", "onnxscript"))
    x, file = (torch.zeros(BATCH, STEPS, INPUTS),), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            free = ({0: torch.export.Dim("B")},)
            return torch.onnx.export(module.eval(), x, dynamic_shapes=free).model_proto
        free = {"x": {0: "B"}}
        torch.onnx.export(
            module.eval(), x, file, input_names=["x"], dynamic_axes=free, dynamo=False
        )
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorchs_exports_of_a_learned_state(dynamo):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(INPUTS, HIDDEN, 2, batch_first=True)
            self.h, self.c = map(torch.nn.Parameter, torch.randn(2, 2, 1, HIDDEN))

        def forward(self, x):
            rows = x.shape[0]
            h = self.h.expand(-1, rows, -1).contiguous()
            return self.lstm(x, (h, self.c.repeat(1, rows, 1)))[0]

    whole = exported(Model(), dynamo)
    first, second = from_onnx(whole)
    for x in (normal(1, STEPS, INPUTS), normal(7, STEPS, INPUTS)):
        assert_agree([second(first(x)[0])[0]], run(whole, {"x": x}))


def test_the_invalid_export_of_a_projection_is_refused():
    module = pytest.importorskip("torch").nn.LSTM(INPUTS, 3, proj_size=2, batch_first=True)
    whole = exported(module, dynamo=True)
    with pytest.raises(ValueError, match=r"has shape .* hidden_size 2 need .*proj_size"):
        from_onnx(whole)
