"""The step of a random loop, and its arguments."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

from random_loops import parts
from random_loops.recipes import TWISTED_EXTRAS, Dice

SKIPPED = -0.4  # a recipe that `skips` passes over each step whose first "row" input is no larger


def _order(recipe, index):
    """The order of the axes in the arithmetic (index 0) or in a state, from rows before units."""
    plain = tuple(range(len(recipe.rows) + 1))
    index = index if recipe.packed is None else min(index, 1)  # stacked states share an order
    return recipe.orders[index] if index < len(recipe.orders) else plain


def _stored(recipe, states):
    turned = [h.transpose(_order(recipe, 1 + i)) for i, h in enumerate(states)]
    return turned if recipe.packed is None else jnp.stack(turned, recipe.packed)


def _loaded(recipe, stored):
    turned = stored if recipe.packed is None else jnp.unstack(stored, axis=recipe.packed)
    return [h.transpose(np.argsort(_order(recipe, 1 + i))) for i, h in enumerate(turned)]


def draw_arguments(recipe, member=0):
    """`{"w": weights, "carry": the first carry, "xs": sequences}` for one member of a `vmap`."""
    rng = np.random.default_rng([recipe.seed, member])

    def uniform(*shape, scale=1.0):
        return scale * rng.uniform(-1, 1, shape)

    steps, rows, hidden = recipe.steps, recipe.rows, recipe.hidden
    gates = recipe.gates + recipe.spare_gates
    w = {
        "r": uniform(hidden, gates, hidden, scale=hidden**-0.5),
        "u": uniform(recipe.width, gates, hidden),
        "unit": uniform(hidden),
        "row constant": uniform(*rows),
        "scalar": uniform(),
        "down": uniform(hidden, 5, scale=hidden**-0.5),
        "up": uniform(hidden, 11, scale=0.5),
    }
    states, held = [uniform(*rows, hidden) for _ in range(recipe.states)], uniform(*rows, hidden)
    xs = {
        "x": uniform(steps, *rows, recipe.width),
        "row": uniform(steps, *rows),
        "step": uniform(steps),
        "done": rng.random((steps, *rows)) < 0.3,
        "sequence": uniform(steps, *rows, hidden),
        "seen": uniform(steps, *rows, hidden),
    }
    for step, extent, value in recipe.gaps if member == 0 else ():
        depth = {"step": 0, "row": len(rows), "element": len(rows) + 1}[extent]
        xs["seen"][step % steps, *[0] * depth] = float(value)
    if recipe.clock:
        dtype, tick, _ = recipe.clock
        xs["due"] = (tick * np.arange(steps)).astype(dtype)[:: -1 if recipe.reverse else 1]
    if recipe.unread and recipe.skips:
        skipped = xs["row"].reshape(steps, -1)[:, 0] <= SKIPPED
        xs["x"][skipped] = xs["sequence"][skipped] = float(recipe.unread)
    elif recipe.unread and "reset" in recipe.inputs:
        for h in states:
            h[xs["done"][-1 if recipe.reverse else 0]] = float(recipe.unread)
    carry = {"states": jax.tree.map(np.asarray, _stored(recipe, states)), "held": held}
    return {"w": w, "carry": carry, "xs": xs}


def first_extras(recipe, carry, xs):
    """The first value of each carry beside the states."""
    held, x = carry["held"], jnp.nan_to_num(xs["x"][0], posinf=1)
    starts = {
        "counter": lambda: jnp.int32(1),
        "small counter": lambda: jnp.int8(100),
        "key": lambda: jax.random.key(recipe.seed),
        "loss": lambda: 0.0,
        "trace": lambda: held,
        "filter": lambda: x,
        "late filter": lambda: (x, x / 2),
    }
    extras = {name: starts.get(name, lambda: jnp.zeros_like(held))() for name in recipe.extras}
    return extras | ({"clock": jnp.zeros((), recipe.clock[0])} if recipe.clock else {})


def _read_clock(recipe, time, xs):
    """A comparison that the clock's last bit decides."""
    _, tick, reading = recipe.clock
    if reading == "schedule":
        return time < xs["due"]
    if reading == "period":
        return jnp.abs(time) % abs(2 * tick) < abs(tick)
    return sum((time < round(k * tick, 6)) / 2 for k in (6, 8, 10, 11))


def _advance_extras(recipe, extras, x, xs, shape):
    """Steps the carries that feed the cell, in place. Returns x and the values that they give."""
    given = []
    if "filter" in extras:
        x = extras["filter"] = extras["filter"] / 2 + x
    if "late filter" in extras:
        level, previous = extras["late filter"]
        extras["late filter"] = 0.5 * level + previous, x
        x = level
    for name, increment in (("counter", 1), ("small counter", 23)):
        if name in extras:
            given.append(jnp.cos(extras[name].astype(x.dtype)))
            extras[name] += increment
    if "key" in extras:
        extras["key"], key = jax.random.split(extras["key"])
        given.append(jax.random.normal(key, shape, x.dtype))
    if "frozen" in extras:
        given.append(lax.stop_gradient(extras["frozen"]))
    if "clock" in extras:
        given.append(_read_clock(recipe, extras["clock"], xs).astype(x.dtype))
        extras["clock"] += recipe.clock[1]
    return x, given


