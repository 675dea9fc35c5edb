"""Loads an ONNX model, and finds its nodes and where their inputs come from."""

from __future__ import annotations

import copy
import functools
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

# Shape inference reads the contents of tensors that hold sizes, and none is longer.
_SMALL = 64


def load(model_or_path: onnx.ModelProto | str | os.PathLike[str]) -> onnx.ModelProto:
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
    if any(function.attribute_proto for function in model.functions):
        model = _with_defaults(model)
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _with_defaults(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose calls spell out their functions' default attributes. The inliner drops them."""
    model = copy.deepcopy(model)
    defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
    nodes = [node for graph in (model.graph, *model.functions) for node in graph.node]
    while nodes:
        node = nodes.pop()
        given = {attribute.name for attribute in node.attribute}
        known = defaults.get((node.domain, node.op_type, node.overload), ())
        node.attribute.extend(default for default in known if default.name not in given)
        nodes += [inner for attribute in node.attribute for inner in attribute.g.node]
    return model


def walk(model: onnx.ModelProto) -> Iterator[OnnxNode]:
    """Every node in order, each followed by those of its subgraphs."""
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    opsets.setdefault("", opsets.get("ai.onnx", 1))
    yield from GraphScope(model.graph, _with_types(model), opsets).walk()
    # The inliner leaves a function whose operator set differs from the model's.
    for function in model.functions:
        body = onnx.GraphProto(node=function.node)
        yield from GraphScope(body, body, opsets).walk()


def _with_types(model: onnx.ModelProto) -> onnx.GraphProto:
    """The graph with inferred types, and without its weights, which may pass protobuf's 2 GB."""
    graph = model.graph
    light = onnx.GraphProto(
        node=graph.node, input=graph.input, output=graph.output, value_info=graph.value_info
    )
    inputs = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _SMALL:
            light.initializer.append(tensor)
        elif tensor.name not in inputs:
            info = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            light.input.append(info)
    stripped = onnx.helper.make_model(light, opset_imports=model.opset_import)
    try:
        return onnx.shape_inference.infer_shapes(stripped, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return light  # A fault elsewhere in the model is no reason to refuse its layers.


class OnnxNode:
    """A node, within the graph that gives its inputs their meaning."""

    def __init__(self, proto: onnx.NodeProto, typed: onnx.NodeProto, scope: GraphScope) -> None:
        self.proto = proto
        self.scope = scope
        self.op_type: str = proto.op_type
        self.is_standard = proto.domain in ("", "ai.onnx")
        self._typed = typed

    def __str__(self) -> str:
        name = self.proto.name or next(filter(None, self.proto.output), "")
        return f"from_onnx: {self.op_type} node {name!r}"

    @functools.cached_property
    def inputs(self) -> dict[int, OnnxValue]:
        """By position, without those that are left out."""
        return {i: self.scope.value(name) for i, name in enumerate(self.proto.input) if name}

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        return {
            attribute.name: _decoded(onnx.helper.get_attribute_value(attribute))
            for attribute in self.proto.attribute
        }

    @functools.cached_property
    def subgraphs(self) -> dict[str, GraphScope]:
        return {
            attribute.name: GraphScope(attribute.g, typed.g, self.scope.opsets, self)
            for attribute, typed in zip(self.proto.attribute, self._typed.attribute, strict=True)
            if attribute.HasField("g")
        }


class GraphScope:
    """A graph. `typed` is its twin after shape inference, and `parent` the node that holds it."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        typed: onnx.GraphProto,
        opsets: dict[str, int],
        parent: OnnxNode | None = None,
    ) -> None:
        self.opsets = opsets
        self.parent = parent
        self.nodes = [OnnxNode(*twins, self) for twins in zip(graph.node, typed.node, strict=True)]
        self.tensors: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        self.tensors |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self.producers = {name: node for node in self.nodes for name in node.proto.output}
        self.inputs = {value.name: i for i, value in enumerate(graph.input)}
        self.outputs = [value.name for value in graph.output]
        self.types = {
            value.name: value.type.tensor_type
            for value in (*typed.output, *typed.value_info, *typed.input)
        }

    def walk(self) -> Iterator[OnnxNode]:
        for node in self.nodes:
            yield node
            for scope in node.subgraphs.values():
                yield from scope.walk()

    def value(self, name: str) -> OnnxValue:
        defined = (self.tensors, self.producers, self.inputs)
        if self.parent is None or any(name in names for names in defined):
            return OnnxValue(self, name)
        return self.parent.scope.value(name)


class OnnxValue(NamedTuple):
    """A name, in the graph that defines it."""

    scope: GraphScope
    name: str

    @property
    def tensor(self) -> Any:
        """Its initializer, if it has one. That of an input is the input's default."""
        return self.scope.tensors.get(self.name)

    @property
    def producer(self) -> OnnxNode | None:
        return self.scope.producers.get(self.name)

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """As far as it is declared or inferred: None for a free size, or for an unknown rank."""
        known = self.scope.types.get(self.name)
        if known is None or not known.HasField("shape"):
            return None
        return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in known.shape.dim)

    def in_branch(self, branch: str) -> OnnxValue:
        """What this output of an `If` is when that branch is taken."""
        node = self.scope.producers[self.name]
        scope = node.subgraphs[branch]
        return scope.value(scope.outputs[list(node.proto.output).index(self.name)])


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
