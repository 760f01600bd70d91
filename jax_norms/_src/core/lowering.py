"""Decides what a call of a kernel becomes in a compiled program: launches, or its reference."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_norms._src.core import extension, plans, private_jax
from jax_norms._src.core.kernel import Call, keeping_float64
from jax_norms._src.core.partitioning import CannotPartitionError, Function, Site, partitioned

Rule = Callable[[Site, Call], Function]
"""Gives the JAX function that takes the place of a call."""

CUDA_RULES: dict[Primitive, Rule] = {}
"""For `explain`, which follows them without lowering."""

_LOSES_KERNELS = "jax_norms is using XLA in place of its CUDA kernels"


def register(primitive: Primitive, for_cuda: Rule, elsewhere: Rule) -> None:
    CUDA_RULES[primitive] = for_cuda
    mlir.register_lowering(primitive, functools.partial(_lower, for_cuda), platform="cuda")
    mlir.register_lowering(primitive, functools.partial(_lower, elsewhere))


def _lower(rule: Rule, ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    site = Site.of(ctx)
    function = rule(site, call)
    if site.mesh.auto_axes:
        ctx = private_jax.with_mesh(ctx, site.mesh)
    with keeping_float64(site.operands):
        return mlir.lower_fun(function)(ctx, *operands)


def for_cuda(site: Site, call: Call) -> Function:
    # A portable kernel needs the compiled module only in the kernels that it binds.
    if not call.kernel.portable and (problem := extension.kernel_problem()):
        return _give_up(site, call, problem, _LOSES_KERNELS)
    for_device = call.kernel.for_device
    if for_device and not site.for_export and (device := site.device or plans.local_device()):
        call = dataclasses.replace(call, options=for_device(call.options, device))
    return _launch_or_reference(site, call)


def elsewhere(site: Site, call: Call) -> Function:
    if call.implementation == "cuda":
        raise _refusal(
            call,
            f"the computation is being lowered for {' and '.join(site.platforms)}, not for an "
            "NVIDIA GPU. `python -m jax_norms` shows what this machine has",
        )
    return _function_elsewhere(site, call)


def _function_elsewhere(site: Site, call: Call) -> Function:
    """XLA partitions the reference itself. Tests replace this, to run our partitioning on CPUs."""
    return _launch_or_reference(site, call) if call.kernel.portable else call.reference


def _launch_or_reference(site: Site, call: Call) -> Function:
    if not site.is_static:
        problem = "the kernels need static shapes, and this export has symbolic ones"
    elif site.is_empty:
        return functools.partial(call.without_kernel, "the array is empty")
    else:
        try:
            return partitioned(site, call)
        except CannotPartitionError as error:
            problem = str(error)
    return _give_up(site, call, problem, call.kernel.reference_cost or _LOSES_KERNELS)


def _give_up(site: Site, call: Call, problem: str, cost: str) -> Function:
    if call.implementation == "cuda":
        raise _refusal(call, problem)
    if site.warns:
        warn_once(cost, problem)
    return functools.partial(call.without_kernel, problem)


def _refusal(call: Call, problem: str) -> RuntimeError:
    return RuntimeError(f"{call.kernel.name}: implementation='cuda' cannot run, because {problem}.")


@functools.cache
def warn_once(cost: str, problem: str) -> None:
    warnings.warn(f"{cost}, because {problem}.", RuntimeWarning, stacklevel=2)
