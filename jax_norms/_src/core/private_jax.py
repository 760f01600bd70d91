"""Every use of JAX's private API."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import checkify, config
from jax._src.core import NamedAxisEffect
from jax._src.core import ShardingTypeError as ShardingTypeError
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.source_info_util import SourceInfo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Sharding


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


def jaxpr_to_lower(traced: Any) -> Jaxpr:
    """Of a `jit(...).trace(...)`, with high-level primitives expanded into their code."""
    return traced.lojax.jaxpr.jaxpr


def context_of(equation: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """The context in which JAX lowers the equation, which has its ambient mesh."""
    return equation.ctx.manager


def frames(source_info: SourceInfo) -> list[tuple[str, int]]:
    """The file and line of each frame of the recorded stack, the innermost first."""
    stack = source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in stack.frames] if stack else []


def ffi_target_and_options(equation: JaxprEqn) -> tuple[str, dict[str, Any]] | None:
    """Of an `ffi_call` whose attributes are scalars. None for any other primitive."""
    if equation.primitive.name != "ffi_call":
        return None
    options = {name: np.asarray(value).item() for name, value in equation.params["attributes"]}
    return equation.params["target_name"], options


def is_custom_partitioning(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "custom_partitioning"


def is_plain_jit(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` that only calls its jaxpr, and says nothing of how or where."""
    if equation.primitive.name != "jit" or equation.ctx.xla_metadata:
        return False
    if getattr(equation.ctx, "compute_type", None):  # Before JAX 0.12.
        return False
    params = equation.params
    placed = any(
        isinstance(s, Sharding) for s in (*params["in_shardings"], *params["out_shardings"])
    )
    others = (*params["in_layouts"], *params["out_layouts"], *params["donated_invars"])
    return not (placed or any(others) or params["compiler_options_kvs"])


def jax_function(equation: JaxprEqn) -> str | None:
    """The name of the function that it calls, if that and its `custom_jvp` are JAX's own."""
    if equation.primitive.name != "custom_jvp_call":
        return None
    name, _, file = equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info.partition(" at ")
    rule = equation.params["jvp_jaxpr_fun"].debug_info.func_src_info
    folder = jax.__path__[0] + os.sep
    return name if file.startswith(folder) and f" at {folder}" in rule else None


def has_effects(equation: JaxprEqn) -> bool:
    """Whether it must run even if nothing reads its results."""
    return any(not isinstance(effect, NamedAxisEffect) for effect in equation.effects)


def constants_of_scan(equation: JaxprEqn) -> int:
    """How many operands, the first ones, are the same in every iteration."""
    params = equation.params
    return params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0])


def shard_map_like(equation: JaxprEqn, body: Callable[..., Any]) -> Callable[..., Any]:
    """The equation's `shard_map`, around another function."""
    names = ("mesh", "in_specs", "out_specs", "check_vma")
    return jax.shard_map(
        lambda *shards: tuple(body(*shards)),
        axis_names=equation.params["newly_manual_axes"],
        **{name: equation.params[name] for name in names},
    )
