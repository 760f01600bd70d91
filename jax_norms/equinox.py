"""Equinox norms that run on the kernels.

Each has its original's constructor, leaves and result dtype, and also takes `implementation`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jax_norms._src.core.arguments import Arguments
from jax_norms._src.core.kernel import Implementation
from jax_norms._src.layers.classes import converted_class, converted_implementation
from jax_norms._src.layers.coverage import Uncovered, plan_call, require_floating, warn_of_no_norms
from jax_norms._src.layers.extras import needs_extra
from jax_norms._src.norms.group_norm import group_norm
from jax_norms._src.norms.layer_norm import layer_norm, rms_norm

with needs_extra("equinox", __name__):
    import equinox as eqx

__all__ = ["GroupNorm", "LayerNorm", "RMSNorm", "convert"]

_Model = TypeVar("_Model")
_Plan = Callable[..., jax.Array]  # Takes `epsilon` and `implementation`.

# Equinox's own marker, since a subclass may hand it on.
_NO_STATE = inspect.signature(eqx.nn.LayerNorm.__call__).parameters["state"].default


class _Norm(eqx.Module):
    """What the layers add to their originals."""

    implementation: Implementation = eqx.field(static=True, default=None, kw_only=True)

    def __init__(self, *args: Any, implementation: Implementation = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.implementation = Arguments(type(self).__name__).implementation(implementation)


class LayerNorm(_Norm, eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm` on `layer_norm`."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        planner = functools.partial(_plan_all_axes, layer_norm)
        return _call(self, planner, super().__call__, x, state)


class RMSNorm(_Norm, eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm` on `rms_norm`."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        planner = functools.partial(_plan_all_axes, rms_norm)
        return _call(self, planner, super().__call__, x, state)


class GroupNorm(_Norm, eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm` on `group_norm`."""

    def __call__(self, x: Any, state: Any = _NO_STATE, *, key: Any = None) -> Any:
        return _call(self, _plan_groups, super().__call__, x, state)


_REPLACEMENTS: dict[type, type] = {
    eqx.nn.LayerNorm: LayerNorm,
    eqx.nn.RMSNorm: RMSNorm,
    eqx.nn.GroupNorm: GroupNorm,
}


def convert(model: _Model, *, implementation: Implementation = None) -> _Model:
    """Returns `model` with its norms replaced by this module's.

    The leaves stay the same but the tree's structure changes, so convert before `optimizer.init`.

    Args:
      model: An Equinox module, or a pytree that holds some.
      implementation: Given to every norm. With None, those already converted keep theirs.
    """
    check = Arguments("jax_norms.equinox.convert")
    check.implementation(implementation)
    nodes = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, eqx.Module))
    if not any(isinstance(node, eqx.Module) for node in nodes):
        raise check.wrong_type("model", "be or hold an Equinox module", type(model).__name__)
    if not any(map(_is_norm, jax.tree.leaves(model, is_leaf=_is_norm))):
        warn_of_no_norms(check.function, _REPLACEMENTS)

    def replace_below(parent: Any) -> Any:
        return jax.tree.map(replace, parent, is_leaf=lambda x: x is not parent and _is_norm(x))

    def replace(node: Any) -> Any:
        cls = converted_class(type(node), _REPLACEMENTS)
        if cls is None:
            return node
        chosen = converted_implementation(node, cls, implementation)
        layer: Any = object.__new__(cls)
        # A subclass may hold norms of its own.
        vars(layer).update(vars(replace_below(node)), implementation=chosen)
        return layer

    return replace_below([model])[0]


def _is_norm(node: Any) -> bool:
    return isinstance(node, tuple(_REPLACEMENTS))


def _call(
    layer: Any,
    planner: Callable[[Any, jax.Array], _Plan | None],
    original: Callable[[Any], jax.Array],
    x: Any,
    state: Any,
) -> Any:
    plan = plan_call(layer, layer.implementation, x, layer.eps, lambda: planner(layer, x))
    y = plan(epsilon=layer.eps, implementation=layer.implementation) if plan else original(x)
    return y if state is _NO_STATE else (y, state)


def _plan_all_axes(norm: Callable[..., jax.Array], layer: Any, x: jax.Array) -> _Plan | None:
    if x.shape != layer.shape:
        return None
    if x.ndim == 0:
        raise Uncovered("a scalar input")
    parameters = _parameters(layer, x.shape, layer.use_weight, layer.use_bias)
    return functools.partial(norm, x, axis=tuple(range(x.ndim)), **parameters)


def _plan_groups(layer: Any, x: jax.Array) -> _Plan | None:
    if x.ndim == 0:
        return None
    affine = layer.channelwise_affine
    parameters = _parameters(layer, x.shape[:1], affine, affine)

    def norm(**options: Any) -> jax.Array:
        batch = group_norm(
            x[None], num_groups=layer.groups, channel_axis=1, **parameters, **options
        )
        return batch.squeeze(0)

    return norm


def _parameters(
    layer: Any, shape: tuple[int, ...], use_weight: bool, use_bias: bool
) -> dict[str, Any]:
    parameters = {}
    for name, field, used in (("scale", "weight", use_weight), ("bias", "bias", use_bias)):
        if used:
            parameters[name] = value = getattr(layer, field)
            require_floating(f"a {field} of dtype", value.dtype)
            if value.shape != shape:
                raise Uncovered(f"a {field} of shape {value.shape} for features of shape {shape}")
    return parameters
