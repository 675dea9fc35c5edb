"""ONNX's `activations`, their alphas and betas, `clip` and `input_forget`, in both directions."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxrnn
from jaxrnn._bound import JAX_FUNCTIONS, Formula, for_direction
from jaxrnn._core.types import ActivationFn
from jaxrnn._step.lowering import Simplifier
from jaxrnn._step.step import UnsupportedStep, Value, ordered
from jaxrnn.convert._common import activation_options
from jaxrnn.convert._onnx_operators import ACTIVATIONS, Operator

_NUMBERS = ("activation_alpha", "activation_beta")
_ONNX_NAMES = {formula: name for name, (formula, _) in ACTIVATIONS.items()}
_MOST_CONSTANTS = 4  # HardSigmoid's


def read(
    what: str, operator: Operator, attributes: dict[str, Any], directions: int
) -> dict[str, Any]:
    """The options that a node's attributes stand for."""
    clip, each = attributes.get("clip"), len(operator.activations)
    if clip is not None and not (isinstance(clip, int | float) and clip > 0):
        raise ValueError(f"{what} has clip={clip!r}, but it must be a positive number.")
    names = attributes.get("activations", operator.activations * directions)
    if len(names) < each * directions:  # RNN's default lists two even for one direction.
        raise ValueError(
            f"{what} has activations={names}, but needs {each * directions}: {each} per direction."
        )
    # An activation takes the next alpha only if it has one, and likewise the next beta.
    numbers = [iter(np.ravel(attributes.get(name, ())).tolist()) for name in _NUMBERS]
    known = {name.lower(): entry for name, entry in ACTIVATIONS.items()}
    formulas = []
    for name in names[: each * directions]:
        if str(name).lower() not in known:
            raise ValueError(
                f"{what} has the activation {name!r}, but ONNX defines only "
                f"{', '.join(ACTIVATIONS)}."
            )
        formula, defaults = known[name.lower()]
        formulas.append(Formula(formula, tuple(map(next, numbers, defaults)), clip))

    def one(first: Formula, *others: Formula) -> tuple[Any, Any]:
        if operator.function is not jaxrnn.lstm:
            return (others[0], first) if others else (first, None)
        # The specification clips the input of every activation, but onnxruntime never clips c.
        candidate, of_cell = others[0], dataclasses.replace(others[1], clip=None)
        forget = first
        if attributes.get("input_forget") and first.name != "sigmoid":  # Its own mirror image.
            forget = dataclasses.replace(first, mirrored=True)
        return (
            candidate if candidate == of_cell else (candidate, of_cell),
            first if first == forget else (first, forget, first),
        )

    pairs = [one(*formulas[d * each : (d + 1) * each]) for d in range(directions)]
    return activation_options(operator.function, pairs)


def coupled(weights: jaxrnn.Weights) -> jaxrnn.Weights:
    """For `input_forget`: the weights whose forget gate gets the input gate's sum, negated."""

    def couple(array: Any, gates: int) -> Any:
        blocks = np.split(array, gates, axis=0 if gates == 3 else -1)
        return np.concatenate([blocks[0], -blocks[0], *blocks[2:]], axis=0 if gates == 3 else -1)

    return jaxrnn.Weights._make(
        None if array is None else couple(array, 3 if field == "peephole" else 4)
        for field, array in weights._asdict().items()
    )


def write(operator: Operator, options: dict[str, Any], directions: int) -> dict[str, Any]:
    """The attributes that stand for a layer's options."""
    formulas, clips, couplings = [], set(), set()
    for direction in range(directions):
        own = for_direction(options, direction)
        candidate, of_cell = _formulas(own, "activation", "tanh", 2)
        gate, forget, output = _formulas(own, "gate_activation", "sigmoid", 3)
        if not gate == dataclasses.replace(forget, mirrored=False) == output:
            raise ValueError(
                f"to_onnx: the layer has gate_activation={gate, forget, output}, but ONNX's LSTM "
                "has one for all three gates."
            )
        used = [candidate] if operator.function is jaxrnn.rnn else [gate, candidate]
        formulas += [*used, of_cell] if operator.function is jaxrnn.lstm else used
        clips |= {formula.clip for formula in used}
        couplings.add(forget.mirrored)
    if len(clips) > 1:
        raise ValueError(
            f"to_onnx: the layer has the activations {formulas}, but a node has one clip for all."
        )
    attributes: dict[str, Any] = {"clip": clips.pop(), "input_forget": int(any(couplings))}
    names = tuple(_ONNX_NAMES[formula.name] for formula in formulas)
    if names != operator.activations * directions:
        attributes["activations"] = names
    for index, name in enumerate(_NUMBERS):
        attributes[name] = [float(n) for f in formulas for n in f.parameters[index : index + 1]]
    return {name: value for name, value in attributes.items() if value}


def _formulas(options: dict[str, Any], option: str, default: str, count: int) -> list[Formula]:
    value = options.get(option) or default
    if isinstance(value, tuple) and not callable(value):
        return [_formula(option, each) for each in value]
    return [_formula(option, value)] * count


def _formula(option: str, activation: Any) -> Formula:
    activation = Formula(activation) if isinstance(activation, str) else activation
    formula = activation if isinstance(activation, Formula) else _recognise(activation)
    if formula is None or formula.name not in _ONNX_NAMES:
        raise ValueError(
            f"to_onnx: the layer has {option}={getattr(activation, '__name__', activation)}, but "
            f"ONNX's nodes have only {', '.join(ACTIVATIONS)}. If it is one of those, write it "
            "with jax.nn's function, or as ONNX's formula is written."
        )
    return formula


def _recognise(function: ActivationFn) -> Formula | None:
    """One of ONNX's formulas that has the same operations as `function`."""
    s = Simplifier(np.float32)
    try:
        target = s.traced(function, x := s.port("x"))
    except UnsupportedStep:
        return None
    return next((f for f, spelling in _candidates(target) if s.traced(spelling, x) is target), None)


def _candidates(target: Value) -> Iterator[tuple[Formula, ActivationFn]]:
    for name, formula in JAX_FUNCTIONS.items():
        if formula.name in _ONNX_NAMES:
            yield formula, getattr(jax.nn, name)
    constants = {value.number for value in ordered([target]) if value.op == "constant"}
    if len(constants) <= _MOST_CONSTANTS:
        for name, defaults in ACTIVATIONS.values():
            for numbers in itertools.product(sorted({*constants, 0.0, 1.0}), repeat=len(defaults)):
                yield Formula(name, numbers), Formula(name, numbers)
