"""Trains recurrent PPO agents on a task of memory, with `jaxrnn.fuse` as the only change.

The agent is ordinary Flax: a scanned GRU that is reset between episodes, acting one step at a time,
with all of training in one `jit` and a `vmap` over seeds. The defaults suit a GPU. On a CPU, try
--envs 32 --steps 32 --hidden 32 --seeds 2 --delay 6.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import Array, lax, random

import jaxrnn

CUES = 4
DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
VALUE_WEIGHT, ENTROPY_WEIGHT = 0.5, 0.01
LEARNING_RATE = 2e-3


class Episode(NamedTuple):
    """Shows a cue once, and later asks for it. The right answer earns 1, so chance earns 1/4."""

    cue: Array
    delay: Array
    age: Array

    @classmethod
    def start(cls, key: Array, longest: int) -> "Episode":
        cue, delay = random.randint(key, (2,), 0, jnp.array([CUES, longest]))
        return cls(cue, delay + 1, jnp.zeros_like(delay))

    def observe(self) -> Array:
        return jnp.append(jax.nn.one_hot(self.cue, CUES) * (self.age == 0), self.age == self.delay)

    def step(self, action: Array, following: "Episode") -> tuple["Episode", Array, Array]:
        done, older = self.age == self.delay, self._replace(age=self.age + 1)
        episode = jax.tree.map(functools.partial(jnp.where, done), following, older)
        return episode, jnp.float32(done & (action == self.cue)), done


class ScannedGRU(nn.Module):
    @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, h: Array, x: Array, fresh: Array) -> tuple[Array, Array]:
        return nn.GRUCell(h.shape[-1])(jnp.where(fresh[:, None], 0, h), x)


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, h: Array, observations: Array, fresh: Array) -> tuple[Array, Array, Array]:
        """From h [B, H], observations [T, B, I] and fresh [T, B]: h, log-policy and values."""
        dense = functools.partial(nn.Dense, h.shape[-1])
        h, y = ScannedGRU()(h, nn.relu(dense()(observations)), fresh)
        logits = nn.Dense(CUES, kernel_init=nn.initializers.normal(0.01))(nn.relu(dense()(y)))
        return h, nn.log_softmax(logits), nn.Dense(1)(nn.relu(dense()(y)))[..., 0]


class Transition(NamedTuple):
    observation: Array
    fresh: Array  # the first step of an episode
    action: Array
    log_probability: Array
    value: Array
    reward: Array
    done: Array


def of_action(log_policy: Array, action: Array) -> Array:
    return (log_policy * jax.nn.one_hot(action, CUES)).sum(-1)


def advantages(rollout: Transition, last_value: Array) -> Array:
    def step(later: tuple[Array, Array], now: Transition) -> tuple[Any, Array]:
        advantage, value = later
        future = jnp.where(now.done, 0, DISCOUNT * (value + GAE_LAMBDA * advantage))
        advantage = now.reward + future - now.value
        return (advantage, now.value), advantage

    return lax.scan(step, (jnp.zeros_like(last_value), last_value), rollout, reverse=True)[1]


def loss(params: Any, apply: Callable[..., Any], batch: tuple[Array, Transition, Array]) -> Array:
    h, old, advantage = batch
    _, log_policy, value = apply(params, h[0], old.observation, old.fresh)
    ratio = jnp.exp(of_action(log_policy, old.action) - old.log_probability)
    weight = jax.nn.standardize(advantage, axis=(0, 1))
    gain = jnp.minimum(ratio * weight, ratio.clip(1 - CLIP, 1 + CLIP) * weight)
    entropy = -(jnp.exp(log_policy) * log_policy).sum(-1)
    error = (value - old.value - advantage) ** 2
    return jnp.mean(VALUE_WEIGHT * error - gain - ENTROPY_WEIGHT * entropy)


def train(options: argparse.Namespace, key: Array) -> Array:
    """Trains one agent, and gives the mean return of each update's episodes."""
    network = ActorCritic()
    apply = network.apply
    schedule = optax.linear_schedule(
        LEARNING_RATE, 0, options.updates * options.epochs * options.minibatches
    )
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(schedule, eps=1e-5))

    def start(key: Array) -> Episode:
        return jax.vmap(Episode.start, (0, None))(random.split(key, options.envs), options.delay)

    def look(episodes: Episode) -> tuple[Array, Array]:  # a sequence of one step
        return jax.vmap(Episode.observe)(episodes)[None], episodes.age[None] == 0

    def learn(learner: Any, batch: Any) -> tuple[Any, None]:
        params, moments = learner
        changes, moments = optimizer.update(jax.grad(loss)(params, apply, batch), moments)
        return (optax.apply_updates(params, changes), moments), None

    def update(state: Any, key: Array) -> tuple[Any, Array]:
        (params, moments), (first_h, episodes) = state

        def act(actor: tuple[Array, Episode], key: Array) -> tuple[Any, Transition]:
            (h, episodes), (to_act, to_start) = actor, random.split(key)
            seen = look(episodes)
            h, log_policy, value = apply(params, h, *seen)
            action = random.categorical(to_act, log_policy)
            episodes, *outcome = jax.vmap(Episode.step)(episodes, action[0], start(to_start))
            chosen = (a[0] for a in (*seen, action, of_action(log_policy, action), value))
            return (h, episodes), Transition(*chosen, *outcome)

        to_act, to_shuffle = random.split(key)
        actor, rollout = lax.scan(act, (first_h, episodes), random.split(to_act, options.steps))
        last_value = apply(params, actor[0], *look(actor[1]))[2][0]
        data = first_h[None], rollout, advantages(rollout, last_value)

        def epoch(learner: Any, key: Array) -> tuple[Any, None]:
            rows = random.permutation(key, options.envs).reshape(options.minibatches, -1)
            return lax.scan(learn, learner, jax.tree.map(lambda a: a[:, rows].swapaxes(0, 1), data))

        learner, _ = lax.scan(epoch, (params, moments), random.split(to_shuffle, options.epochs))
        return (learner, actor), rollout.reward.sum() / rollout.done.sum().clip(1)

    to_init, to_start, to_train = random.split(key, 3)
    h, episodes = jnp.zeros((options.envs, options.hidden)), start(to_start)
    params = network.init(to_init, h, *look(episodes))
    state = (params, optimizer.init(params)), (h, episodes)
    return lax.scan(update, state, random.split(to_train, options.updates))[1]


