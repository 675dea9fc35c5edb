"""Computes a loop's values for all steps at once, outside the loop."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax

from jaxrnn._core import jaxprs
from jaxrnn._core.jaxprs import Arrays, Bind
from jaxrnn._fuse.custom import has_linear_gradient
from jaxrnn._fuse.graph import Node, Value, ancestors

# Under `vmap` these draw other bits, run both branches, or may not work at all.
_STEP_BY_STEP = frozenset(
    {"cond", "custom_partitioning", "custom_vmap_call", "ffi_call", "linear_call", "pallas_call"}
    | {"pure_callback", "rng_bit_generator", "rng_uniform", "shard_map", "while"}
)


def _is_mappable(node: Node) -> bool:
    for eqn in jaxprs.nested(node.eqn):
        if eqn.primitive.name in _STEP_BY_STEP and not eqn.params.get("branches_platforms"):
            return False
        dtypes = [str(getattr(v.aval, "dtype", "")) for v in eqn.invars]
        if any(dtype.startswith("key<") and dtype != "key<fry>" for dtype in dtypes):
            return False
    return has_linear_gradient(node)  # or its rule must see each step's cotangent alone


def outside_inputs(nodes: Sequence[Node]) -> list[Value]:
    """What the nodes use and do not make."""
    own = set(nodes)
    return list(dict.fromkeys(v for node in nodes for v in node.inputs if v.node not in own))


class Timeline:
    """The arrays of values. That of a `varying` value has a leading axis of steps."""

    def __init__(self, length: int, reverse: bool, bind: Bind) -> None:
        self.length, self.reverse = length, reverse
        self.arrays: dict[Value, Any] = {}
        self._bind = bind

    def __getitem__(self, value: Value) -> Any:
        if value.constant is not None:
            return value.constant
        if value not in self.arrays:
            self.compute([value])
        return self.arrays[value]

    def steps(self, value: Value) -> Any:
        """With a leading axis of steps, whether it varies or not."""
        return self[value] if value.varying else lax.broadcast(self[value], [self.length])

    def write(self, value: Value, steps: Any) -> None:
        spec = jax.sharding.PartitionSpec(None, *value.aval.sharding.spec)
        sharding = value.aval.sharding.update(spec=spec)
        stacked = value.aval.update(shape=(self.length, *value.shape), sharding=sharding)
        self.arrays[value] = jaxprs.conform(steps, stacked)

    def compute(self, values: Iterable[Value]) -> None:
        nodes = ancestors(values, self.arrays)
        self.run([node for node in nodes if not node.outputs[0].varying], self.arrays)
        varying = (node for node in nodes if node.outputs[0].varying)
        for mappable, run in itertools.groupby(varying, _is_mappable):
            self._map(list(run), mappable)

    def run(self, nodes: Sequence[Node], known: dict[Value, Any]) -> None:
        """Adds the nodes' outputs to `known`, which has one step's values of all that varies."""
        for node in nodes:
            operands = [known[v] if v in known else self[v] for v in node.inputs]
            with jaxprs.context_of(node.eqn):
                known.update(zip(node.outputs, self._bind(node.eqn, operands), strict=True))

    def _map(self, nodes: Sequence[Node], at_once: bool) -> None:
        inputs = [v for v in outside_inputs(nodes) if v.varying]
        outputs = [v for node in nodes for v in node.outputs]

        def step(arrays: Arrays) -> list[Any]:
            known = dict(zip(inputs, arrays, strict=True))
            self.run(nodes, known)
            return [known[v] for v in outputs]

        xs = [self[v] for v in inputs]
        if at_once:
            results = jax.vmap(step)(xs)
        else:
            _, results = lax.scan(lambda _, x: ((), step(x)), (), xs, self.length, self.reverse)
        self.arrays.update(zip(outputs, results, strict=True))
