"""The recurrent layers and their gradients in float64 NumPy. It shares no code with the package.

Each function returns its result and a pullback, from the result's cotangent to the arguments'.
test_reference_data.py holds it to Paddle, to PyTorch and to finite differences.
"""

from types import SimpleNamespace

import numpy as np


def _f64(a):
    return np.asarray(a).astype(np.float64)


def _sigmoid(a):
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-a))


def _slope(a):
    return _sigmoid(a) * _sigmoid(-a)


def _soft_sign(a):
    return a / (1 + np.abs(a))


# By the name of the JAX function: its values, and its slope.
_FUNCTIONS = {
    "sigmoid": (_sigmoid, _slope),
    "tanh": (np.tanh, lambda a: 1 - np.tanh(a) ** 2),
    "relu": (lambda a: np.maximum(a, 0), lambda a: a > 0),
    "linear": (lambda a: a, np.ones_like),
    "sin": (np.sin, np.cos),
    "soft_sign": (_soft_sign, lambda a: (1 + np.abs(a)) ** -2),
    "soft_gate": (lambda a: 0.5 + _soft_sign(a) / 2, lambda a: (1 + np.abs(a)) ** -2 / 2),
    "silu": (lambda a: a * _sigmoid(a), lambda a: _sigmoid(a) + a * _slope(a)),
    "hard_sigmoid": (lambda a: np.clip(a / 6 + 0.5, 0, 1), lambda a: (np.abs(a) < 3) / 6),
}


def _functions(options, option, default, count=1):
    given = options.get(option) or default
    given = given if isinstance(given, tuple) else [given] * count
    return [_FUNCTIONS[getattr(f, "__name__", f)] for f in given]


def _lstm_step(w, options, xw, h, c, note):
    (of_g, g_slope), (of_c, c_slope) = _functions(options, "activation", "tanh", 2)
    gates = _functions(options, "gate_activation", "sigmoid", 3)
    (of_i, i_slope), (of_f, f_slope), (of_o, o_slope) = gates
    i, f, g, o = np.split(xw + h @ w.recurrent + w.recurrent_bias, 4, axis=1)
    i, f = i + w.peephole[0] * c, f + w.peephole[1] * c
    free = of_f(f) * c + of_i(i) * of_g(g)
    limit = options.get("cell_clip") or np.inf
    c_new = np.clip(free, -limit, limit)
    o = o + w.peephole[2] * c_new
    out = of_o(o) * of_c(c_new)

    def pull(dh, dc):
        if w.projection is not None:
            note("projection", out, dh)
            dh = dh @ w.projection.T
        do = dh * of_c(c_new) * o_slope(o)
        dc = (dc + dh * of_o(o) * c_slope(c_new) + do * w.peephole[2]) * (free == c_new)
        di, df = dc * of_g(g) * i_slope(i), dc * c * f_slope(f)
        d = np.concatenate([di, df, dc * of_i(i) * g_slope(g), do], axis=1)
        note("peephole", None, np.stack([di * c, df * c, do * c_new], axis=1))
        note("recurrent", h, d)
        note("recurrent_bias", None, d)
        return d, d @ w.recurrent.T, dc * of_f(f) + di * w.peephole[0] + df * w.peephole[1]

    pull.to_kink = np.abs(np.abs(free) - limit)
    return out if w.projection is None else out @ w.projection, c_new, pull


def _gru_step(w, options, xw, h, c, note):
    after, size = options.get("reset_after", True), h.shape[1]
    ((activation, slope),) = _functions(options, "activation", "tanh")
    ((gate, gate_slope),) = _functions(options, "gate_activation", "sigmoid")
    hr = h @ w.recurrent + w.recurrent_bias
    r, z, _ = np.split(xw + hr, 3, axis=1)
    last = np.s_[..., 2 * size :]
    if after:
        total = xw[last] + gate(r) * hr[last]
    else:
        total = xw[last] + (gate(r) * h) @ w.recurrent[last] + w.recurrent_bias[last]
    n, rest = activation(total), _sigmoid(-z) if gate is _sigmoid else 1 - gate(z)

    def pull(dh, dc):
        dz, dn = dh * (h - n) * gate_slope(z), dh * rest * slope(total)
        if after:
            dr, through_h, through_reset = dn * hr[last] * gate_slope(r), dn * gate(r), 0 * dn
        else:
            dr, through_h, through_reset = dn @ w.recurrent[last].T * h * gate_slope(r), 0 * dn, dn
        first = np.concatenate([dr, dz, through_h], axis=1)
        second = np.concatenate([0 * dr, 0 * dz, through_reset], axis=1)
        note("recurrent", h, first)
        note("recurrent", gate(r) * h, second)
        note("recurrent_bias", None, first + second)
        dh = dh * gate(z) + first @ w.recurrent.T
        if not after:
            dh = dh + dn @ w.recurrent[last].T * gate(r)
        return np.concatenate([dr, dz, dn], axis=1), dh, dc

    return rest * n + gate(z) * h, c, pull


