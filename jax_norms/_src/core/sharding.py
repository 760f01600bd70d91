"""Keeps the shardings and varying axes in the types of a kernel's operands consistent."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_norms._src.core.frame import Dims, Frame, Shape

MeshAxes = Any
"""One entry of a PartitionSpec: None, the name of a mesh axis, or a tuple of names."""


def axis_names(entry: MeshAxes) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def padded(spec: PartitionSpec, rank: int) -> list[MeshAxes]:
    return [*spec, *[None] * (rank - len(spec))]


def spec_for(layout: Sequence[MeshAxes], shape: Shape, full: Shape) -> PartitionSpec:
    """How an array is sharded when its frame, of shape `full`, is sharded as `layout`."""
    sizes = zip(layout, shape, full, strict=True)
    return PartitionSpec(*(entry if size == whole else None for entry, size, whole in sizes))


def broadcast_like(array: jax.Array, main: jax.Array, frame: Frame, dims: Dims) -> jax.Array:
    """Broadcasts `array` to span `dims` as far as `main` does, and shards it alike."""
    shape = frame.spread_shape(array.shape, dims, main.shape)
    if array.shape == shape:
        return array
    own = jax.typeof(main).sharding
    sharding = None
    if own.mesh.explicit_axes:
        layout = padded(own.spec, main.ndim)
        sharding = NamedSharding(own.mesh, spec_for(layout, shape, main.shape))
    return jax.lax.broadcast_in_dim(array, shape, range(array.ndim), out_sharding=sharding)


def align(
    frame: Frame, whole: Dims, main: str, operands: Mapping[str, jax.Array]
) -> dict[str, jax.Array]:
    """Makes every operand follow `main` across the mesh.

    This runs outside the `custom_vjp`, so JAX transposes it: that is what sums the gradient of a
    replicated parameter inside `shard_map`, and gives each gradient its argument's sharding.
    """
    types = {name: jax.typeof(array) for name, array in operands.items()}
    aligned = dict(operands)

    meshes = [t.sharding.mesh for t in types.values() if t.sharding.mesh.explicit_axes]
    if meshes:
        entries = padded(types[main].sharding.spec, len(frame.roles))
        layout = [None if r in whole else e for r, e in zip(frame.roles, entries, strict=True)]
        for name, array in aligned.items():
            spec = spec_for(layout, array.shape, types[main].shape)
            aligned[name] = jax.reshard(array, NamedSharding(meshes[0], spec))

    varying = {name: t.manual_axis_type.varying for name, t in types.items()}
    anywhere = frozenset().union(*varying.values())
    for name, array in aligned.items():
        if missing := tuple(sorted(anywhere - varying[name])):
            aligned[name] = jax.lax.pcast(array, missing, to="varying")
    return aligned
