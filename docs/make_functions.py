"""Writes functions.md from the docstrings."""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax_norms.equinox
import jax_norms.linen
import jax_norms.nnx

PAGE = Path(__file__).with_name("functions.md")
HEADER = """\
# Functions

<!-- Written by make_functions.py. Edit the docstrings, then run it. -->

[Numerics](numerics.md) has the rules that all of these share, and the edge cases."""


def sections() -> dict[str, dict[str, Callable[..., Any]]]:
    functions = {name: getattr(jax_norms, name) for name in jax_norms.__all__}
    titles = {
        "fuse": "Whole programs",
        "explain": "Whole programs",
        "norms": "Norms",
        "losses": "Losses",
        "output_layer": "The output layer",
    }
    found: dict[str, dict[str, Callable[..., Any]]] = {t: {} for t in (*titles.values(), "Others")}
    for name, function in sorted(functions.items(), key=lambda item: source_order(item[1])):
        found[titles.get(function.__module__.split(".")[2], "Others")][name] = function
    layers = {f"{n}.convert": getattr(jax_norms, n).convert for n in ("nnx", "linen", "equinox")}
    found["Whole programs"]["nnx.fuse"] = jax_norms.nnx.fuse
    return found | {"Layers": layers}


def source_order(function: Callable[..., Any]) -> tuple[str, int]:
    """Docstrings refer back to those above them in their file."""
    return function.__module__, inspect.getsourcelines(function)[1]


def signature(name: str, function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    text = name + str(bare).replace("'", '"')
    return textwrap.fill(text, 100, subsequent_indent=" " * (len(name) + 1))


def markdown(paragraph: str) -> str:
    title, _, body = paragraph.partition("\n")
    if title in ("Args:", "Attributes:"):
        return re.sub(r"^(\*?\w+):", r"- `\1`:", textwrap.dedent(body), flags=re.MULTILINE)
    if title == "Returns:":
        return f"Returns: {textwrap.dedent(body)}"
    return paragraph


def page() -> str:
    parts = [HEADER]
    for title, functions in sections().items():
        parts.append(f"## {title}")
        for name, function in functions.items():
            parts += [f"### {name}", f"```text\n{signature(name, function)}\n```"]
            parts += map(markdown, inspect.cleandoc(function.__doc__).split("\n\n"))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
