"""Runs a kernel on each device's shard. A bare custom call would gather its operands instead."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jax_norms._src.core.frame import Shape
from jax_norms._src.core.kernel import Arrays, Call
from jax_norms._src.core.sharding import MeshAxes, axis_names, padded, spec_for

Function = Callable[..., list[jax.Array]]


class CannotPartitionError(Exception):
    """JAX offers no way to run a custom call shard by shard in this context."""


def sum_over_shards(
    call: Call, shards: Sequence[jax.Array], mesh_axes: Mapping[str, tuple[str, ...]]
) -> Arrays:
    """Runs the kernel, then sums each result over the sharded axes that it lacks."""

    def complete(name: str, result: jax.Array) -> jax.Array:
        dims = call.kernel.results[name]
        lacking = tuple(a for role, axes in mesh_axes.items() if role not in dims for a in axes)
        return jax.lax.psum(result, lacking) if lacking else result

    return {name: complete(name, result) for name, result in call.launch_named(*shards).items()}


@dataclasses.dataclass(frozen=True)
class _Partitioner:
    call: Call
    operand_shapes: list[Shape]
    result_shapes: list[Shape]

    @property
    def full(self) -> Shape:
        return self.operand_shapes[0]

    def specs(self, layout: Sequence[MeshAxes], shapes: list[Shape]) -> list[PartitionSpec]:
        return [spec_for(layout, shape, self.full) for shape in shapes]

    def on_shard(self, layout: Sequence[MeshAxes]) -> Function:
        """The kernel on one shard, and the collectives that complete its results."""
        call = self.call
        mesh_axes = {
            role: tuple(name for axis in call.frame.axes(role) for name in axis_names(layout[axis]))
            for role in call.frame.roles
        }

        def body(*shards: jax.Array) -> list[jax.Array]:
            results = (call.kernel.on_shards or sum_over_shards)(call, shards, mesh_axes)
            return [results[name] for name in call.wanted]

        return body

    def explicit(self, sharding: NamedSharding) -> Function:
        layout = padded(sharding.spec, len(self.full))
        return jax.shard_map(
            self.on_shard(layout),
            mesh=sharding.mesh,
            axis_names=set(sharding.mesh.explicit_axes),
            in_specs=tuple(self.specs(layout, self.operand_shapes)),
            out_specs=self.specs(layout, self.result_shapes),
            check_vma=False,
        )

    def automatic(self) -> Function:
        # The reference is traced for its types alone; XLA calls `_partition` for the real body.
        op: Any = custom_partitioning(lambda *operands: self.call.reference(*operands))
        op.def_partition(self._partition, sharding_rule=self._sharding_rule())

        def labelled(*operands: jax.Array) -> list[jax.Array]:
            # The persistent cache's key cannot see into the callback, so spell out what it does.
            with set_xla_metadata(jax_norms=f"{self.call.kernel.name} {self.call}"):
                return op(*operands)

        return labelled

    def _sharding_rule(self) -> SdyShardingRule:
        def mapping(index: int, shape: Shape) -> ArrayMapping:
            sizes = enumerate(zip(shape, self.full, strict=True))
            return ArrayMapping(
                *(f"a{i}" if n == full else f"u{index}_{i}" for i, (n, full) in sizes)
            )

        shapes = [*self.operand_shapes, *self.result_shapes]
        mappings = tuple(mapping(index, shape) for index, shape in enumerate(shapes))
        count = len(self.operand_shapes)
        return SdyShardingRule(mappings[:count], mappings[count:])

    def _partition(self, mesh: Any, operands: Sequence[Any], _: Any) -> tuple[Any, ...]:
        def usable(role: str, entry: MeshAxes, size: int) -> bool:
            # The padding of uneven shards would leak into sums over rows.
            even = size % math.prod(mesh.shape[name] for name in axis_names(entry)) == 0
            return even and role not in self.call.kernel.whole

        proposed = padded(operands[0].sharding.spec, len(self.full))
        axes = zip(self.call.frame.roles, proposed, self.full, strict=True)
        layout = [entry if usable(role, entry, size) else None for role, entry, size in axes]

        def body(*shards: jax.Array) -> list[jax.Array]:
            # Under an ambient explicit axis, tracing would add sharding constraints.
            manual = (AxisType.Manual,) * len(mesh.shape)
            with jax.sharding.use_abstract_mesh(
                AbstractMesh(mesh.axis_sizes, mesh.axis_names, manual)
            ):
                return self.on_shard(layout)(*shards)

        def shardings(shapes: list[Shape]) -> list[NamedSharding]:
            return [NamedSharding(mesh, spec) for spec in self.specs(layout, shapes)]

        return mesh, body, shardings(self.result_shapes), tuple(shardings(self.operand_shapes))


def partitioned(ctx: mlir.LoweringRuleContext, call: Call) -> Function:
    """`call.launch`, wrapped as the sharding of the program being lowered requires."""
    operands: Sequence[Any] = ctx.avals_in
    results: Sequence[Any] = ctx.avals_out
    module, sharding = ctx.module_context, operands[0].sharding
    mesh = sharding.mesh
    if mesh.are_all_axes_manual or getattr(module.axis_context, "num_devices", 0) == 1:
        return call.launch
    partitioner = _Partitioner(call, [x.shape for x in operands], [x.shape for x in results])
    if mesh.explicit_axes and not mesh.auto_axes:
        return partitioner.explicit(sharding)
    if mesh.manual_axes:
        raise CannotPartitionError(
            "JAX cannot partition a custom call over automatic mesh axes inside a shard_map. "
            "Make those axes explicit or manual"
        )
    if module.lowering_parameters.for_export:
        raise CannotPartitionError(
            "JAX cannot export a custom call that is partitioned over automatic mesh axes. "
            "Use explicit axes or shard_map"
        )
    return partitioner.automatic()
