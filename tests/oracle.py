"""The recurrent layers and their gradients in float64 NumPy. It shares no code with the package.

Each function returns its result and a pullback, from the result's cotangent to the arguments'.
test_reference_data.py holds it to Paddle, to PyTorch and to finite differences.
"""

from types import SimpleNamespace

import numpy as np


def _f64(a):
    return np.asarray(a).astype(np.float64)


def _sigmoid(a):
    return np.exp(-np.logaddexp(0, -a))


def _slope(a):
    return _sigmoid(a) * _sigmoid(-a)


def _lstm_step(w, options, xw, h, c, note):
    i, f, g, o = np.split(xw + h @ w.recurrent + w.recurrent_bias, 4, axis=1)
    i, f, g = i + w.peephole[0] * c, f + w.peephole[1] * c, np.tanh(g)
    free = _sigmoid(f) * c + _sigmoid(i) * g
    limit = options.get("cell_clip") or np.inf
    c_new = np.clip(free, -limit, limit)
    o = o + w.peephole[2] * c_new
    out = _sigmoid(o) * np.tanh(c_new)

    def pull(dh, dc):
        if w.projection is not None:
            note("projection", out, dh)
            dh = dh @ w.projection.T
        do = dh * np.tanh(c_new) * _slope(o)
        dc = (dc + dh * _sigmoid(o) * (1 - np.tanh(c_new) ** 2) + do * w.peephole[2]) * (
            free == c_new
        )
        di, df = dc * g * _slope(i), dc * c * _slope(f)
        d = np.concatenate([di, df, dc * _sigmoid(i) * (1 - g * g), do], axis=1)
        note("peephole", None, np.stack([di * c, df * c, do * c_new], axis=1))
        note("recurrent", h, d)
        note("recurrent_bias", None, d)
        return d, d @ w.recurrent.T, dc * _sigmoid(f) + di * w.peephole[0] + df * w.peephole[1]

    pull.to_kink = np.abs(np.abs(free) - limit)
    return out if w.projection is None else out @ w.projection, c_new, pull


def _gru_step(w, options, xw, h, c, note):
    after, size = options.get("reset_after", True), h.shape[1]
    hr = h @ w.recurrent + w.recurrent_bias
    r, z, _ = np.split(xw + hr, 3, axis=1)
    last = np.s_[..., 2 * size :]
    if after:
        n = np.tanh(xw[last] + _sigmoid(r) * hr[last])
    else:
        n = np.tanh(xw[last] + (_sigmoid(r) * h) @ w.recurrent[last] + w.recurrent_bias[last])

    def pull(dh, dc):
        dz, dn = dh * (h - n) * _slope(z), dh * _sigmoid(-z) * (1 - n * n)
        if after:
            dr, through_h, through_reset = dn * hr[last] * _slope(r), dn * _sigmoid(r), 0 * dn
        else:
            dr, through_h, through_reset = dn @ w.recurrent[last].T * h * _slope(r), 0 * dn, dn
        first = np.concatenate([dr, dz, through_h], axis=1)
        second = np.concatenate([0 * dr, 0 * dz, through_reset], axis=1)
        note("recurrent", h, first)
        note("recurrent", _sigmoid(r) * h, second)
        note("recurrent_bias", None, first + second)
        dh = dh * _sigmoid(z) + first @ w.recurrent.T
        if not after:
            dh = dh + dn @ w.recurrent[last].T * _sigmoid(r)
        return np.concatenate([dr, dz, dn], axis=1), dh, dc

    return _sigmoid(-z) * n + _sigmoid(z) * h, c, pull


def _rnn_step(w, options, xw, h, c, note):
    relu = options.get("activation") == "relu"
    total = xw + h @ w.recurrent + w.recurrent_bias
    out = np.maximum(total, 0) if relu else np.tanh(total)

    def pull(dh, dc):
        d = dh * (total > 0 if relu else 1 - out * out)
        note("recurrent", h, d)
        note("recurrent_bias", None, d)
        return d, d @ w.recurrent.T, dc

    pull.to_kink = np.abs(total)
    return out, c, pull


_STEPS = {"lstm": _lstm_step, "gru": _gru_step, "rnn": _rnn_step}