def _follow_states(extras, new, w, xs):
    """Steps the carries that the cell feeds, in place."""
    updates = {
        "loss": lambda old: old + nn.logsumexp(new[-1] @ w["u"][:, 0].T),
        "copy": lambda old: new[-1],
        "trace": lambda old: jnp.maximum(0.9 * old, new[0]),
        "metric": lambda old: 0.9 * old + 0.1 * jnp.square(new[0] - xs["seen"]),
        # The square root's derivative is infinite wherever the unit is negative.
        "idle": lambda old: old / 2 + jnp.sqrt(new[0] * (new[0] > 0)),
        "frozen": lambda old: old / 2 + new[0] * new[-1],
    }
    extras.update({name: updates[name](old) for name, old in extras.items() if name in updates})


def _given(recipe, w, carry, xs):
    inputs = {
        "unit": lambda: nn.sigmoid(w["unit"]),
        "row": lambda: xs["row"][..., None],
        "row constant": lambda: w["row constant"][..., None],
        "held": lambda: carry["held"],
        "sequence": lambda: xs["sequence"],
        "step": lambda: xs["step"],
        "scalar": lambda: w["scalar"],
    }
    return [inputs[name]() for name in recipe.inputs if name in inputs]


def _functions(recipe):
    """An endless supply of (unary function, binary function, index), the same at every trace."""
    dice = Dice([1, recipe.functions or 0])
    while recipe.functions is None:
        yield (lambda v: v), jnp.add, 0
    while True:
        binary = dice.pick(parts.BINARY)
        swapped = dice.pick([binary, lambda a, b, binary=binary: binary(b, a)])
        yield dice.pick(parts.UNARY), swapped, dice.below(1000)


def step(recipe, w, carry, xs):
    """One step. Each gate, input and state enters a random expression for the new states."""
    hs, extras, functions = (
        _loaded(recipe, carry["states"]),
        {**carry["extras"]},
        _functions(recipe),
    )
    shape, order = hs[0].shape, _order(recipe, 0)

    def at(site, value):
        for name in (name for place, name in recipe.mixers if place == site):
            value = (parts.MIXERS | parts.REWRITTEN_MIXERS)[name](value, w, hs)
        for twist in (twist for place, twist in recipe.twists if place == site):
            value = twist(value, xs)
        return value

    def turn(value):
        return jnp.broadcast_to(value, shape).transpose(order)

    def turn_back(value):
        return value.transpose(np.argsort(order))

    hs = [at("old", h) for h in hs]
    x, given = _advance_extras(recipe, extras, at("input", xs["x"]), xs, shape)
    given = [at("given", value) for value in (*given, *_given(recipe, w, carry, xs))]
    if "reset" in recipe.inputs:
        hs = [jnp.where(xs["done"][..., None], w["unit"], h) for h in hs]
    operand = at("operand", hs[0] if recipe.before is None else parts.UNARY[recipe.before](hs[0]))
    r, u, masks = at("weights", w["r"]), at("input weights", w["u"]), (carry["held"], w["unit"])
    z = parts.gate_sums(recipe.product, r, u, operand, x, masks, at)
    if any(site == "tiled" for site, _ in recipe.twists):
        copies = jnp.split(at("tiled", jnp.tile(hs[-1], len(z))), len(z), -1)
        z = [gate + copy / 2 for gate, copy in zip(z, copies, strict=True)]
    z = [at("gate", z[0]), *z[1 : recipe.gates]]

    values = [turn(value) for value in (*hs, *z)]
    total = at("turned", turn(z[0] + at("bias", w["unit"])))
    for other in [*z[1:], *given, *hs[1:]]:
        unary, binary, _ = next(functions)
        values.append(total := binary(unary(total), turn(other)))
    total = turn(at("total", turn_back(total)))
    new = []
    for _ in hs:
        unary, binary, index = next(functions)
        mixed = binary(unary(values[index % len(values)]), total)
        new.append(at("new", turn_back(jnp.tanh(total / 2 + mixed / 3))))
    if "zoneout" in recipe.inputs:
        new = [jnp.where(xs["sequence"] > 0.5, h, n) for h, n in zip(hs, new, strict=True)]

    values += new
    shown = [values[i % len(values)] for i in recipe.shown]
    shown += [extras["copy"]] if "copy" in extras else []
    _follow_states(extras, new, w, xs)
    extras |= {name: at("extra", extras[name]) for name in extras if name in TWISTED_EXTRAS}
    carry = {**carry, "states": _stored(recipe, new), "extras": extras}
    return carry, {"output": at("output", new[0]), "shown": shown}
