"""Every use of JAX's private API."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
from jax._src import checkify, config
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh


def lower_with_devices(primitive: Primitive) -> None:
    """Makes JAX tell the lowering its devices and mesh, and refuse to lower without them."""
    prim_requires_devices_during_lowering.add(primitive)


def with_mesh(ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> mlir.LoweringRuleContext:
    """A context in which `custom_partitioning` lowers for `mesh`, with or without devices.

    It insists on having some, but goes by their positions alone.
    """
    module = ctx.module_context
    if not isinstance(module.axis_context, mlir.ShardingContext):
        return ctx
    devices = (jax.devices()[0],) * mesh.size
    axes = dataclasses.replace(module.axis_context, device_assignment=devices, abstract_mesh=mesh)
    return ctx.replace(module_context=module.replace(axis_context=axes))


def check_for_nan(primitive: Primitive) -> None:
    """Has `checkify.nan_checks` watch the results, as it does those of JAX's own arithmetic."""
    checkify.error_checks[primitive] = functools.partial(checkify.nan_error_check, primitive)


def working_custom_vjp() -> contextlib.AbstractContextManager[Any]:
    """Before JAX 0.12, `jax_custom_vjp3` fails under `checkpoint` with symbolic zeros or `vmap`."""
    return config.custom_vjp3(False) if jax.__version_info__ < (0, 12) else contextlib.nullcontext()
