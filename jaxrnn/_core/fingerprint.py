"""A key that is equal for two equations only if they compute, and differentiate, the same.

Tracing a function twice gives two jaxprs, which JAX takes for different programs. The key holds
what they are made of instead: primitives, parameters, types, wiring, and the bits of constants.
A custom rule is Python that may close over anything, so it is traced, and its jaxpr is in the key.
"""

import hashlib
import inspect
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxrnn._core import hijax, jaxprs

_SMALL_BYTES = 1024  # a constant up to this size is not worth a cache's care
_MOST_ORDERS = 4  # of derivatives, within which a custom rule must come back to rules already seen
# The parameters of a custom function that are not its Python rules.
_BESIDE_RULES = ("call_jaxpr", "num_consts", "symbolic_zeros")


class NoFingerprint(Exception):
    """The equation holds something that cannot be compared, such as a tracer."""


class Key:
    """Parts, with their hash kept. JAX's caches give back the same jaxpr, and so the same `Key`."""

    def __init__(self, *parts: Hashable) -> None:
        try:
            self._parts, self._hash = parts, hash(parts)
        except TypeError:
            raise NoFingerprint from None
        self._equal: weakref.ref[Key] | None = None  # so that shared parts are compared once

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Key):
            return NotImplemented
        if self._equal and self._equal() is other:
            return True
        if self._hash != other._hash or self._parts != other._parts:
            return False
        self._equal = weakref.ref(other)
        return True


class _Same:
    """Equal only for the very same array, which it keeps so that its `id` is not used again."""

    def __init__(self, array: Array | jax.Ref) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.array is self.array


# The keys of the custom rules that a jaxpr was traced from. None says to leave out the rules of the
# jaxpr's own custom functions.
_Rules = tuple[Key, ...] | None
_Atoms = Sequence[Var | Literal]


class _Read(NamedTuple):
    key: Key
    has_rules: bool
    has_data: bool


# As in JAX's own caches, a jaxpr's constants are taken not to change once it has been traced.
_read: weakref.WeakKeyDictionary[Jaxpr | ClosedJaxpr, _Read] = weakref.WeakKeyDictionary()


class Fingerprint:
    """Reads one equation. Its operands count by their types, and by which of them are the same.

    Unless it `may_be_differentiated`, no rule will run, so those of a known jaxpr are not traced.
    """

    def __init__(self, eqn: JaxprEqn, may_be_differentiated: bool) -> None:
        self.has_rules = False
        self.has_data = False  # a large constant or a callback, which a cache would keep alive
        self._rereads_rules = may_be_differentiated
        self._read_now: dict[tuple[Jaxpr | ClosedJaxpr, _Rules], _Read] = {}
        self.key = self._program(_variables(eqn.invars), [eqn], eqn.outvars, ())

    def _program(
        self, inputs: Sequence[Var], eqns: Sequence[JaxprEqn], outputs: _Atoms, rules: _Rules
    ) -> Key:
        numbers = {v: i for i, v in enumerate([*inputs, *(v for e in eqns for v in e.outvars)])}

        def atoms(some: _Atoms) -> Hashable:
            return tuple(
                (a.aval, self._constant(a.val)) if isinstance(a, Literal) else numbers[a]
                for a in some
            )

        steps = [
            (e.primitive, e.ctx, atoms(e.invars), self._params(e, rules), _marks(e)) for e in eqns
        ]
        return Key(tuple(v.aval for v in numbers), *steps, atoms(outputs))

    def _jaxpr(self, closed: Jaxpr | ClosedJaxpr, rules: _Rules) -> Key:
        had_rules, had_data = self.has_rules, self.has_data
        read = _read.get(closed)
        if not read or (read.has_rules and (self._rereads_rules or rules != ())):
            read = self._read_now.get((closed, rules))
        if not read:
            self.has_rules = self.has_data = False
            jaxpr, consts = jaxprs.opened(closed)
            key = self._program(
                [*jaxpr.constvars, *jaxpr.invars], hijax.equations(jaxpr), jaxpr.outvars, rules
            )
            key = Key(key, *map(self._constant, consts))
            read = self._read_now[closed, rules] = _Read(key, self.has_rules, self.has_data)
            if rules == () or not read.has_rules:
                _read[closed] = read
        self.has_rules, self.has_data = had_rules or read.has_rules, had_data or read.has_data
        return read.key

    def _params(self, eqn: JaxprEqn, rules: _Rules) -> Hashable:
        if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
            return self._value(eqn.params, rules)
        self.has_rules = True
        function = self._value([eqn.params[name] for name in _BESIDE_RULES], rules)
        if rules is None:
            return function
        try:
            derivative = jaxprs.derivative(eqn)
        except Exception as error:
            if self._rereads_rules:  # forward mode may still run the rule, which was not read
                raise NoFingerprint from error
            return function, type(error).__name__
        # A rule mostly calls its own function, whose rule is then the one that is being read.
        shallow = Key(self._value(derivative, None))
        if shallow in rules:
            return function, shallow
        if len(rules) == _MOST_ORDERS:
            raise NoFingerprint
        return function, self._value(derivative, (*rules, shallow))

    def _value(self, value: object, rules: _Rules) -> Hashable:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self._jaxpr(value, rules)
        if type(value) is dict:
            return tuple((name, self._value(v, rules)) for name, v in sorted(value.items()))
        if isinstance(value, tuple | list):
            return type(value), *(self._value(v, rules) for v in value)
        if isinstance(value, float | complex | np.generic | np.ndarray | Array):
            return self._constant(value)
        if _may_close_over_data(value):
            self.has_data = True
        return type(value), value

    def _constant(self, value: object) -> Hashable:
        """By its bits, which tell -0.0 from 0.0 and make NaN equal to itself."""
        if isinstance(value, jax.core.Tracer):
            raise NoFingerprint
        if isinstance(value, jax.Ref) or (isinstance(value, Array) and not _is_at_hand(value)):
            self.has_data = True
            return _Same(value)
        if isinstance(value, Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        if array.nbytes > _SMALL_BYTES:
            self.has_data = True
        return array.dtype, array.shape, hashlib.blake2b(array.tobytes()).digest()


def _is_at_hand(array: Array) -> bool:
    """Whether its bits are cheap to read."""
    return array.is_fully_addressable and array.nbytes <= _SMALL_BYTES


def _may_close_over_data(value: object) -> bool:
    if inspect.isfunction(value):
        return bool(value.__closure__ or value.__defaults__)
    return callable(value) and not isinstance(value, type | jax.sharding.Mesh)


def _variables(atoms: _Atoms) -> list[Var]:
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def _marks(eqn: JaxprEqn) -> Hashable:
    """What `fuse` reads from the name stack."""
    markers = (jaxprs.DECIDED, jaxprs.PASSED_OVER)
    return jaxprs.is_transposed(eqn), *(jaxprs.is_marked(eqn, marker) for marker in markers)
