"""The JAX primitive of a kernel, with the rules that all kernels share."""

import dataclasses
import functools
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jax_norms._src.core import extension, partitioning, private_jax
from jax_norms._src.core.frame import PROBLEMS, ROWS, Frame
from jax_norms._src.core.kernel import (
    Arrays,
    Call,
    Implementation,
    Kernel,
    Shortcut,
    available_results,
    keeping_float64,
)
from jax_norms._src.core.sharding import mesh_of

_LOSES_KERNELS = "jax_norms is using XLA in place of its CUDA kernels"


def bind(
    kernel: Kernel,
    frame: Frame,
    options: Hashable,
    implementation: Implementation,
    operands: Mapping[str, jax.Array],
    wanted: Iterable[str],
) -> Arrays:
    """Applies the kernel's primitive, and returns those of the `wanted` results that it has."""
    given = tuple(name for name in kernel.operands if name in operands)
    arrays = [operands[name] for name in given]
    call = Call(kernel, frame, options, given, (), implementation)
    names = available_results(call, *arrays).intersection(wanted)
    call = dataclasses.replace(call, wanted=tuple(n for n in kernel.results if n in names))
    return dict(zip(call.wanted, _bind(call, arrays), strict=True))


def _bind(call: Call, operands: Sequence[jax.Array]) -> list[jax.Array]:
    # Types that lack a mesh may still be partitioned, as by `jit`'s `in_shardings`.
    meshless = mesh_of(map(jax.typeof, operands)).empty
    return _primitive(call.kernel.name, meshless).bind(*operands, call=call)


@functools.cache
def _primitive(name: str, needs_devices: bool) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(_abstract_eval)
    ad.primitive_jvps[primitive] = _jvp
    batching.fancy_primitive_batchers[primitive] = _batch
    partial_eval.dce_rules[primitive] = _drop_unused_results
    mlir.register_lowering(primitive, _lower_elsewhere)
    mlir.register_lowering(primitive, _lower_for_cuda, platform="cuda")
    private_jax.check_for_nan(primitive)
    if needs_devices:
        private_jax.lower_with_devices(primitive)
    return primitive


