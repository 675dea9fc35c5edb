"""Trains a character-level LSTM language model, scores it on held-out text, and samples from it."""

import argparse
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jaxrnn
import jaxrnn.nnx

BATCH = 32
WINDOW = 64  # characters in a training sequence
EMBEDDING = 64
SHORTEST_TEXT = 1000
MOST_HELD_OUT = 50_000
SAMPLE_LENGTH = 400
TEMPERATURE = 0.7


class CharModel(nnx.Module):
    def __init__(self, alphabet: int, options: argparse.Namespace, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(
            alphabet, EMBEDDING, embedding_init=nnx.initializers.normal(1.0), rngs=rngs
        )
        self.lstm = jaxrnn.nnx.LSTM(
            EMBEDDING,
            options.hidden,
            options.layers,
            dtype=options.dtype,
            implementation=options.implementation,
            rngs=rngs,
        )
        self.head = nnx.Linear(options.hidden, alphabet, rngs=rngs)

    def __call__(
        self, characters: jax.Array, state: jaxrnn.LSTMState | None = None
    ) -> tuple[jax.Array, jaxrnn.LSTMState]:
        """[B, T] characters -> [B, T, alphabet] logits of the next ones, and the final state."""
        y, state = self.lstm(self.embed(characters), state)
        return self.head(y.astype(jnp.float32)), state


def bits_per_character(model: CharModel, text: jax.Array) -> jax.Array:
    logits, _ = model(text[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean() / jnp.log(2)


def train(model: CharModel, text: np.ndarray, steps: int, seed: int) -> list[float]:
    """Updates the model, and returns the loss of each step."""
    schedule = optax.cosine_decay_schedule(1e-2, steps, alpha=0.05)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    graph, params = nnx.split(model)

    @jax.jit
    def step(params: nnx.State, moments: optax.OptState, batch: jax.Array) -> tuple:
        loss, gradients = jax.value_and_grad(
            lambda params: bits_per_character(nnx.merge(graph, params), batch)
        )(params)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), moments, loss

    windows = np.lib.stride_tricks.sliding_window_view(text, WINDOW + 1)
    starts = np.random.default_rng(abs(seed)).integers(len(windows), size=(steps, BATCH))
    moments = optimizer.init(params)
    print(jaxrnn.explain(step, params, moments, windows[starts[0]]), flush=True)

    losses = []
    for rows in (progress := tqdm(starts, desc="Training", unit="step")):
        params, moments, loss = step(params, moments, windows[rows])
        losses.append(float(loss))
        progress.set_postfix_str(f"{np.mean(losses[-20:]):.2f} bits", refresh=False)
    nnx.update(model, params)
    return losses


@nnx.jit
def sample(model: CharModel, prompt: jax.Array, key: jax.Array) -> jax.Array:
    """Reads the prompt in one call, then writes a character at a time, passing the state on."""

    def write(carry: tuple, key: jax.Array) -> tuple:
        logits, state = carry
        character = jax.random.categorical(key, logits / TEMPERATURE)
        logits, state = model(character[None, None], state)
        return (logits[0, -1], state), character

    logits, state = model(prompt[None])
    return jax.lax.scan(write, (logits[0, -1], state), jax.random.split(key, SAMPLE_LENGTH))[1]


def read_text(path: Path | None) -> str:
    """The file's text with plain newlines. Exits with one line if it cannot be trained on."""
    if path is None:
        # Python's manual repeats paragraphs across topics, which would leak into the held-out part.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        decoded = charset_normalizer.from_path(path).best()
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}.")
    if decoded is None or "\0" in str(decoded):
        sys.exit(f"error: {path} is not a text file. Save it as plain text, such as UTF-8.")
    text = re.sub(r"\r\n?", "\n", str(decoded))
    if not text.strip():
        sys.exit(f"error: {path} is empty. Training needs at least {SHORTEST_TEXT} characters.")
    if len(text) < SHORTEST_TEXT:
        sys.exit(
            f"error: {path} is too short: it has {len(text)} characters, "
            f"and training needs at least {SHORTEST_TEXT}."
        )
    return text


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text!r}")
    return int(text)


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="text to learn (default: Python's reference manual)")
    add("--steps", type=positive, default=600, help="default: %(default)s")
    add("--hidden", type=positive, default=256, help="default: %(default)s")
    add("--layers", type=positive, default=1, help="default: %(default)s")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="of the LSTM's arithmetic; the weights stay float32 (default: %(default)s)",
    )
    add("--implementation", choices=["native", "xla"], help="default: the fastest that applies")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--curve", type=Path, metavar="CSV", help="write the loss of each step here")
    options = parser.parse_args(argv)
    if options.curve and (options.curve.is_dir() or not options.curve.parent.is_dir()):
        parser.error(f"--curve needs a file in a folder that exists, not {options.curve}")
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    code_points = np.frombuffer(read_text(options.file).encode("utf-32-le"), "<u4")
    alphabet, text = np.unique(code_points, return_inverse=True)
    split = len(text) - min(len(text) // 10, MOST_HELD_OUT)
    training, held_out = np.split(text.astype(np.int32), [split])
    print(f"{len(text):,} characters of {len(alphabet)} kinds, on {jax.devices()[0].device_kind}\n")

    model = CharModel(len(alphabet), options, nnx.Rngs(options.seed))
    losses = train(model, training, options.steps, options.seed)
    if options.curve:
        rows = [f"{step},{loss:.5f}\n" for step, loss in enumerate(losses, 1)]
        options.curve.write_text("".join(["step,bits_per_character\n", *rows]))

    bits = nnx.jit(bits_per_character)(model, held_out[None])
    counts = np.bincount(training, minlength=len(alphabet)) + 1
    baseline = -np.log2(counts / counts.sum())[held_out[1:]].mean()
    print(f"\nHeld out: {bits:.3f} bits per character (character frequencies: {baseline:.3f})")

    written = np.asarray(sample(model, held_out[:WINDOW], jax.random.key(options.seed)))
    print("\nSample:\n" + "".join(map(chr, alphabet[written])))


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # the sample may hold what the terminal cannot show
    main()
