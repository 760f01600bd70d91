"""A softmax whose classes lie on several devices.

Each device measures its part of every row, all merge those few numbers, and each writes its part
of the gradient.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core.frame import Frame
from jax_norms._src.core.kernel import Arrays, Call, Implementation, Kernel
from jax_norms._src.core.primitive import bind
from jax_norms._src.core.sharding import MeshAxes
from jax_norms._src.losses.softmax import CLASSES, PER_ROW


@dataclasses.dataclass(frozen=True)
class ClassShard:
    """One of the equal runs of `width` classes that lie along the named axes `across`, if any.

    With `options.padded`, the logits may have more columns than that.
    """

    frame: Frame
    options: Any
    implementation: Implementation
    across: MeshAxes
    width: int

    @property
    def start(self) -> Any:
        return jax.lax.axis_index(self.across) * self.width if self.across else 0

    @property
    def count(self) -> Any:
        """Its classes that are not padding."""
        if not self.options.padded:
            return self.width
        return jnp.clip(self.options.classes - self.start, 0, self.width).astype(jnp.int32)

    def own(self, operands: Arrays) -> Arrays:
        """The operands, as a kernel needs them that has only this run."""
        own = dict(operands)
        if self.across and "labels" in own:
            own["labels"] = own["labels"] - self.start
        if self.across and self.options.padded:
            rows = self.frame.shape_of(PER_ROW, own["logits"].shape)
            own["class_count"] = jnp.full(rows, self.count)
        return own

    def run(self, kernel: Kernel, operands: Arrays, wanted: Collection[str]) -> Arrays:
        return bind(kernel, self.frame, self.options, self.implementation, operands, wanted)

    def peak(self, own: jax.Array) -> jax.Array:
        return jax.lax.pmax(own, self.across)

    def sums(self, terms: Arrays) -> Arrays:
        """Joined, so that they are one exchange."""
        sizes = [term.size for term in terms.values()]
        joined = jax.lax.psum(jnp.concatenate([t.ravel() for t in terms.values()]), self.across)
        pairs = zip(terms.items(), jax.lax.split(joined, sizes), strict=True)
        return {name: total.reshape(term.shape) for (name, term), total in pairs}


OnShard = Callable[[ClassShard, Arrays, Collection[str]], Arrays]
"""Gives the wanted results of whole rows, and this part of those that span the classes."""


def on_class_shards(on_shard: OnShard) -> Callable[..., Arrays]:
    """A kernel's `on_shards`."""

    def on_shards(
        call: Call, shards: Sequence[jax.Array], mesh_axes: Mapping[str, MeshAxes]
    ) -> Arrays:
        if not mesh_axes[CLASSES]:
            return call.launch_named(*shards)
        width = call.frame.size(shards[0].shape, CLASSES)
        shard = ClassShard(call.frame, call.options, call.implementation, mesh_axes[CLASSES], width)
        return on_shard(shard, call.named(shards), call.wanted)

    return on_shards
