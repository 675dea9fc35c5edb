"""Finds the cells in which a product's smallest results matter as much as its largest.

On the tensor cores, float32 is multiplied as float16 under a shared scale, so a result far below
the others in its row loses its digits. In `tanh(h @ R + x)` that is harmless, since something of
ordinary size is added first. In a hidden Markov model's `(p @ A) * likelihood`, it is not: a state
with a probability of 1e-20 may be the only one that explains a later observation.
"""

from collections.abc import Iterable, Mapping, Sequence

from jaxrnn._fuse import terms
from jaxrnn._fuse.terms import Term

_KEEP_THE_SIZE = frozenset(
    {"abs", "copy", "max", "min", "neg", "rounded", "same", "select_n", "stop_gradient"}
)
_BOUNDED = frozenset({"cos", "float", "logistic", "sin", "tanh"})
_MAGNIFY = frozenset({"cbrt", "log", "log2", "pow", "rsqrt", "sqrt"})
_NEGLIGIBLE = 1e-4  # a constant that only keeps a logarithm or a quotient finite


def magnifies_small_sums(
    states: Mapping[Term, Term], roots: Sequence[Term], bare: Iterable[Term]
) -> bool:
    """Whether a small result of a product can become large again before anything is added to it.

    `bare` are the gates to which no x·W is added. The `roots` are the step's results and operands.
    """
    small = set(bare)
    if _magnifies(roots, small):
        return True
    small |= {state for state, following in states.items() if following in small}
    return _magnifies(roots, small)  # in the next step


def _magnifies(roots: Sequence[Term], small: set[Term]) -> bool:
    """Adds to `small` each term that may be as small as those are."""
    magnified: set[Term] = set()  # those of them that have been multiplied by something large
    for term in terms.in_order(roots):
        own = [arg for arg in term.args if arg in small]
        others = [arg for arg in term.args if arg not in small]
        if (own and term.op in _MAGNIFY) or (term.op == "div" and term.args[1] in small):
            return True
        scales = term.op in ("div", "mul")
        is_sum = term.op in ("add", "sub") and all(map(_is_negligible, others))
        if own and (is_sum or scales or term.op in _KEEP_THE_SIZE):
            small.add(term)
            if not magnified.isdisjoint(own) or (scales and not _are_moderate(others)):
                magnified.add(term)
    return not magnified.isdisjoint(roots)


def _is_negligible(term: Term) -> bool:
    return term.op == "number" and abs(term.data) < _NEGLIGIBLE


def _are_moderate(factors: Sequence[Term]) -> bool:
    return bool(factors) and all(term.op == "number" or term.op in _BOUNDED for term in factors)
