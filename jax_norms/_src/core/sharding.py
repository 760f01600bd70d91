"""How the arrays of a frame are sharded."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_norms._src.core.frame import Dims, Frame, Shape

MeshAxes = tuple[str, ...]
"""The names of the mesh axes that one array axis is sharded over, the major one first."""


def full_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape of the frame that holds arrays of these shapes."""
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))


def mesh_of(types: Iterable[Any]) -> AbstractMesh:
    """The mesh of those types that have one, or else the empty mesh."""
    return max((t.sharding.mesh for t in types), key=lambda mesh: len(mesh.axis_names))


def splits(mesh: AbstractMesh, names: MeshAxes) -> bool:
    """Whether any of these axes has more than one device."""
    return any(mesh.shape[name] > 1 for name in names)


def _mesh_axes(spec: PartitionSpec, axis: int) -> MeshAxes:
    entry = spec.partitions[axis] if axis < len(spec.partitions) else None
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def is_split(sharding: NamedSharding, axis: int) -> bool:
    """Whether it shards this axis over several devices."""
    return splits(sharding.mesh.abstract_mesh, _mesh_axes(sharding.spec, axis))


def may_be_split(array: jax.Array, axis: int) -> bool:
    """Whether the array's type shards this axis, or leaves that to XLA."""
    sharding = jax.typeof(array).sharding
    return bool(_mesh_axes(sharding.spec, axis)) or splits(sharding.mesh, sharding.mesh.auto_axes)


def with_last_size(array: jax.Array, size: int) -> jax.Array:
    """Cuts the last axis, or extends it with zeros. JAX does neither on an explicit mesh axis."""
    if array.shape[-1] == size:
        return array
    sharding = jax.typeof(array).sharding
    if _mesh_axes(sharding.spec, array.ndim - 1):
        spec = PartitionSpec(*sharding.spec.partitions[: array.ndim - 1])
        array = jax.reshard(array, sharding.update(spec=spec))
    widths = [(0, 0, 0)] * (array.ndim - 1) + [(0, size - array.shape[-1], 0)]
    return jax.lax.pad(array, jnp.zeros((), array.dtype), widths)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a frame of shape `full` is sharded."""

    full: Shape
    mesh_axes: tuple[MeshAxes, ...]

    @classmethod
    def following(
        cls,
        operands: Sequence[Any],
        usable: Callable[[int, MeshAxes], bool] = lambda *_: True,
        joined: int = 1,
    ) -> "Layout":
        """Shards each axis as the first operand that spans it does, where that is `usable`.

        The first `joined` operands count as one, which is sharded wherever any of them is. The
        earlier operand keeps a mesh axis that two of them claim. That is what gathers a parameter
        that is sharded over the same devices as the batch.
        """
        full = full_shape([operand.shape for operand in operands])
        chosen: dict[int, MeshAxes] = {}
        for index, operand in enumerate(operands):
            for axis, size in enumerate(operand.shape):
                undecided = not chosen.get(axis) if index < joined else axis not in chosen
                if undecided and size == full[axis]:
                    taken = {name for names in chosen.values() for name in names}
                    own = _mesh_axes(operand.sharding.spec, axis)
                    free = tuple(name for name in own if name not in taken)
                    chosen[axis] = free if usable(axis, free) else ()
        return cls(full, tuple(chosen[axis] for axis in range(len(full))))

    def spec(self, shape: Shape) -> PartitionSpec:
        """How an array of this shape is sharded."""
        axes = zip(self.mesh_axes, shape, self.full, strict=True)
        return PartitionSpec(*(names or None if n == full else None for names, n, full in axes))


def varying_axes(tree: Any) -> frozenset[str]:
    """The axes of a `shard_map` along which any array of a pytree varies."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(t.manual_axis_type.varying for t in types))


def varying_along(array: jax.Array, axes: frozenset[str]) -> jax.Array:
    missing = tuple(sorted(axes - varying_axes(array)))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def varying_alike(operands: dict[Any, jax.Array]) -> dict[Any, jax.Array]:
    anywhere = varying_axes(operands)
    return {name: varying_along(array, anywhere) for name, array in operands.items()}


def broadcast_like(array: jax.Array, main: jax.Array, frame: Frame, dims: Dims) -> jax.Array:
    """Broadcasts `array` to span `dims` as far as `main` does, and shards it alike."""
    shape = frame.spread_shape(array.shape, dims, main.shape)
    if array.shape == shape:
        return array
    types = [jax.typeof(main), jax.typeof(array)]
    # Inside `shard_map`, this has the gradient summed over devices once it is small again.
    array = varying_along(array, varying_axes(main))
    mesh, sharding = types[0].sharding.mesh, None
    if mesh.explicit_axes:
        sharding = NamedSharding(mesh, Layout.following(types).spec(shape))
    return jax.lax.broadcast_in_dim(array, shape, range(array.ndim), out_sharding=sharding)
