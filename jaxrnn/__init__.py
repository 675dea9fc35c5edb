"""Fast recurrent layers for JAX: LSTM, GRU and RNN, with all time steps in one fused kernel."""

from jaxrnn._explain import explain
from jaxrnn._layers import gru, lstm, rnn, zero_state
from jaxrnn._params import LSTMState, Weights, init_gru, init_lstm, init_rnn

__all__ = [
    "LSTMState",
    "Weights",
    "explain",
    "gru",
    "init_gru",
    "init_lstm",
    "init_rnn",
    "lstm",
    "rnn",
    "zero_state",
]
