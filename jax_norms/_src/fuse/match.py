"""What a matcher finds."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax

from jax_norms._src.core.kernel import Implementation
from jax_norms._src.core.sharding import varying_along, varying_axes
from jax_norms._src.fuse.algebra import Read
from jax_norms._src.fuse.graph import Node

Results = Mapping[Node, jax.Array | Callable[[], jax.Array]]
"""Each then gets its node's type. A function is called only if something reads its node."""


class Place(NamedTuple):
    """What a jaxpr lies inside, and the positions of its inputs that suit `rotate_half`."""

    loop: bool = False
    checkpoint: bool = False
    equal_halves: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True)
class Match:
    """A call that can take the place of some nodes. Whatever else reads their inputs still can.

    Attributes:
      op: The public function.
      neighbours: The keywords by which it takes in more than a norm.
      anchor: Where the user's line comes from.
      data: Its largest array.
      results: The nodes that `call` gives values for. The first is sure to be needed.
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


def like(value: jax.Array, node: Node) -> jax.Array:
    """With the whole of that node's type."""
    aval = node.aval
    explicit = aval.sharding.mesh.explicit_axes
    if value.shape != aval.shape:
        value = jax.lax.reshape(value, aval.shape, out_sharding=aval.sharding if explicit else None)
    if explicit and jax.typeof(value).sharding != aval.sharding:
        value = jax.reshard(value, aval.sharding)
    if (value.dtype, jax.typeof(value).weak_type) != (aval.dtype, aval.weak_type):
        value = jax.lax.convert_element_type_p.bind(
            value, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    if varying_axes(value) - aval.manual_axis_type.varying:
        raise MismatchError("a result would vary over devices where the original does not")
    return varying_along(value, aval.manual_axis_type.varying)
