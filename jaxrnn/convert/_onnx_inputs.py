"""The inputs of a recurrent ONNX node: their shapes, and those that the model itself fixes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import jaxrnn
from jaxrnn._bound import Undecided
from jaxrnn.convert import _onnx_values
from jaxrnn.convert._common import check_float
from jaxrnn.convert._onnx_graph import OnnxNode

_ROLES = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
# Free sizes at which to evaluate what depends on shapes. Neither broadcasts, as 1 would.
_PROBES = (2, 5)
_PROJECTION = " PyTorch exports an LSTM with proj_size wrongly: convert that with from_torch."

PartialShape = tuple[int | None, ...]  # None is a free size


class Inputs:
    def __init__(self, node: OnnxNode) -> None:
        roles = _ROLES if node.op_type == "LSTM" else _ROLES[:6]
        if max(node.inputs, default=0) >= len(roles):
            raise ValueError(f"{node} has more inputs than ONNX's {', '.join(roles)}.")
        self.values = {roles[position]: value for position, value in node.inputs.items()}
        self._node = node
        self._layout: int = node.attributes.get("layout", 0)
        self._hint = _PROJECTION if node.op_type == "LSTM" else ""

    def constant(self, role: str) -> np.ndarray | None:
        """The input, or None if it can change from run to run."""
        with self._reading(role):
            return _onnx_values.evaluate(self.values[role])

    def check_shape(
        self, role: str, shape: PartialShape | None, needed: PartialShape, hidden: int
    ) -> None:
        if shape is None or (
            len(shape) == len(needed)
            and all(None in (a, b) or a == b for a, b in zip(shape, needed, strict=True))
        ):
            return
        message = (
            f"{self._node}: its {role} has shape {shape}, but its direction, weights and "
            f"hidden_size {hidden} need {needed}.{self._hint}"
        )
        raise ValueError(message.replace("None,", "any,").replace("None)", "any)"))

    def bound(self, directions: int, features: int, hidden: int) -> dict[str, Any]:
        """The `lengths` and `state` that the model itself fixes, as `build_layer` takes them."""
        if "X" not in self.values:
            raise ValueError(f"{self._node} has no input X.")
        self.check_shape("X", self.values["X"].shape, (None, None, features), hidden)
        bound: dict[str, Any] = {}
        parts: dict[str, np.ndarray] = {}
        open_roles = []  # for the caller to pass
        for role in ("initial_h", "initial_c"):
            if role in self.values:
                with self._reading(role):
                    part = self._state(role, directions, hidden)
                if isinstance(part, Undecided):
                    bound["open_state"] = part
                if part is None or isinstance(part, Undecided):
                    open_roles.append(role)
                # Exporters write zeros for the traced batch size, which must not tie the layer.
                elif part.any():
                    parts[role] = check_float(f"{self._node}: its {role}", part)
        rows = {role: part.shape[1] for role, part in parts.items() if part.shape[1] != 1}
        if "sequence_lens" in self.values and (lengths := self._lengths()) is not None:
            bound["lengths"] = lengths
            if not isinstance(lengths, Undecided):
                rows["sequence_lens"] = len(lengths)
        if len(set(rows.values())) > 1:
            raise ValueError(f"{self._node}: its inputs differ in their batch size: {rows}.")
        if not parts:
            return bound

        zeros = np.zeros_like(max(parts.values(), key=np.size))
        h: Any = zeros + parts.get("initial_h", zeros)
        c: Any = zeros + parts.get("initial_c", zeros)
        for role in open_roles:
            fixed = "h" if role == "initial_c" else "c"
            bound["open_state"] = self._undecided(
                role, f"is left open, while the model fixes the other half as layer.state.{fixed}"
            )
        return bound | {"state": jaxrnn.LSTMState(h, c) if self._node.op_type == "LSTM" else h}

    def _undecided(self, role: str, why: str) -> Undecided:
        node = f"the ONNX {self._node.op_type} node {self._node.proto.name!r}"
        return Undecided(f"{node}, whose {role}, {self.values[role].name!r}, {why}")

    def _state(self, role: str, directions: int, hidden: int) -> np.ndarray | Undecided | None:
        """`[D, B or 1, H]`, or None if it comes from the model's inputs alone.

        If the model's own numbers go into it too, a start from zeros would lose them.
        """
        value = self.values[role]
        needed = (None, directions, hidden) if self._layout else (directions, None, hidden)
        batch_axis = 1 - self._layout
        if (constant := self.constant(role)) is not None:
            self.check_shape(role, constant.shape, needed, hidden)
            return np.moveaxis(constant, batch_axis, 1)

        self.check_shape(role, value.shape, needed, hidden)
        ingredients = _onnx_values.ingredients(value)
        probes = self._probes(role)
        if probes and probes[0].ndim == probes[1].ndim == 3:
            sizes = zip(probes[0].shape, probes[1].shape, strict=True)
            self.check_shape(role, tuple(a if a == b else None for a, b in sizes), needed, hidden)
            states = [np.moveaxis(probe, batch_axis, 1) for probe in probes]
            row = states[0][:, :1]
            fits = all(state.shape[::2] == (directions, hidden) for state in states)
            if fits and not _onnx_values.holds_sizes(ingredients):
                if all((state == row).all() for state in states):
                    return row
                if np.array_equal(states[0], states[1]):  # The batch size is fixed.
                    return states[0]
        if probes is not None and _onnx_values.only_zeros(ingredients):
            return np.zeros((directions, 1, hidden), np.float32)
        if probes is not None or _onnx_values.holds_learned(ingredients):
            return self._undecided(role, "is computed from the model's own numbers and its inputs")
        return None

    def _lengths(self) -> tuple[int, ...] | Undecided | None:
        role = "sequence_lens"
        lengths = self.constant(role)
        if lengths is not None:
            if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any():
                raise ValueError(
                    f"{self._node}: its {role} is {lengths.tolist()}, but must be one "
                    "non-negative integer for each row of the batch."
                )
            return tuple(lengths.tolist())
        probes = self._probes(role)
        if probes is None:
            return None
        steps = [_onnx_values.stand_in(self.values["X"], n).shape[self._layout] for n in _PROBES]
        if not probes or any((a != full).any() for a, full in zip(probes, steps, strict=True)):
            return self._undecided(role, "is computed from the model's shapes")
        return None

    def _probes(self, role: str) -> list[np.ndarray] | None:
        """The input at each of `_PROBES`: None if shapes do not decide it, [] if it fails there."""
        try:
            probes: Any = [_onnx_values.evaluate(self.values[role], free) for free in _PROBES]
        except _onnx_values.EvaluationError:
            return []
        return None if probes[0] is None else probes

    @contextlib.contextmanager
    def _reading(self, role: str) -> Iterator[None]:
        try:
            yield
        except _onnx_values.EvaluationError as error:
            name, hint = self.values[role].name, self._hint if error.__cause__ else ""
            raise ValueError(f"{self._node} needs {name!r}, but {error}{hint}") from error.__cause__
