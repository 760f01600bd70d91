"""Flax linen norms that run on the kernels.

Each has its original's fields, variables and result dtype, and also takes `implementation`. The
classes keep their originals' names, because linen makes parameter paths from those.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import Arguments
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.layers import flax_plans
from jax_norms._src.layers.coverage import warn_of_no_norms
from jax_norms._src.layers.extras import needs_extra

with needs_extra("flax", __name__):
    from flax import linen as nn

__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm", "convert"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm` on `layer_norm`."""

    implementation: Implementation = None

    @nn.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _layer_norm(self, self.implementation, x, mask=mask)


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm` on `rms_norm`."""

    implementation: Implementation = None

    @nn.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _rms_norm(self, self.implementation, x, mask=mask)


class GroupNorm(nn.GroupNorm):
    """`flax.linen.GroupNorm` on `group_norm`."""

    implementation: Implementation = None

    @nn.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _group_norm(self, self.implementation, x, mask=mask)


class InstanceNorm(nn.InstanceNorm):
    """`flax.linen.InstanceNorm` on `instance_norm`."""

    implementation: Implementation = None

    @nn.compact
    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        return _instance_norm(self, self.implementation, x, mask=mask)


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm` on `batch_norm_training` and `batch_norm_inference`."""

    implementation: Implementation = None

    @nn.compact
    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        return _batch_norm(self, self.implementation, x, use_running_average, mask=mask)


# Inside a converted function, its implementation or "default". JAX keys its caches on this, so a
# jit or remat that was traced outside is traced again, and never leaks a converted trace either.
_conversion = jax.make_user_context(None)


def convert(
    fn: Callable[_Parameters, _Result], *, implementation: Implementation = None
) -> Callable[_Parameters, _Result]:
    """Returns `fn` with this module's code in place of each linen norm that it calls.

    Args:
      fn: A function that runs linen modules, such as `model.apply` or a whole training step.
      implementation: Given to every norm. With None, those already converted keep theirs.
    """
    check = Arguments("jax_norms.linen.convert")
    check.implementation(implementation)
    if isinstance(fn, nn.Module | type) or not callable(fn):
        raise check.wrong_type("fn", "be a function, such as `model.apply`", type(fn).__name__)

    # Only the first call is watched: later ones may find their norms in the cache of a jit.
    watching = True

    @functools.wraps(fn, updated=())
    def converted(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        nonlocal watching
        met: set[type] = set()
        interceptor = nn.intercept_methods(functools.partial(_intercept, met))
        outermost = _conversion.value is None  # Or the enclosing conversion takes the norms.
        with _conversion(_chosen(implementation) or "default"), interceptor:
            result = fn(*args, **kwargs)
        if watching and outermost and met and not any(issubclass(c, _ORIGINALS) for c in met):
            warn_of_no_norms(check.function, _ORIGINALS)
        watching = False
        return result

    return converted


def _chosen(own: Implementation) -> Implementation:
    """An enclosing conversion's choice goes first."""
    return own if _conversion.value in (None, "default") else _conversion.value


def _intercept(
    met: set[type], proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    met.add(type(context.module))
    # Matching the method, not the class, also finds a subclass's call of super().
    replacement = _REPLACEMENTS.get(context.orig_method.func)
    if replacement is None:
        return proceed(*args, **kwargs)
    return replacement(context.module, None, *args, **kwargs)


def _body(original: type[nn.Module]) -> Callable[..., jax.Array]:
    """The call without linen's wrapper, which would intercept and record it a second time."""
    return inspect.unwrap(original.__call__)


def _stateless(original: type[nn.Module], planner: flax_plans.Planner) -> Callable[..., jax.Array]:
    def call(layer: Any, implementation: Implementation, x: Any, *, mask: Any = None) -> jax.Array:
        plan = flax_plans.plan(planner, layer, _chosen(implementation), x, mask)
        if plan is None:
            return _body(original)(layer, x, mask=mask)
        return plan.norm(x, **_parameters(layer, plan, x, original is not nn.RMSNorm))

    return call


def _plan_groups(layer: Any, x: jax.Array) -> flax_plans.Plan | None:
    rejected = layer.num_groups is not None and layer.group_size is not None
    return None if rejected else flax_plans.for_group_norm(layer, x)


_layer_norm = _stateless(nn.LayerNorm, flax_plans.for_layer_norm)
_rms_norm = _stateless(nn.RMSNorm, flax_plans.for_rms_norm)
_group_norm = _stateless(nn.GroupNorm, _plan_groups)
_instance_norm = _stateless(nn.InstanceNorm, flax_plans.for_instance_norm)


def _batch_norm(
    layer: nn.BatchNorm,
    implementation: Implementation,
    x: Any,
    use_running_average: bool | None = None,
    *,
    mask: Any = None,
) -> jax.Array:
    inference = nn.merge_param(
        "use_running_average", layer.use_running_average, use_running_average
    )
    planner = flax_plans.for_batch_inference if inference else flax_plans.for_batch_training
    # The mask applies to the batch's statistics alone.
    plan = flax_plans.plan(planner, layer, _chosen(implementation), x, None if inference else mask)
    if plan is None:
        return _body(nn.BatchNorm)(layer, x, use_running_average, mask=mask)

    running = [
        layer.variable("batch_stats", name, fill, plan.feature_shape, jnp.float32)
        for name, fill in (("mean", jnp.zeros), ("var", jnp.ones))
    ]
    parameters = _parameters(layer, plan, x, has_bias=True)
    if inference:
        return plan.norm(x, mean=running[0].value, var=running[1].value, **parameters)
    if layer.is_initializing():
        return plan.norm(x, **parameters)[0]
    y, *statistics = plan.norm(x, axis_name=layer.axis_name, **parameters)
    dtype = flax_plans.result_dtype(layer, x)
    for variable, new in zip(running, statistics, strict=True):
        variable.value = flax_plans.running_average(layer, variable.value, new, dtype)
    return y


def _parameters(layer: Any, plan: flax_plans.Plan, x: jax.Array, has_bias: bool) -> dict[str, Any]:
    """The keywords `scale`, `bias` and `dtype`. Their order decides each initializer's key."""
    shape, vectors = plan.feature_shape, Arrays()
    if layer.use_scale:
        vectors["scale"] = layer.param("scale", layer.scale_init, shape, layer.param_dtype)
    if has_bias and layer.use_bias:
        vectors["bias"] = layer.param("bias", layer.bias_init, shape, layer.param_dtype)
    # As in the originals, an initializer may give any shape of the right size.
    shaped = {name: vector.reshape(shape) for name, vector in vectors.items()}
    return {**shaped, "dtype": flax_plans.result_dtype(layer, x, *vectors.values())}


_ORIGINALS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.InstanceNorm, nn.BatchNorm)
_REPLACEMENTS: dict[Callable[..., Any], Callable[..., jax.Array]] = {
    _body(nn.LayerNorm): _layer_norm,
    _body(nn.RMSNorm): _rms_norm,
    _body(nn.GroupNorm): _group_norm,
    _body(nn.InstanceNorm): _instance_norm,
    _body(nn.BatchNorm): _batch_norm,
}
