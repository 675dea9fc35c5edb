"""The layers, and the tests' own oracle, against PaddlePaddle's recorded values and PyTorch."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import Problem, assert_close, make_problem, random_like

import jaxrnn

with np.load(Path(__file__).parents[1] / "data" / "paddle_rnn.npz") as archive:
    PADDLE = dict(archive)
CASES = json.loads(str(PADDLE["meta"]))["cases"]
NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", None, "weight_hr")  # by field of Weights


def torch_names(layers, directions):
    """A tree like the parameters, of their names in PyTorch."""
    return [
        [[f"{name}_l{i}{side}" for name in NAMES] for side in ("", "_reverse")[:directions]]
        for i in range(layers)
    ]


def from_names(arrays, layers, directions):
    def read(name):
        if name in arrays:
            return arrays[name].T
        return arrays.get(name.replace("weight_hr", "weight_ho"))  # Paddle's is already [H, P]

    names = torch_names(layers, directions)
    return tuple(tuple(jaxrnn.Weights(*map(read, side)) for side in layer) for layer in names)


def paddle_case(name):
    case = CASES[name]
    layer = {"LSTM": "lstm", "GRU": "gru", "SimpleRNN": "rnn"}[case["kind"]]

    def under(prefix):
        prefix = f"{name}/{prefix}"
        return {k.removeprefix(prefix): a for k, a in PADDLE.items() if k.startswith(prefix)}

    def params(prefix):
        return from_names(under(prefix), case["num_layers"], 1 + case["bidirectional"])

    def state(h, c):
        return None if h not in data else (data[h], data[c]) if layer == "lstm" else data[h]

    data = under("")
    cotangents = (data["dy"], state("dhn", "dcn"))
    arguments = (params("param/"), data["x"], state("h0", "c0"), data.get("lengths"), None)
    gradients = (params("grad/param/"), data["grad/x"], state("grad/h0", "grad/c0"))
    problem = Problem(layer, *arguments, cotangents, {"time_major": case["time_major"]})
    return problem, ((data["y"], state("hn", "cn")), gradients)


@pytest.mark.parametrize("name", CASES)
def test_layers_match_paddle(name, implementation):
    problem, expected = paddle_case(name)
    assert_close(problem.run(implementation), expected, 1e-12)


@pytest.mark.parametrize("name", CASES)
def test_oracle_matches_paddle(name):
    problem, expected = paddle_case(name)
    assert_close(problem.expected(), expected, 1e-13)


def run_in_torch(problem):
    torch = pytest.importorskip("torch")
    first, (rows, steps, inputs) = problem.params[0][0], problem.x.shape
    shape = (len(problem.params), len(problem.params[0]))
    output, width = first.recurrent.shape
    options = {"nonlinearity": problem.options["activation"]} if problem.layer == "rnn" else {}
    if first.projection is not None:
        options["proj_size"] = output
    hidden = width // {"lstm": 4, "gru": 3, "rnn": 1}[problem.layer]
    module = getattr(torch.nn, problem.layer.upper())(
        inputs, hidden, shape[0], bidirectional=shape[1] == 2, dtype=torch.float64, **options
    )
    fields = [a for layer in problem.params for weights in layer for a in weights]
    named = zip(jax.tree.leaves(torch_names(*shape)), fields, strict=True)
    module.load_state_dict({name: torch.tensor(a.T) for name, a in named if a is not None})

    x, state = jax.tree.map(
        lambda a: torch.tensor(a, requires_grad=True), (problem.x, problem.state)
    )
    packing = torch.nn.utils.rnn
    packed = packing.pack_padded_sequence(x, problem.lengths.tolist(), True, enforce_sorted=False)
    y, final = module(packed, state)
    results = (packing.pad_packed_sequence(y, True, total_length=steps)[0], final)
    assert results[0].shape[0] == rows
    cotangents = [torch.tensor(a) for a in jax.tree.leaves(problem.cotangents)]
    torch.autograd.backward(jax.tree.leaves(results), cotangents)
    dparams = from_names({k: p.grad.numpy() for k, p in module.named_parameters()}, *shape)
    dx, dstate = jax.tree.map(lambda t: t.grad.numpy(), (x, state))
    return jax.tree.map(lambda t: t.detach().numpy(), results), (dparams, dx, dstate)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("lstm", {}),
        ("lstm", {"proj_size": 5}),
        ("gru", {}),
        ("rnn", {"activation": "tanh"}),
        ("rnn", {"activation": "relu"}),
    ],
    ids=str,
)
def test_layers_and_oracle_match_pytorch(layer, options, implementation):
    sizes = {"layers": 2, "directions": 2, "lengths": [2, 5, 1], "real": "float64"}
    problem = make_problem(layer, **sizes, **options)
    expected = run_in_torch(problem)
    assert_close(problem.expected(), expected, 1e-13)
    assert_close(problem.run(implementation), expected, 1e-12)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("lstm", {"peephole": True, "proj_size": 3, "cell_clip": 0.3, "merge": "sum"}),
        ("gru", {"reset_after": False, "time_major": True}),
        ("gru", {}),
    ],
    ids=str,
)
def test_oracle_gradients_match_finite_differences(layer, options):
    sizes = {"hidden": 5, "layers": 2, "directions": 2, "lengths": [5, 0, 3], "real": "float64"}
    problem = make_problem(layer, resets=True, **sizes, **options)
    point = problem.arguments[:3]
    direction = random_like(point, np.random.default_rng(1))

    def inner(a, b):
        return sum(map(np.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))

    def loss(step):
        params, x, state = jax.tree.map(lambda a, d: a + step * d, point, direction)
        results, _ = problem.replace(params=params, x=x, state=state).expected()
        return inner(results, problem.cotangents)

    slope = (loss(1e-6) - loss(-1e-6)) / 2e-6
    assert inner(problem.expected()[1], direction) == pytest.approx(slope, rel=1e-7)