def _rnn_step(w, options, xw, h, c, note):
    ((activation, slope),) = _functions(options, "activation", "tanh")
    total = xw + h @ w.recurrent + w.recurrent_bias
    out = activation(total)

    def pull(dh, dc):
        d = dh * slope(total)
        note("recurrent", h, d)
        note("recurrent_bias", None, d)
        return d, d @ w.recurrent.T, dc

    pull.to_kink = np.abs(total)
    return out, c, pull


_STEPS = {"lstm": _lstm_step, "gru": _gru_step, "rnn": _rnn_step}


def _direction(layer, weights, options, x, state, reset_state, taken, resets, backwards):
    """x [B, T, I] -> y, and h and c after 0 to T steps, [B, T + 1, ·].

    Each row's steps are put first, in the order in which they run, and y is put back after.
    """
    given = {k: _f64(a) for k, a in weights._asdict().items() if a is not None}
    absent = {"bias": 0, "recurrent_bias": np.zeros(given["input"].shape[1]), "peephole": [0] * 3}
    w = SimpleNamespace(**{**absent, "projection": None, **given})
    time = np.arange(x.shape[1])
    live = time < taken.sum(1, keepdims=True)
    order = np.argsort(np.where(taken, -time if backwards else time, len(time)), axis=1)
    order, back = ((np.arange(len(x))[:, None], a) for a in (order, np.argsort(order, axis=1)))
    episode = np.cumsum(resets & taken, axis=1)[order]
    fresh = np.diff(episode, axis=1, prepend=episode[:, :1] if backwards else 0) != 0
    x = np.where(live[..., None], x[order], 0)
    xw, y = x @ w.input + w.bias, np.zeros((*live.shape, state[0].shape[1]))
    hs, cs = (np.repeat(part[:, None], len(time) + 1, axis=1) for part in state)
    (h, c), pulls, terms = map(np.copy, state), [], {}

    def note(field, left, right):
        """Adds leftᵀ·right, or the sum of right's rows, to a weight's gradient."""
        terms.setdefault(field, []).append((left, right))

    for t in time:
        rows, restart = live[:, t], live[:, t] & fresh[:, t]
        h[restart], c[restart] = (part[restart] for part in reset_state)
        h[rows], c[rows], pull = _STEPS[layer](w, options, xw[rows, t], h[rows], c[rows], note)
        y[rows, t], hs[:, t + 1], cs[:, t + 1] = h[rows], h, c
        pulls.append((t, rows, restart, pull))

    if margin := options.get("near_kink"):
        y = np.zeros((*live.shape, c.shape[1] or h.shape[1]), bool)
        for t, rows, _, pull in pulls:
            y[rows, t] = pull.to_kink < margin

    def pullback(dy, dhs, dcs):
        terms.clear()
        dy, dh, dc, dxw = dy[order], 0, 0, np.zeros_like(xw)
        d_reset = [np.zeros_like(part) for part in state]
        for t, rows, restart, pull in reversed(pulls):
            dh, dc = dh + dhs[:, t + 1], dc + dcs[:, t + 1]
            dxw[rows, t], dh[rows], dc[rows] = pull(dh[rows] + dy[rows, t], dc[rows])
            for total, d in zip(d_reset, (dh, dc), strict=True):
                total[restart] += d[restart]
                d[restart] = 0
        note("input", x[live], dxw[live])
        note("bias", None, dxw[live])
        grads = {field: np.zeros_like(a) for field, a in given.items()}
        for field in terms.keys() & given.keys():
            left, right = zip(*terms[field], strict=True)
            right = np.concatenate(right)
            grads[field] = right.sum(0) if left[0] is None else np.concatenate(left).T @ right
        return (
            weights._replace(**grads),
            (dxw @ w.input.T)[back],
            (dh + dhs[:, 0], dc + dcs[:, 0]),
            d_reset,
        )

    return y[back], (hs, cs), pullback