def _direction(layer, weights, options, x, h, c, lengths, resets, backwards):
    """x [B, T, I] -> y, h, c. Each row is put in the order in which it runs, and back after."""
    given = {k: _f64(a) for k, a in weights._asdict().items() if a is not None}
    absent = {"bias": 0, "recurrent_bias": np.zeros(given["input"].shape[1]), "peephole": [0] * 3}
    w = SimpleNamespace(**{**absent, "projection": None, **given})
    time = np.arange(x.shape[1])
    live = time < lengths[:, None]
    order = np.where(live & backwards, lengths[:, None] - 1 - time, time)
    order = (np.arange(len(x))[:, None], order)  # its own inverse
    episode = np.cumsum(resets, axis=1)[order]
    fresh = np.diff(episode, axis=1, prepend=episode[:, :1] if backwards else 0) != 0
    x = np.where(live[..., None], x[order], 0)
    xw, y = x @ w.input + w.bias, np.zeros((*live.shape, h.shape[1]))
    h, c, pulls, terms = h.copy(), c.copy(), [], {}

    def note(field, left, right):
        """Adds leftᵀ·right, or the sum of right's rows, to a weight's gradient."""
        terms.setdefault(field, []).append((left, right))

    for t in time:
        rows, restart = live[:, t], live[:, t] & fresh[:, t]
        h[restart], c[restart] = 0, 0
        h[rows], c[rows], pull = _STEPS[layer](w, options, xw[rows, t], h[rows], c[rows], note)
        y[rows, t] = h[rows]
        pulls.append((t, rows, restart, pull))

    if margin := options.get("near_kink"):
        y = np.zeros((*live.shape, c.shape[1] or h.shape[1]), bool)
        for t, rows, _, pull in pulls:
            y[rows, t] = pull.to_kink < margin

    def pullback(dy, dh, dc):
        terms.clear()
        dy, dh, dc, dxw = dy[order], dh.copy(), dc.copy(), np.zeros_like(xw)
        for t, rows, restart, pull in reversed(pulls):
            dxw[rows, t], dh[rows], dc[rows] = pull(dh[rows] + dy[rows, t], dc[rows])
            dh[restart], dc[restart] = 0, 0
        note("input", x[live], dxw[live])
        note("bias", None, dxw[live])
        grads = {field: np.zeros_like(a) for field, a in given.items()}
        for field in terms.keys() & given.keys():
            left, right = zip(*terms[field], strict=True)
            right = np.concatenate(right)
            grads[field] = right.sum(0) if left[0] is None else np.concatenate(left).T @ right
        return weights._replace(**grads), (dxw @ w.input.T)[order], dh, dc

    return y[order], h, c, pullback


def oracle(layer, params, x, state=None, *, lengths=None, resets=None, scales=None, **options):
    """`jaxrnn.<layer>(...)`, and its pullback `(dy, dstate) -> (dparams, dx, dstate)`.

    An LSTM's state is a plain pair. `scales[i]` multiplies layer i's input: a dropout mask.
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
    resets = np.zeros((rows, steps)) if resets is None else batch_first(resets)
    output, width = params[0][0].recurrent.shape
    sizes = (output, width // 4 if layer == "lstm" else 0)

    def unpack(state):
        parts = [np.zeros((len(params) * directions, rows, size)) for size in sizes]
        for i, part in enumerate(() if state is None else state if layer == "lstm" else [state]):
            parts[i] = _f64(part).reshape(parts[i].shape)
        return parts

    def pack(*parts):
        h, c = (a[:, 0] if unbatched else a for a in parts)
        return (h, c) if layer == "lstm" else h

    scales = {i: batch_first(a) for i, a in (scales or {}).items()}
    (h, c), pullbacks = unpack(state), []
    for i, pair in enumerate(params):
        x, ys = x * scales.get(i, 1), []
        for d, weights in enumerate(pair):
            k, backwards = i * directions + d, d == 1 or options.get("reverse", False)
            y, h[k], c[k], pull = _direction(
                layer, weights, options, x, h[k], c[k], lengths, resets, backwards
            )
            ys.append(y)
            pullbacks.append(pull)
        x = sum(ys) if summed else np.concatenate(ys, axis=2)

    def pullback(dy, dstate=None):
        dy, (dh, dc), dparams = batch_first(dy), unpack(dstate), []
        for i in reversed(range(len(params))):
            dys, dy, grads = [dy] * directions if summed else np.split(dy, directions, 2), 0, []
            for k, part in enumerate(dys, start=i * directions):
                dw, dx, dh[k], dc[k] = pullbacks[k](part, dh[k], dc[k])
                dy = dy + dx * scales.get(i, 1)
                grads.append(dw)
            dparams.insert(0, tuple(grads))
        return tuple(dparams), as_given(dy), pack(dh, dc)

    return (as_given(x), pack(h, c)), pullback
