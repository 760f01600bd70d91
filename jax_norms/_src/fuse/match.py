"""What a matcher finds."""

import dataclasses
from collections.abc import Callable, Mapping

import jax

from jax_norms._src.core.kernel import Implementation
from jax_norms._src.fuse.algebra import Read
from jax_norms._src.fuse.graph import Node

Results = Mapping[Node, jax.Array | Callable[[], jax.Array]]
"""Each then gets its node's type. A function is called only if something reads its node."""


@dataclasses.dataclass(frozen=True)
class Match:
    """A call that can take the place of some nodes. Whatever else reads their inputs still can.

    Attributes:
      op: The public function.
      neighbours: The keywords by which it takes in more than a norm.
      anchor: Where the user's line comes from.
      data: Its largest array.
      results: The nodes that `call` gives values for.
      drawback: Why this place is not like those that the policy was measured on, if it is not.
    """

    op: str
    neighbours: tuple[str, ...]
    anchor: Node
    data: Node
    results: tuple[Node, ...]
    call: Callable[[Read, Implementation], Results]
    drawback: str | None = None


@dataclasses.dataclass(frozen=True)
class NearMiss:
    """Something like an op, that no call can take the place of."""

    op: str
    anchor: Node
    data: Node
    reason: str


Finding = list[Match] | NearMiss
"""Matches are alternatives, the one that takes in most first."""


class MismatchError(Exception):
    """Says why something is a near miss."""