def _abstract_eval(*operands: Any, call: Call) -> Sequence[Any]:
    return jax.make_jaxpr(call.reference)(*operands).out_avals


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    """Second and higher derivatives come from the reference, as do all those of a shortcut."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def reference(moved: dict[int, jax.Array]) -> list[jax.Array]:
        return call.reference(*(moved.get(i, operand) for i, operand in enumerate(operands)))

    results, result_tangents = jax.jvp(reference, ({i: operands[i] for i in moving},), (moving,))
    return results if isinstance(call.kernel, Shortcut) else _bind(call, operands), result_tangents


def _batch(
    mapped: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], list[int | None]]:
    """Adds the mapped axis to the frame, so that no `vmap` becomes a loop."""
    if all(axis is None for axis in axes):
        return _bind(call, operands), [None] * len(call.wanted)
    # Leaving the largest operand's axis where it lies often saves a transpose.
    position = axes[0] or 0
    if isinstance(call.kernel, Shortcut):
        out_axes: list[int | None] = [position] * len(call.wanted)
        return jax.vmap(call.reference, tuple(axes), out_axes)(*operands), out_axes
    differing = [d for d, axis in zip(call.operand_dims, axes, strict=True) if axis is not None]
    role = ROWS if all(ROWS in dims for dims in differing + call.result_dims) else PROBLEMS

    def place(operand: jax.Array, axis: int | None, dims: Sequence[str]) -> jax.Array:
        if axis is None and ROWS not in dims:
            return jnp.expand_dims(operand, position)
        at_front = batching.bdim_at_front(operand, axis, mapped.size, mapped.explicit_mesh_axis)
        return jnp.moveaxis(at_front, 0, position)

    placed = list(map(place, operands, axes, call.operand_dims))
    results = _bind(dataclasses.replace(call, frame=call.frame.insert(position, role)), placed)
    return results, [position] * len(results)


def _drop_unused_results(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # JAX 0.12 passes another argument before it.
    if not any(used):
        return [False] * len(equation.invars), None

    def keep(items: Sequence[Any]) -> list[Any]:
        return [item for item, is_used in zip(items, used, strict=True) if is_used]

    call = equation.params["call"]
    call = dataclasses.replace(call, wanted=tuple(keep(call.wanted)))
    pruned = equation.replace(outvars=keep(equation.outvars), params={"call": call})
    return [True] * len(equation.invars), pruned


def _lower_elsewhere(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    if call.implementation == "cuda":
        platforms = " and ".join(ctx.platforms or ctx.module_context.platforms)
        raise _refusal(
            call,
            f"the computation is being lowered for {platforms}, not for an NVIDIA GPU. "
            "`python -m jax_norms` shows what this machine has",
        )
    return _lower(ctx, _function_elsewhere(ctx, call), operands)


def _function_elsewhere(ctx: mlir.LoweringRuleContext, call: Call) -> partitioning.Function:
    """XLA partitions the reference itself. Tests replace this, to run our partitioning on CPUs."""
    return _launch_or_reference(ctx, call) if call.kernel.portable else call.reference


def _lower_for_cuda(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    function: partitioning.Function = call.reference
    if problem := extension.kernel_problem():
        _give_up(call, problem, _LOSES_KERNELS)
    if problem is None or call.kernel.portable:
        function = _launch_or_reference(ctx, call)
    return _lower(ctx, function, operands)


def _lower(ctx: mlir.LoweringRuleContext, function: partitioning.Function, operands: Any) -> Any:
    if (mesh := mesh_of(ctx.avals_in)).auto_axes:
        ctx = private_jax.with_mesh(ctx, mesh)
    with keeping_float64(ctx.avals_in):
        return mlir.lower_fun(function)(ctx, *operands)


def _launch_or_reference(ctx: mlir.LoweringRuleContext, call: Call) -> partitioning.Function:
    operands: Sequence[Any] = ctx.avals_in
    static = all(isinstance(size, int) for operand in operands for size in operand.shape)
    if isinstance(call.kernel, Shortcut):
        taken = static and operands[0].size > 0 and set(call.given).isdisjoint(call.kernel.declined)
        local = taken and partitioning.is_local(ctx)
        return partitioning.partitioned(ctx, call) if local else _needed_steps(call)
    if not static:
        problem = "the kernels need static shapes, and this export has symbolic ones"
    elif operands[0].size == 0:
        return call.reference
    else:
        try:
            return partitioning.partitioned(ctx, call)
        except partitioning.CannotPartitionError as error:
            problem = str(error)
    _give_up(call, problem, call.kernel.reference_cost or _LOSES_KERNELS)
    return call.reference


def _needed_steps(call: Call) -> partitioning.Function:
    """A shortcut's reference, which asks its kernels only for what the wanted results need."""

    def steps(*operands: jax.Array) -> list[jax.Array]:
        traced = jax.make_jaxpr(call.reference)(*operands)
        pruned, _ = partial_eval.dce_jaxpr(
            traced.jaxpr, [True] * len(call.wanted), instantiate=True
        )
        return jaxpr_as_fun(ClosedJaxpr(pruned, traced.consts))(*operands)

    return steps


def _give_up(call: Call, problem: str, cost: str) -> None:
    if call.implementation == "cuda":
        raise _refusal(call, problem)
    warn_once(cost, problem)


def _refusal(call: Call, problem: str) -> RuntimeError:
    return RuntimeError(f"{call.kernel.name}: implementation='cuda' cannot run, because {problem}.")


@functools.cache
def warn_once(cost: str, problem: str) -> None:
    warnings.warn(f"{cost}, because {problem}.", RuntimeWarning, stacklevel=2)
