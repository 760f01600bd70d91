"""Flax NNX norms that run on the kernels.

Each has its original's constructor, variables and result dtype, and also takes `implementation`.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

import jax_norms
from jax_norms._src.core.arguments import Arguments
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.layers import flax_plans
from jax_norms._src.layers.callables import holds_any
from jax_norms._src.layers.classes import converted_class, converted_implementation
from jax_norms._src.layers.coverage import warn_of_no_norms
from jax_norms._src.layers.extras import needs_extra

with needs_extra("flax", __name__):
    from flax import nnx
    from flax.nnx.nn.dtypes import promote_dtype

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "convert", "fuse"]

_Model = TypeVar("_Model")
_Parameters = ParamSpec("_Parameters")
_Results = TypeVar("_Results")


class _Norm(nnx.Module):
    """What the layers add to their originals."""

    implementation: Implementation

    def __init__(self, *args: Any, implementation: Implementation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.implementation = Arguments(type(self).__name__).implementation(implementation)


class LayerNorm(_Norm, nnx.LayerNorm):
    """`flax.nnx.LayerNorm` on `layer_norm`."""

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        plan = flax_plans.plan(flax_plans.for_layer_norm, self, self.implementation, x, mask)
        return _run(self, plan, x, "scale", "bias") if plan else super().__call__(x, mask=mask)


class RMSNorm(_Norm, nnx.RMSNorm):
    """`flax.nnx.RMSNorm` on `rms_norm`."""

    def __call__(self, x: Any, mask: jax.Array | None = None) -> jax.Array:
        plan = flax_plans.plan(flax_plans.for_rms_norm, self, self.implementation, x, mask)
        return _run(self, plan, x, "scale") if plan else super().__call__(x, mask=mask)


class GroupNorm(_Norm, nnx.GroupNorm):
    """`flax.nnx.GroupNorm` on `group_norm`."""

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        plan = flax_plans.plan(flax_plans.for_group_norm, self, self.implementation, x, mask)
        return _run(self, plan, x, "scale", "bias") if plan else super().__call__(x, mask=mask)


class InstanceNorm(_Norm, nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm` on `instance_norm`."""

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        plan = flax_plans.plan(flax_plans.for_instance_norm, self, self.implementation, x, mask)
        return _run(self, plan, x, "scale", "bias") if plan else super().__call__(x, mask=mask)


class BatchNorm(_Norm, nnx.BatchNorm):
    """`flax.nnx.BatchNorm` on `batch_norm_training` and `batch_norm_inference`."""

    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        inference = self.use_running_average if use_running_average is None else use_running_average
        if inference:  # The mask applies to the batch's statistics alone.
            planner = flax_plans.for_batch_inference
            if plan := flax_plans.plan(planner, self, self.implementation, x, None):
                return _run(self, plan, x, "mean", "var", "scale", "bias")
        elif inference is not None:
            planner = flax_plans.for_batch_training
            if plan := flax_plans.plan(planner, self, self.implementation, x, mask):
                return _train(self, plan, x)
        return super().__call__(x, use_running_average, mask=mask)


_REPLACEMENTS: dict[type, type] = {
    nnx.LayerNorm: LayerNorm,
    nnx.RMSNorm: RMSNorm,
    nnx.GroupNorm: GroupNorm,
    nnx.InstanceNorm: InstanceNorm,
    nnx.BatchNorm: BatchNorm,
}


