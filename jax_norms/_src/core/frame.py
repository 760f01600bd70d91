"""Frames: the role that each array axis plays for a kernel.

Every operand and result of a kernel has the rank of its frame, with size 1 on the axes that it
does not span. So references are plain broadcasting code, and axes are merged only on the device
that runs the kernel, after sharding has been decided.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

SEGMENTS = "segments"
"""Runs of rows, each with parameters and sums of its own. Every array spans them."""

ROWS = "rows"
"""Items that share parameters."""

INNER = "inner"
"""Like rows, but after the reduced axes in memory."""

BATCH = (ROWS, INNER)
"""The roles that a parameter's gradient is summed over."""

Dims = tuple[str, ...]
"""The roles that an array spans, in the order of the kernel's buffer."""

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Frame:
    roles: tuple[str, ...]

    @classmethod
    def around(cls, rank: int, axes: Sequence[int], role: str) -> "Frame":
        """The frame in which `axes` have `role`, and the others are rows or inner."""
        return cls(
            tuple(
                role if axis in axes else INNER if axis > max(axes) else ROWS
                for axis in range(rank)
            )
        )

    def axes(self, *roles: str) -> tuple[int, ...]:
        """The axes with these roles, role by role."""
        return tuple(axis for role in roles for axis, own in enumerate(self.roles) if own == role)

    def size(self, shape: Shape, *roles: str) -> int:
        return math.prod(shape[axis] for axis in self.axes(*roles))

    def shape_of(self, dims: Dims, full: Shape) -> Shape:
        """The shape of an array that spans `dims` of a frame whose shape is `full`."""
        return tuple(
            size if role in dims else 1 for role, size in zip(self.roles, full, strict=True)
        )

    def spread_shape(self, shape: Shape, dims: Dims, main: Shape) -> Shape:
        """`shape`, broadcast along `dims` to the main operand, which may lack some of them."""
        return tuple(
            full if own == 1 else own
            for own, full in zip(shape, self.shape_of(dims, main), strict=True)
        )

    def insert(self, axis: int, role: str) -> "Frame":
        return Frame((*self.roles[:axis], role, *self.roles[axis:]))

    def expand(self, array: jax.Array, dims: Dims) -> jax.Array:
        """Adds the axes that an array of `dims` lacks. Its own must be in the frame's order."""
        return jnp.expand_dims(array, self._lacking(dims))

    def squeeze(self, array: jax.Array, dims: Dims) -> jax.Array:
        return array.squeeze(self._lacking(dims))

    def _lacking(self, dims: Dims) -> tuple[int, ...]:
        return tuple(axis for axis, role in enumerate(self.roles) if role not in dims)

    def flat_shape(self, dims: Dims, shape: Shape) -> Shape:
        return tuple(self.size(shape, role) for role in dims)

    def flatten(self, array: jax.Array, dims: Dims) -> jax.Array:
        """Gives `array` one axis for each of `dims`. It is free if the roles are in that order."""
        return array.transpose(self._order(dims)).reshape(self.flat_shape(dims, array.shape))

    def flatten_table(self, table: jax.Array, dims: Dims, full: Shape) -> jax.Array:
        """Like `flatten`, with `[outer, repeats, inner]` in place of the segments and the rows.

        The rows of `full` go through that array again and again. Its second axis is a broadcast,
        which XLA never makes if a launch takes only the first entry and the size.
        """
        axes = [axis for axis in self.axes(SEGMENTS, ROWS) if full[axis] > 1]

        def spans(axis: int) -> bool:
            return table.shape[axis] > 1

        inner = list(itertools.takewhile(spans, reversed(axes)))
        others = list(itertools.dropwhile(lambda a: not spans(a), axes[: len(axes) - len(inner)]))
        repeats = list(itertools.takewhile(lambda a: not spans(a), reversed(others)))
        outer = others[: len(others) - len(repeats)]
        shape = tuple(full[axis] if axis in others else n for axis, n in enumerate(table.shape))
        sizes = (math.prod(full[axis] for axis in run) for run in (outer, repeats, inner))
        flat = self.flatten(jnp.broadcast_to(table, shape), dims)
        return flat.reshape(*sizes, *flat.shape[2:])

    def unflatten(self, array: jax.Array, dims: Dims, shape: Shape) -> jax.Array:
        order = self._order(dims)
        array = array.reshape([shape[axis] for axis in order])
        return jnp.moveaxis(array, range(len(order)), order)

    def _order(self, dims: Dims) -> tuple[int, ...]:
        return (*self.axes(*dims), *self._lacking(dims))
