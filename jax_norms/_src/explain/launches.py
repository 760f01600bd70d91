"""Finds what a program would launch on a GPU, by tracing the very functions that lowering would."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh, AxisType, Sharding

from jax_norms._src.core import lowering, private_jax
from jax_norms._src.core.kernel import Call, keeping_float64
from jax_norms._src.core.partitioning import Function, Site
from jax_norms._src.core.plans import NO_KERNEL, CustomCall

if TYPE_CHECKING:
    from jax_norms._native import Device, Plan


@dataclasses.dataclass(frozen=True)
class KernelRun:
    """What becomes of one call of a kernel.

    Attributes:
      outcome: Its custom call, or why the reference runs in place of one.
      shards_unknown: Whether this is for whole arrays, which XLA may yet split as it compiles.
    """

    kernel: str
    outcome: CustomCall | str
    shards_unknown: bool = False


@dataclasses.dataclass(frozen=True)
class Machine:
    """What a program is planned for."""

    count: int
    device: "Device | None"


def plans(
    fn: Callable[..., Any], device: "Device", /, *args: Any, **kwargs: Any
) -> list[tuple[CustomCall, "Plan"]]:
    """Each custom call of `fn(*args, **kwargs)` in order, with its plan for `device`."""
    jaxpr = program(fn, *args, **kwargs)
    machine = Machine(device_count(jaxpr), device)
    outcomes = [one.outcome for equation in jaxpr.eqns for one in launches(equation, machine)]
    return [(call, call.plan(device)) for call in outcomes if isinstance(call, CustomCall)]


def program(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Jaxpr:
    """What `jit` would lower for this call. Arguments that are not arrays stay as they are."""
    leaves, tree = jax.tree.flatten((args, kwargs))

    def of_arrays(arrays: dict[int, jax.Array]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)])
        results = fn(*args, **kwargs)
        # The arguments count as results, since a step may update NNX objects in place.
        return [x for x in jax.tree.leaves((results, args, kwargs)) if isinstance(x, jax.Array)]

    kinds = jax.Array, np.ndarray, jax.ShapeDtypeStruct
    with jax.disable_jit(False):
        traced = jax.jit(of_arrays).trace(
            {i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}
        )
        jaxpr = private_jax.jaxpr_to_lower(traced)
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def inner_equations(equation: JaxprEqn) -> list[JaxprEqn]:
    return [inner for jaxpr in jaxprs_in_params(equation.params) for inner in jaxpr.eqns]


def device_count(jaxpr: Jaxpr) -> int:
    """One sharding anywhere, even as a mere parameter of a `jit`, partitions the whole program."""
    count, pending = 1, list(jaxpr.eqns)
    while pending:
        equation = pending.pop()
        pending += inner_equations(equation)
        types = _types([*equation.invars, *equation.outvars])
        named = [getattr(t, "sharding", None) for t in types] + jax.tree.leaves(equation.params)
        count = max([count, *(s.num_devices for s in named if isinstance(s, Sharding))])
    return count


def launches(
    equation: JaxprEqn, machine: Machine, within: Call | None = None
) -> Iterator[KernelRun]:
    """Those of an equation of the user's, or of one that lowering makes `within` a call."""
    if rule := lowering.CUDA_RULES.get(equation.primitive):
        call = equation.params["call"]
        operands = _types(equation.invars)
        site = Site(
            operands,
            _types(equation.outvars),
            one_device=machine.count == 1,
            warns=False,
            device=machine.device,
        )
        # Outside their `shard_map`, types must not say which of its axes they vary along.
        types = [jax.ShapeDtypeStruct(t.shape, t.dtype, sharding=t.sharding) for t in operands]
        with private_jax.context_of(equation):
            inner = _traced(rule(site, call), types)
        yield from (launch for one in inner for launch in launches(one, machine, call))
    elif within and (custom_call := CustomCall.of(equation)):
        yield KernelRun(within.kernel.name, custom_call)
    elif within and equation.primitive is NO_KERNEL:
        yield KernelRun(within.kernel.name, equation.params["reason"])
    elif within and private_jax.is_custom_partitioning(equation):
        yield from _launches_on_whole_arrays(equation, machine, within)
    else:
        for one in inner_equations(equation):
            yield from launches(one, machine, within)


def _launches_on_whole_arrays(
    equation: JaxprEqn, machine: Machine, call: Call
) -> Iterator[KernelRun]:
    """Under automatic axes only the compiler knows the shards, so take the largest there can be."""
    types = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in _types(equation.invars)]
    with jax.sharding.use_abstract_mesh(
        AbstractMesh((machine.count,), ("all",), (AxisType.Manual,))
    ):
        inner = _traced(call.launch, types)
    for one in inner:
        for launch in launches(one, machine, call):
            yield dataclasses.replace(launch, shards_unknown=True)


def _types(variables: Sequence[Any]) -> list[Any]:
    return [variable.aval for variable in variables]


def _traced(function: Function, operands: Sequence[Any]) -> list[JaxprEqn]:
    with keeping_float64(operands):
        return jax.make_jaxpr(function)(*operands).eqns
