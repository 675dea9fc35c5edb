"""Evaluates the values of an ONNX model that need the contents of none of its inputs."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
import onnx.reference

from jaxrnn.convert._onnx_graph import OnnxNode, OnnxValue

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# The position of an input of which only the shape or the type is read.
_MEASURED = {"Shape": 0, "Size": 0, "CastLike": 1}
# These give elements of their first input; the others only say which, and where.
_MOVES = (
    *("Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice"),
    *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_FILLS = ("Constant", "ConstantOfShape")


class EvaluationError(Exception):
    pass


def evaluate(target: OnnxValue, free: int | None = None) -> np.ndarray | None:
    """The value, or None if it can change from run to run.

    With `free`, it may also depend on shapes, in which each free size is taken to be that.
    """
    # Which of several equal rows is picked does not matter. Packed sequences sort the state so.
    picks = {v for v in ingredients(target) if free and _is(v, "Gather")}
    varies: dict[OnnxValue, bool] = {}
    for value in _in_order(target, lambda value: _operands(value, measured=True)):
        needed = _operands(value, measured=free is None)[: 1 if value in picks else None]
        varies[value] = _is_source(value) or any(varies[other] for other in needed)
    if varies[target]:
        return None

    values: dict[OnnxValue, Any] = {}

    def needs(value: OnnxValue) -> list[OnnxValue]:
        node = value.producer
        if node is None or varies[value]:
            return []
        if node.op_type == "If" and node.inputs[0] in values:
            return [value.in_branch("then_branch" if values[node.inputs[0]] else "else_branch")]
        return list(node.inputs.values())

    for value in _in_order(target, needs):
        if varies[value]:
            values[value] = stand_in(value, free or 1)
        elif (node := value.producer) is None:
            values[value] = _stored(value.name, value.tensor)
        elif node.op_type == "If":
            values[value] = values[needs(value)[0]]
        elif value in picks and varies[node.inputs[1]] and not _rows_equal(node, values):
            return None
        else:
            values[value] = _run(node, value.name, {v.name: values[v] for v in needs(value)})
    return np.asarray(values[target])


def _rows_equal(gather: OnnxNode, values: dict[OnnxValue, Any]) -> bool:
    data = values[gather.inputs[0]]
    axis = gather.attributes.get("axis", 0)
    return -data.ndim <= axis < data.ndim and bool((data == data.take([0], axis)).all())


def stand_in(value: OnnxValue, free: int) -> np.ndarray:
    """Zeros of its type and shape. Where the rank is unknown, it is that of a sequence."""
    shape = (None,) * 3 if value.shape is None else value.shape
    code = getattr(value.scope.types.get(value.name), "elem_type", 0) or onnx.TensorProto.FLOAT
    zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(code))
    return np.broadcast_to(zero, [size or free for size in shape])


def ingredients(target: OnnxValue) -> set[OnnxValue]:
    """The values whose elements may go into it, short of what a recurrent node has read."""

    def sources(value: OnnxValue) -> list[OnnxValue]:
        node, scope = value.producer, value.scope
        if node is None:  # A loop's variable starts as the loop's input at the same position.
            start = scope.parent and scope.parent.inputs.get(scope.inputs.get(value.name, -1))
            return [start] if start else []
        if node.op_type in (*_FILLS, "Shape", "Size", "LSTM", "GRU", "RNN"):
            return []
        if node.op_type in _MOVES:
            return [node.inputs[0]]
        if node.subgraphs and node.op_type != "If":
            bodies = node.subgraphs.values()
            return [body.value(name) for body in bodies for name in body.outputs]
        return _operands(value, measured=True)

    return set(_in_order(target, sources))


def holds_sizes(values: set[OnnxValue]) -> bool:
    return any(_is(value, "Shape", "Size") for value in values)


def only_zeros(values: set[OnnxValue]) -> bool:
    """Whether they are stored zeros, and operations that compute no new number."""
    nodes = filter(None, (value.producer for value in values))
    moved = all(node.op_type in (*_MOVES, *_FILLS, "Concat") for node in nodes)
    return moved and not any(array.any() for array in _constants(values))


def holds_learned(values: set[OnnxValue]) -> bool:
    """Whether a non-zero number may be stored among them, other than sizes and indices."""
    # The arguments of a function that was not inlined are defined nowhere.
    if any(_is_source(v) and not v.producer and v.name not in v.scope.inputs for v in values):
        return True
    return any(jnp.issubdtype(a.dtype, jnp.floating) and a.any() for a in _constants(values))


def _constants(values: set[OnnxValue]) -> Iterator[np.ndarray]:
    for value in values:
        node = value.producer
        if node is None and value.tensor is not None:
            yield _stored(value.name, value.tensor)
        elif node and node.op_type == "Constant":
            yield _run(node, value.name, {})
        elif node and node.op_type == "ConstantOfShape" and "value" in node.attributes:
            yield _stored(value.name, node.attributes["value"])


def _is(value: OnnxValue, *op_types: str) -> bool:
    return value.producer is not None and value.producer.op_type in op_types


def _is_source(value: OnnxValue) -> bool:
    """Whether it varies by itself. Loops are not evaluated."""
    node = value.producer
    if node is None:
        return value.tensor is None
    return node.op_type.startswith(_RANDOM) or (bool(node.subgraphs) and node.op_type != "If")


def _operands(value: OnnxValue, *, measured: bool) -> list[OnnxValue]:
    node = value.producer
    if node is None:
        return []
    skipped = None if measured else _MEASURED.get(node.op_type)
    operands = [operand for i, operand in node.inputs.items() if i != skipped]
    return operands + [value.in_branch(name) for name in node.subgraphs if node.op_type == "If"]


def _in_order(
    target: OnnxValue, needs: Callable[[OnnxValue], list[OnnxValue]]
) -> Iterator[OnnxValue]:
    """Each value once, after those that it needs. `needs` may grow as they are yielded."""
    done: set[OnnxValue] = set()
    path = {target: None}  # a stack that is quick to search
    while path:
        value = next(reversed(path))
        missing = next((other for other in needs(value) if other not in done), None)
        if missing is None:
            done.add(path.popitem()[0])
            yield value
        elif missing in path:
            raise EvaluationError(f"{value.name!r} depends on itself.")
        else:
            path[missing] = None


def _stored(name: str, tensor: Any) -> np.ndarray:
    if isinstance(tensor, onnx.SparseTensorProto):
        values, indices = _stored(name, tensor.values), _stored(name, tensor.indices)
        dense = np.zeros(tensor.dims, values.dtype)
        (dense.reshape(-1) if indices.ndim == 1 else dense)[*np.atleast_2d(indices.T)] = values
        return dense
    if onnx.external_data_helper.uses_external_data(tensor):
        raise EvaluationError(
            f"the external data of {name!r} is not loaded. Pass the model's path."
        )
    return onnx.numpy_helper.to_array(tensor)


def _run(node: OnnxNode, name: str, feeds: dict[str, Any]) -> Any:
    try:
        untyped = onnx.helper.make_empty_tensor_value_info
        inputs = list(map(untyped, feeds))
        graph = onnx.helper.make_graph([node.proto], name, inputs, [untyped(name)])
        evaluator = onnx.reference.ReferenceEvaluator(graph, opsets=node.scope.opsets)
        return evaluator.run(None, feeds)[0]  # type: ignore[index]
    except Exception as error:  # The evaluator's failures share no narrower type.
        raise EvaluationError(
            f"onnx cannot evaluate the {node.op_type} node that computes {name!r}. "
            "Fold the model's constants first."
        ) from error
