"""A custom call whose program is not what this version of jaxrnn would have written."""

import jax
import numpy as np
import pytest
from helpers import make_problem

from jaxrnn._dense import calls


def with_word(words, index, value):
    words = words.copy()
    words[index] = value
    return words


def first_operation(words):
    """After nine words come the inputs and the outputs, each a count and pairs, then a count."""
    outputs = 10 + 2 * words[9]
    return outputs + 2 + 2 * words[outputs]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda w: w[:-1], "it ends before the restart's slot"),
        (lambda w: w[: first_operation(w)], "it ends before an operation's code"),
        (lambda w: np.append(w, 0), "words follow its end"),
        (lambda w: with_word(w, -1, 10**6), "the restart's slot is 1000000, but must be from 0 to"),
        (lambda w: with_word(w, first_operation(w), 999), "an operation's code is 999"),
        (lambda w: with_word(w, 0, -1), "its format is -1"),
    ],
)
def test_a_malformed_program_is_a_clear_error(monkeypatch, damage, message):
    def call_loop(*arguments, program, original=calls.call_loop, **attributes):
        return original(*arguments, program=damage(program), **attributes)

    monkeypatch.setattr(calls, "call_loop", call_loop)
    problem = make_problem("rnn")
    with pytest.raises((ValueError, RuntimeError), match=f"malformed: {message}.*export it again"):
        jax.block_until_ready(jax.jit(problem.function())(*problem.arguments))
