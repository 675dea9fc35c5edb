"""Walks an ONNX model, and evaluates the values in it that are constant."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.reference
from google.protobuf.message import DecodeError

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def load(model_or_path: Any) -> onnx.ModelProto:
    """The model, with the calls of its own functions inlined."""
    model = model_or_path
    if isinstance(model, str | os.PathLike):
        try:
            model = onnx.load(model)
        except DecodeError:
            model = onnx.ModelProto()
        if not model.HasField("graph"):
            raise ValueError(f"from_onnx: {model_or_path} is not an ONNX model.")
    elif not isinstance(model, onnx.ModelProto):
        raise TypeError(
            "from_onnx: needs an onnx.ModelProto or the path of one, "
            f"but got a {type(model).__name__}."
        )
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def walk(model: onnx.ModelProto) -> Iterator[Node]:
    """Every node in order, each followed by those of its subgraphs."""
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    opsets.setdefault("", opsets.get("ai.onnx", 1))
    yield from _Scope(model.graph, None, opsets).walk()
    # The inliner leaves a function whose operator set differs from the model's.
    for function in model.functions:
        body = onnx.GraphProto(node=function.node)
        yield from _Scope(body, None, opsets).walk()


class Node:
    """A node, within the graph that gives its inputs their meaning."""

    def __init__(self, proto: onnx.NodeProto, scope: _Scope) -> None:
        self._proto = proto
        self._scope = scope
        self.op_type: str = proto.op_type
        self.inputs: list[str] = list(proto.input)
        self.is_standard = proto.domain in ("", "ai.onnx")

    def __str__(self) -> str:
        name = self._proto.name or next(filter(None, self._proto.output), "")
        return f"from_onnx: {self.op_type} node {name!r}"

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        return {
            attribute.name: _decoded(onnx.helper.get_attribute_value(attribute))
            for attribute in self._proto.attribute
        }

    def constant(self, name: str) -> np.ndarray | None:
        """The value called `name`, or None if it can change from run to run."""
        try:
            return self._scope.constant(name)
        except _EvaluationError as error:
            raise ValueError(f"{self} needs {name!r}, but {error}") from error.__cause__


class _EvaluationError(Exception):
    pass


class _Scope:
    def __init__(
        self, graph: onnx.GraphProto, outer: _Scope | None, opsets: dict[str, int]
    ) -> None:
        self._graph = graph
        self._outer = outer
        self._opsets = opsets
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._inputs = {value.name for value in graph.input}

    def walk(self) -> Iterator[Node]:
        for node in self._graph.node:
            yield Node(node, self)
            for graph in _subgraphs(node):
                yield from _Scope(graph, self, self._opsets).walk()

    def constant(self, name: str) -> np.ndarray | None:
        steps = self._steps(name)
        if steps is None:
            return None
        values: dict[tuple[_Scope, str], Any] = {}
        for scope, step in steps:
            values[scope, step] = scope._evaluate(step, values)
        return np.asarray(values[steps[-1]])

    def _owner(self, name: str) -> _Scope:
        defined = (self._tensors, self._producers, self._inputs)
        if self._outer is None or any(name in names for names in defined):
            return self
        return self._outer._owner(name)

    def _steps(self, name: str) -> list[tuple[_Scope, str]] | None:
        """The values that `name` needs, in an order of evaluation, if all are fixed."""
        steps: list[tuple[_Scope, str]] = []
        seen = set()
        stack = [(self._owner(name), name, False)]
        while stack:
            scope, name, ready = stack.pop()
            if ready:
                steps.append((scope, name))
            elif (scope, name) not in seen:
                seen.add((scope, name))
                stack.append((scope, name, True))
                if name in scope._tensors:
                    continue
                node = scope._producers.get(name)
                if node is None or node.op_type.startswith(_RANDOM) or _subgraphs(node):
                    return None
                stack += [(scope._owner(n), n, False) for n in node.input if n]
        return steps

    def _evaluate(self, name: str, values: dict[tuple[_Scope, str], Any]) -> Any:
        if name in self._tensors:
            tensor = self._tensors[name]
            if onnx.external_data_helper.uses_external_data(tensor):
                raise _EvaluationError(
                    f"the external data of {name!r} is not loaded. Pass the model's path."
                )
            return onnx.numpy_helper.to_array(tensor)
        node = self._producers[name]
        try:
            feeds = {n: values[self._owner(n), n] for n in node.input if n}
            untyped = onnx.helper.make_empty_tensor_value_info
            graph = onnx.helper.make_graph([node], name, list(map(untyped, feeds)), [untyped(name)])
            evaluator = onnx.reference.ReferenceEvaluator(graph, opsets=self._opsets)
            return evaluator.run(None, feeds)[0]  # type: ignore[index]
        except Exception as error:  # The evaluator's failures share no narrower type.
            raise _EvaluationError(
                f"onnx cannot evaluate the {node.op_type} node that computes {name!r}. "
                "Fold the model's constants first."
            ) from error


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    graphs: list[onnx.GraphProto] = []
    for attribute in node.attribute:
        graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
    return graphs


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