def run(options: argparse.Namespace, fuse: bool) -> float:
    """Trains every seed, prints how it went, and gives the seconds that training took."""
    keys = random.split(random.key(0), options.seeds)
    everything = jax.vmap(functools.partial(train, options))
    program = jax.jit(jaxrnn.fuse(everything) if fuse else everything)  # the only change
    begun = time.perf_counter()
    compiled = program.lower(keys).compile()
    if options.compare:
        compiled(keys).block_until_ready()  # the first call also compiles and loads GPU kernels
    ready = time.perf_counter()
    returns = np.asarray(compiled(keys))
    seconds = time.perf_counter() - ready
    rate = options.seeds * options.updates * options.steps * options.envs / seconds
    print(
        f"{'With' if fuse else 'Without'} fuse: {seconds:.2f} s ({rate:,.0f} steps a second), "
        f"after {ready - begun:.1f} s to get ready\n"
        f"  each seed's return: first {returns[:, 0].round(2)}, last {returns[:, -1].round(2)}",
        flush=True,
    )
    if fuse:
        print(jaxrnn.explain(program, keys), flush=True)
    return seconds


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    counts = {
        "seeds": (4, "agents trained side by side"),
        "envs": (256, "environments for each agent"),
        "steps": (128, "steps in a rollout"),
        "hidden": (128, "units of the GRU"),
        "updates": (40, "rollouts"),
        "epochs": (4, "passes over each rollout"),
        "minibatches": (4, "gradient steps in a pass"),
        "delay": (20, "the most steps between cue and question"),
    }
    for name, (default, meaning) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default})")
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--no-fuse", action="store_true", help="train as Flax alone would")
    ways.add_argument("--compare", action="store_true", help="time a second run of each way")
    options = parser.parse_args(argv)
    for name in counts:
        if getattr(options, name) < 1:
            parser.error(f"--{name} needs a whole number above 0, not {getattr(options, name)}")
    if options.envs % options.minibatches:
        parser.error(
            f"--envs {options.envs} must be a multiple of --minibatches, {options.minibatches}"
        )
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    print(f"On {jax.devices()[0].device_kind}. Without memory, the return is {1 / CUES}.")
    seconds = run(options, fuse=not options.no_fuse)
    if options.compare:
        print(f"End to end, fuse trains {run(options, fuse=False) / seconds:.2f} times as fast.")


if __name__ == "__main__":
    main()
