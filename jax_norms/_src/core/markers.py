"""Identity primitives, which act only under a transformation or under `explain`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_norms._src.core.sharding import varying_axes

_Function = Callable[..., Sequence[jax.Array]]
_Results = TypeVar("_Results")


def function_of(results: _Results, function: Callable[..., _Results], *sources: Any) -> _Results:
    """`results`, which equal `function(*sources)` but came from a kernel with more operands.

    If only those others are mapped, by `vmap` or `shard_map`, the results come back unmapped, as
    they would in plain JAX. The kernel cannot leave some unmapped itself: JAX would hand the whole
    of their cotangent to the backward rule of every example.
    """
    if varying_axes(results) != varying_axes(sources):
        return function(*sources)

    def flat(*sources: jax.Array) -> Sequence[jax.Array]:
        return jax.tree.leaves(function(*sources))

    leaves, tree = jax.tree.flatten(results)
    marked = _function_of.bind(*leaves, *sources, function=flat, count=len(leaves))
    return jax.tree.unflatten(tree, marked)


def _results(*arrays: Any, function: _Function, count: int) -> Sequence[Any]:
    return arrays[:count]


def _jvp_function_of(arrays: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> Any:
    return _function_of.bind(*arrays, **params), _results(*tangents, **params)


def _batch_function_of(
    mapped: Any, arrays: Sequence[jax.Array], axes: Sequence[Any], function: _Function, count: int
) -> tuple[Sequence[jax.Array], Sequence[Any]]:
    result_axes, source_axes = list(axes[:count]), tuple(axes[count:])
    if any(axis is not None for axis in source_axes):
        function = jax.vmap(function, source_axes, result_axes)
    elif any(axis is not None for axis in result_axes):
        if mapped.size == 0 or mapped.explicit_mesh_axis:
            return function(*arrays[count:]), [None] * count
        # All examples have the same results, and here the first one's can be sliced out.
        pairs = zip(arrays, result_axes, strict=False)
        firsts = [jax.lax.index_in_dim(x, 0, axis, keepdims=False) for x, axis in pairs]
        return firsts, [None] * count
    return _function_of.bind(*arrays, function=function, count=count), result_axes


_function_of = Primitive("function_of")
_function_of.multiple_results = True
_function_of.def_impl(_results)
_function_of.def_abstract_eval(_results)
mlir.register_lowering(_function_of, lambda _, *arrays, **params: _results(*arrays, **params))
ad.primitive_jvps[_function_of] = _jvp_function_of
batching.fancy_primitive_batchers[_function_of] = _batch_function_of


def reverse_mode_only(x: jax.Array) -> jax.Array:
    """`x`. Computing its tangent raises an error that, unlike JAX's own, names the way out."""
    return _reverse_mode_only.bind(x)


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise TypeError(
        "jax_norms: JAX can't apply forward-mode autodiff (jvp, jacfwd) to a custom_vjp function, "
        'as the kernels are. Pass implementation="xla" to the function, the layer or `convert`.'
    )


_reverse_mode_only = Primitive("reverse_mode_only")
_reverse_mode_only.def_impl(lambda x: x)
_reverse_mode_only.def_abstract_eval(lambda x: x)
mlir.register_lowering(_reverse_mode_only, lambda _, x: [x])
batching.defvectorized(_reverse_mode_only)
# The primal loses the mark, since the rules that take the op's place do allow forward mode.
ad.primitive_jvps[_reverse_mode_only] = lambda x, t: (x[0], _tangent.bind(t[0]))

# Reverse mode transposes this away.
_tangent: Primitive = Primitive("reverse_mode_tangent")
_tangent.def_impl(_refuse_forward_mode)
_tangent.def_abstract_eval(lambda x: x)
mlir.register_lowering(_tangent, _refuse_forward_mode)
batching.fancy_primitive_batchers[_tangent] = _refuse_forward_mode
ad.deflinear2(_tangent, lambda cotangent, _: [cotangent])


def noted(x: jax.Array, record: Any) -> jax.Array:
    """`x`, with a record that `explain` shows as it is."""
    return NOTE.bind(x, record=record)


NOTE = Primitive("note")
NOTE.def_impl(lambda x, record: x)
NOTE.def_abstract_eval(lambda x, record: x)
mlir.register_lowering(NOTE, lambda _, x, record: [x])
batching.defvectorized(NOTE)
ad.primitive_jvps[NOTE] = lambda x, t, record: (noted(x[0], record), t[0])