def convert(model: _Model, *, implementation: Implementation = None) -> _Model:
    """Returns `model` with its norms replaced by this module's.

    Args:
      model: An NNX module, or a container of them. It keeps its own layers.
      implementation: Given to every norm. With None, those already converted keep theirs.

    Returns:
      A model that shares its variables with `model`, as a view does.
    """
    check = Arguments("jax_norms.nnx.convert")
    check.implementation(implementation)
    nodes = list(nnx.iter_graph(model, graph=True))
    modules = {id(node) for _, node in nodes if isinstance(node, nnx.Module)}
    if not modules:
        raise check.wrong_type("model", "be or hold an NNX module", type(model).__name__)
    if not any(isinstance(node, tuple(_REPLACEMENTS)) for _, node in nodes):
        warn_of_no_norms(check.function, _REPLACEMENTS)
    if stale := [".".join(map(str, path)) for path, node in nodes if holds_any(node, modules)]:
        warnings.warn(
            f"convert: the functions stored at {', '.join(stale)} keep referring to the "
            "unconverted model. Layers that they call skip the kernels, and ignore the converted "
            "model's train() and eval(). Call those layers from a method instead.",
            RuntimeWarning,
            stacklevel=2,
        )
    model = nnx.clone(model, variables=False, graph=True)
    for _, node in list(nnx.iter_graph(model, graph=True)):
        # A class does not inherit this keyword, and without it would lose sight of its variables.
        is_pytree = getattr(type(node), "_pytree__is_pytree", True)
        if cls := converted_class(type(node), _REPLACEMENTS, pytree=is_pytree):
            node.implementation = converted_implementation(node, cls, implementation)
            object.__setattr__(node, "__class__", cls)
    return model


def fuse(
    fn: Callable[_Parameters, _Results], *, implementation: Implementation = None
) -> Callable[_Parameters, _Results]:
    """`jax_norms.fuse` for a function of NNX objects, whose updates then reach the caller's."""
    if not callable(fn):
        raise Arguments("jax_norms.nnx.fuse").wrong_type("fn", "be callable", type(fn).__name__)
    tag = "jax_norms.fuse"

    @functools.partial(jax_norms.fuse, implementation=implementation)
    def pure(graphdef: Any, state: Any) -> Any:
        with nnx.merge_context(tag, True) as merging:
            args, kwargs = merging.merge(graphdef, state)
        results = fn(*args, **kwargs)
        with nnx.split_context(tag) as splitting:
            return splitting.split(((args, kwargs), results))

    @functools.wraps(fn, updated=())
    def fused(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Results:
        with nnx.update_context(tag):
            with nnx.split_context(tag) as splitting:
                before = splitting.split((args, kwargs))
            after = pure(*before)
            with nnx.merge_context(tag, False) as merging:
                return merging.merge(*after)[1]

    return fused


def _run(layer: Any, plan: flax_plans.Plan, x: jax.Array, *names: str) -> jax.Array:
    x, dtype, vectors = _promoted(layer, plan, x, *names)
    return plan.norm(x, dtype=dtype, **vectors)


def _train(layer: BatchNorm, plan: flax_plans.Plan, x: jax.Array) -> jax.Array:
    # The running statistics have a say in the dtype even here.
    x, dtype, vectors = _promoted(layer, plan, x, "mean", "var", "scale", "bias")
    del vectors["mean"], vectors["var"]
    y, mean, var = plan.norm(x, dtype=dtype, axis_name=layer.axis_name, **vectors)
    for running, new in ((layer.mean, mean), (layer.var, var)):
        average = flax_plans.running_average(layer, running[...], new, dtype)
        running[...] = jax.lax.stop_gradient(average)
    return y


def _promoted(
    layer: Any, plan: flax_plans.Plan, x: jax.Array, *names: str
) -> tuple[jax.Array, Any, Arrays]:
    """The input, the result's dtype and the named variables, after the layer's `promote_dtype`."""
    variables = [getattr(layer, name) for name in names]
    values = [None if variable is None else variable[...] for variable in variables]
    promoted, *values = layer.promote_dtype((x, *values), dtype=layer.dtype)
    vectors = {name: v for name, v in zip(names, values, strict=True) if v is not None}
    for name, vector in vectors.items():
        if vector.size != math.prod(plan.feature_shape):
            need = f"have the {vector.size} features of the layer's {name}"
            raise Arguments(type(layer).__name__).wrong_value("x", need, f"shape {x.shape}")

    parameters = [vectors[name] for name in ("scale", "bias") if name in vectors]
    dtype = flax_plans.result_dtype(layer, promoted, *parameters)
    # A kernel widens as it reads, which saves a pass over x.
    only_widened = layer.promote_dtype is promote_dtype and jnp.can_cast(x.dtype, promoted.dtype)
    shaped = {name: vector.reshape(plan.feature_shape) for name, vector in vectors.items()}
    return x if only_widened else promoted, dtype, shaped
