"""Finds the equations that belong to each use of an op. Differentiation makes several of one."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jax_norms._src.core.markers import NOTE
from jax_norms._src.core.uses import Label
from jax_norms._src.explain.explanation import Record
from jax_norms._src.explain.launches import (
    KernelRun,
    Machine,
    device_count,
    inner_equations,
    launches,
)
from jax_norms._src.explain.sources import source_of


@dataclasses.dataclass(frozen=True)
class Part:
    """One equation of a use.

    Attributes:
      transposes: How many backward passes it lies in.
      recomputed_at: If a `checkpoint` is computing it again, how deeply nested it is. Else 0.
      reads_input: Whether it takes an array like the main argument, perhaps with mapped axes.
    """

    label: Label
    source: str
    transposes: int
    recomputed_at: int
    reads_input: bool
    launches: list[KernelRun]


def uses_in(jaxpr: Jaxpr, device: Any) -> list[list[Part]]:
    """The parts of each use, in the order of the program.

    Nothing in a jaxpr links a backward equation to its forward one. But a backward pass meets uses
    in reverse, so a part belongs to the latest use with its label and line that still awaits it.
    """
    machine = Machine(device_count(jaxpr), device)
    parts = [part for equation in jaxpr.eqns for part in _parts([equation], machine)]
    launching = {(part.label, part.source) for part in parts if part.launches}
    uses: list[list[Part]] = []
    alike: dict[tuple[Label, str], list[list[Part]]] = collections.defaultdict(list)
    for part in parts:
        key = part.label, part.source
        # JAX also splits off scraps, such as the cast of a parameter that a loop does not change.
        if not (part.launches if key in launching else part.reads_input):
            continue
        use = next((use for use in reversed(alike[key]) if _awaits(use, part)), None)
        if use is None:
            uses.append(use := [])
            alike[key].append(use)
        use.append(part)
    return uses


def notes_in(equations: Sequence[JaxprEqn], recomputed: bool = False) -> list[Record]:
    """The records that `fuse` left, each once even if a `checkpoint` computes its place again."""
    records = []
    for equation in equations:
        again = recomputed or "rematted_computation" in str(equation.source_info.name_stack)
        if equation.primitive is NOTE and not again:
            records.append(equation.params["record"])
        records += notes_in(inner_equations(equation), again)
    return records


def _awaits(use: Sequence[Part], part: Part) -> bool:
    """A backward pass has one part of a use, after at most one from each `checkpoint` around it."""
    met = {other.recomputed_at for other in use if other.transposes == part.transposes}
    return part.transposes > 0 and met.isdisjoint({0, part.recomputed_at})


def _parts(nested: Sequence[JaxprEqn], machine: Machine) -> Iterator[Part]:
    """Those in the last of these equations, each of which lies inside the one before."""
    equation = nested[-1]
    scopes = "/".join(str(one.source_info.name_stack) for one in nested)
    if (label := Label.within(scopes)) is None:
        for inner in inner_equations(equation):
            yield from _parts([*nested, inner], machine)
    elif inner_equations(equation):  # The op's `jit`, and not some glue that JAX put beside it.
        yield Part(
            label,
            source_of(nested),
            transposes=scopes.count("transpose("),
            recomputed_at=len(nested) if "rematted_computation" in scopes else 0,
            reads_input=any(_resembles(variable.aval, label) for variable in equation.invars),
            launches=list(launches(equation, machine)),
        )


def _resembles(array: Any, label: Label) -> bool:
    remaining = map(str, array.shape)  # Each `in` resumes where the last one stopped.
    return array.dtype == label.dtype and all(str(size) in remaining for size in label.shape)
