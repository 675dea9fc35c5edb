"""Writes docs/api.md from the docstrings, with griffe2md, which the `lint` extra installs."""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe
import griffe2md

ROOT = Path(__file__).parents[1]
MODULES = ("jaxrnn", "jaxrnn.nnx", "jaxrnn.linen", "jaxrnn.convert", "jaxrnn.compat")
HEAD = """# Reference

Every public name. `python scripts/api_docs.py` writes this page from the docstrings.

| In a signature | Means |
|---|---|
| `ArrayInput` | a JAX array, anything that NumPy reads, or a list of numbers |
| `PyTree` | arrays in any nesting of containers |
| `Params`, `ParamsLike` | a tuple of layers, each a tuple of `Weights`; or [another form](interface.md#parameters) of that |
| `Implementation` | `None`, `"native"` or `"xla"` |
| `Merge` | `"concat"` or `"sum"` |
| `ActivationFn` | an elementwise function from one array to another |
| `LayerFunction`, `LayerOptions` | `lstm`, `gru` or `rnn`, and their keyword arguments |
| `KerasLayer` | a layer of Keras 3 or of `tf_keras` |
"""  # noqa: E501
STYLE: griffe2md.ConfigDict = {
    "inherited_members": False,
    "line_length": 100,
    "members": False,
    "show_bases": False,
    "show_signature_annotations": True,
    "summary": False,
}
TIDYING = [
    (r" \(<code>.*?</code>\)|<code>.*?</code> – ", ""),  # The signature has each type already.
    (r"\[(\*\*\w+\*\*)\]\(#[\w.]+\)", r"\1"),  # An attribute has no heading to link to.
    (r"\*\*(\*\*?\w+)\*\*", r"`\1`"),
    (r"dataclasses\.InitVar\[\s*(.*?)\s*\]", r"\1"),
    (r"\b_(stack|state_dict)\.", ""),
    ("```python", "```py"),  # CI runs the manual's `python` blocks.
    (r"\n\s*\n", "\n\n"),
]


def sections() -> Iterator[str]:
    reading = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    package = griffe.load(
        "jaxrnn", search_paths=[ROOT], docstring_parser="google", docstring_options=reading
    )
    for path in MODULES:
        module = package.modules_collection[path]
        yield griffe2md.render_object_docs(module, STYLE | {"heading_level": 2})
        for member in (module[str(name)] for name in module.exports):
            yield griffe2md.render_object_docs(member, STYLE | {"heading_level": 3})
            if member.is_class and "__call__" in member.all_members:
                yield griffe2md.render_object_docs(member["__call__"], STYLE | {"heading_level": 4})


def page() -> str:
    text = "\n\n".join([HEAD, *sections()])
    for pattern, replacement in TIDYING:
        text = re.sub(pattern, replacement, text)
    return text.strip() + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only say whether it is current")
    file = ROOT / "docs" / "api.md"
    if not parser.parse_args().check:
        file.write_text(page(), encoding="utf-8")
    elif file.read_text(encoding="utf-8") != page():
        sys.exit("docs/api.md is out of date. Run `python scripts/api_docs.py`.")