def oracle(layer, params, x, state=None, *, lengths=None, resets=None, scales=None, **options):
    """`jaxrnn.<layer>(...)`, and its pullback `(dy, dstate) -> (dparams, dx, dstate)`.

    With `reset_state`, its gradient is a fourth. An LSTM's state is a plain pair.
    `scales[i]` multiplies layer i's input: a dropout mask.
    With `near_kink`, one layer's y says which units come that near the kink of ReLU or the clip.
    """
    unbatched, swapped = np.ndim(x) == 2, options.get("time_major", False)
    directions, summed = len(params[0]), options.get("merge") == "sum"

    def batch_first(a):
        return _f64(a)[None] if unbatched else _f64(a).swapaxes(0, int(swapped))

    def as_given(a):
        return a[0] if unbatched else a.swapaxes(0, int(swapped))

    x = batch_first(x)
    rows, steps = x.shape[:2]
    lengths = np.full(rows, steps) if lengths is None else np.reshape(lengths, rows)
    taken = np.arange(steps) < lengths[:, None]
    if options.get("mask") is not None:
        taken &= batch_first(options["mask"]) != 0
    resets = np.zeros_like(taken) if resets is None else batch_first(resets) != 0
    every = options.get("return_all_states", False)
    output, width = params[0][0].recurrent.shape
    sizes = (output, width // 4 if layer == "lstm" else 0)

    def unpack(state, timed=False):
        """h and c, [L*D, B, T or 1, ·]"""
        lead = (len(params) * directions, rows, steps if timed else 1)
        parts = [np.zeros((*lead, size)) for size in sizes]
        for i, part in enumerate(() if state is None else state if layer == "lstm" else [state]):
            part = np.stack(list(map(batch_first, part))) if timed else _f64(part)
            parts[i] = part.reshape(parts[i].shape)
        return parts

    def pack(parts, timed=False):
        """From h and c of each layer and direction."""
        form = as_given if timed else (lambda a: a[0]) if unbatched else (lambda a: a)
        h, c = (np.stack(list(map(form, part))) for part in zip(*parts, strict=True))
        return (h, c) if layer == "lstm" else h

    scales = {i: batch_first(a) for i, a in (scales or {}).items()}
    given, seconds, pullbacks = (unpack(state), unpack(options.get("reset_state"))), [], []
    for i, pair in enumerate(params):
        x, ys = x * scales.get(i, 1), []
        for d, weights in enumerate(pair):
            k, backwards = i * directions + d, d == 1 or options.get("reverse", False)
            states = ([part[k, :, 0] for part in parts] for parts in given)
            y, history, pull = _direction(
                layer, weights, options, x, *states, taken, resets, backwards
            )
            done = taken[:, ::-1].cumsum(1)[:, ::-1] if backwards else taken.cumsum(1)
            shown = np.arange(rows)[:, None], done if every else taken.sum(1, keepdims=True)
            ys.append(y)
            seconds.append([part[shown] if every else part[shown][:, 0] for part in history])
            pullbacks.append((pull, shown))
        x = sum(ys) if summed else np.concatenate(ys, axis=2)

    def pullback(dy, dstate=None):
        dy, d_seconds, dparams, found = batch_first(dy), unpack(dstate, every), [], {}
        for i in reversed(range(len(params))):
            dys, dy, grads = [dy] * directions if summed else np.split(dy, directions, 2), 0, []
            for k, part in enumerate(dys, start=i * directions):
                pull, shown = pullbacks[k]
                d_history = [np.zeros((rows, steps + 1, size)) for size in sizes]
                for total, d in zip(d_history, d_seconds, strict=True):
                    np.add.at(total, shown, d[k])
                dw, dx, *found[k] = pull(part, *d_history)
                dy = dy + dx * scales.get(i, 1)
                grads.append(dw)
            dparams.insert(0, tuple(grads))
        d_states = list(map(pack, zip(*(found[k] for k in sorted(found)), strict=True)))
        count = 1 if options.get("reset_state") is None else 2
        return tuple(dparams), as_given(dy), *d_states[:count]

    return (as_given(x), pack(seconds, every)), pullback
