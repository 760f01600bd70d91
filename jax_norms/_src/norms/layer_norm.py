"""Layer and RMS norm."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_norms._src.core import sharding
from jax_norms._src.core.arguments import Arguments, ArrayLike, broadcasts, compute_dtype
from jax_norms._src.core.frame import SEGMENTS, Frame
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.core.markers import function_of
from jax_norms._src.core.uses import use
from jax_norms._src.norms.affine import Activation, Affine, checked_epsilon
from jax_norms._src.norms.channels import checked_vectors
from jax_norms._src.norms.layer_norm_kernels import NORM, ROTATED_NORM, WIDTH, NormOptions
from jax_norms._src.norms.neighbours import checked_neighbours, rounded_sum, tables_alike


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    gate: ArrayLike | None = None,
    gate_first: bool = False,
    rotary: Sequence[ArrayLike] | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Normalizes `x` to `(x - mean) / sqrt(var + epsilon)`, with the biased variance.

    Args:
      x: A float32, bfloat16, float16 or float64 array.
      scale: Multiplies the normalized values. It has the shape of the normalized axes in
        ascending order, or has the rank of `x` and broadcasts to it, like `[B, 1, D]`.
      bias: Added after `scale`, and shaped by the same rule.
      axis: The axis or axes to normalize over.
      epsilon: Finite and positive.
      scale_offset: Added to `scale`, if there is one. Use 1 for parameters that start at 0.
      activation: `"relu"` or `"silu"`, applied after `bias`.
      gate: Of the shape of `x`. The result is multiplied by `silu(gate)`.
      gate_first: Multiplies `x` by `silu(gate)` before the norm instead, as Mamba-2 does.
      rotary: Tables `(cos, sin)` that turn the halves `a, b` of the result into
        `a * cos - b * sin` and `b * cos + a * sin`. Each has the rank of `x` and broadcasts to a
        half, like `[1, T, 1, D / 2]`. This and `gate` need the last axis, and exclude each other.
      dtype: The dtype of the result, by default that of `x`.
      implementation: `"cuda"` or `"xla"`. By default, the faster on NVIDIA GPUs, and XLA elsewhere.

    Returns:
      `activation(normalized * (scale + scale_offset) + bias)`, gated or rotated, in the shape of
      `x`. It is rounded once.
    """
    check = Arguments("layer_norm")
    x = check.floating("x", x)
    affine = Affine.checked(check, x, activation, dtype, scale_offset)
    axes = check.reduced_axes(axis, x.shape)
    neighbours = checked_neighbours(check, x, axes, gate, gate_first, rotary)
    options = True, epsilon, affine, bool(gate_first)
    return _norm(
        check, x, neighbours, axes, *options, implementation, {"scale": scale, "bias": bias}
    )["y"]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    gate: ArrayLike | None = None,
    gate_first: bool = False,
    rotary: Sequence[ArrayLike] | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Normalizes `x` to `x / sqrt(mean(x**2) + epsilon)`.

    The arguments and the result are those of `layer_norm`.
    """
    check = Arguments("rms_norm")
    x = check.floating("x", x)
    affine = Affine.checked(check, x, activation, dtype, scale_offset)
    axes = check.reduced_axes(axis, x.shape)
    neighbours = checked_neighbours(check, x, axes, gate, gate_first, rotary)
    options = False, epsilon, affine, bool(gate_first)
    return _norm(
        check, x, neighbours, axes, *options, implementation, {"scale": scale, "bias": bias}
    )["y"]


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    update_scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Adds an update to the residual stream and normalizes the sum over its last axis, in one pass.

    Args:
      x: The update.
      residual: The stream, of the same shape. It may be float32 under 16-bit updates.
      update_scale: Multiplies `x`, and is shaped as `scale` may be: `[D]` for LayerScale, and
        `[B, 1, D]` for a diffusion transformer's gate.
      dtype: The dtype of `y`, by default that of `x`.

    The other arguments are those of `layer_norm`.

    Returns:
      `(y, total)`, where `total = x * update_scale + residual` in the promoted dtype of `x` and
      `residual`, and `y` is the norm of that rounded total.
    """
    check = Arguments("add_layer_norm")
    parameters = {"scale": scale, "bias": bias, "update_scale": update_scale}
    options = True, epsilon, scale_offset, dtype, implementation
    return _add_norm(check, x, residual, *options, parameters)


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    update_scale: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Like `add_layer_norm`, with `rms_norm`."""
    check = Arguments("add_rms_norm")
    parameters = {"scale": scale, "bias": bias, "update_scale": update_scale}
    options = False, epsilon, scale_offset, dtype, implementation
    return _add_norm(check, x, residual, *options, parameters)


def channel_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`layer_norm` over axis 1 of `[B, C, T]`, or of more trailing axes, with parameters `[C]`."""
    check = Arguments("channel_norm")
    x = check.floating("x", x)
    if x.ndim < 2:
        raise check.wrong_value("x", "have shape [B, C, ...]", x.shape)
    vectors = checked_vectors(check, x.shape[1], scale=scale, bias=bias)
    affine = Affine.checked(check, x, activation, dtype)
    axes = check.reduced_axes(1, x.shape)
    return _norm(check, x, {}, axes, True, epsilon, affine, False, implementation, vectors)["y"]


def _add_norm(
    check: Arguments,
    x: ArrayLike,
    residual: ArrayLike,
    centered: bool,
    epsilon: float,
    scale_offset: float,
    dtype: DTypeLike | None,
    implementation: Implementation,
    parameters: Mapping[str, ArrayLike | None],
) -> tuple[jax.Array, jax.Array]:
    x, residual = check.floating("x", x), check.floating("residual", residual)
    check.shaped("residual", residual, x.shape, "that of x")
    affine = Affine.checked(check, x, None, dtype, scale_offset)
    options = check.reduced_axes(-1, x.shape), centered, epsilon, affine, False, implementation
    results = _norm(check, x, {"residual": residual}, *options, parameters)
    return results["y"], results["total"]


def _norm(
    check: Arguments,
    x: jax.Array,
    neighbours: Arrays,
    axes: tuple[int, ...],
    centered: bool,
    epsilon: float,
    affine: Affine,
    gate_first: bool,
    implementation: Implementation,
    parameters: Mapping[str, ArrayLike | None],
) -> Arrays:
    given = {
        name: _checked_parameter(check, name, value, x, axes)
        for name, value in parameters.items()
        if value is not None
    }
    options = centered, checked_epsilon(check, epsilon, x), affine, gate_first
    return use(check, implementation, _apply, x, neighbours, given, axes, *options)


def _checked_parameter(
    check: Arguments, name: str, value: ArrayLike, x: jax.Array, axes: tuple[int, ...]
) -> jax.Array:
    parameter = check.real(name, value)
    plain = tuple(x.shape[axis] for axis in axes)
    if parameter.shape != plain and not broadcasts(parameter.shape, x.shape):
        need = f"have shape {plain}, or have rank {x.ndim} and broadcast to x's shape {x.shape}"
        raise check.wrong_value(name, need, parameter.shape)
    return parameter


@functools.partial(jax.jit, static_argnums=range(3, 9))
def _apply(
    x: jax.Array,
    neighbours: Arrays,
    parameters: Arrays,
    axes: tuple[int, ...],
    centered: bool,
    epsilon: float,
    affine: Affine,
    gate_first: bool,
    implementation: Implementation,
) -> Arrays:
    others = [axis for axis in range(x.ndim) if axis not in axes]
    parameters = {
        name: value if value.ndim == x.ndim else jnp.expand_dims(value, others)
        for name, value in parameters.items()
    }
    # Axes along which a parameter varies separate segments.
    varying = [axis for axis in others if any(p.shape[axis] != 1 for p in parameters.values())]
    roles = Frame.around(x.ndim, axes, WIDTH).roles
    frame = Frame(tuple(SEGMENTS if axis in varying else role for axis, role in enumerate(roles)))

    dtype, summed = affine.dtype, {}
    data: Arrays = {name: neighbours[name] for name in ("residual", "gate") if name in neighbours}
    inputs = [x.dtype, *(array.dtype for array in data.values())]
    if "residual" in data and compute_dtype(*inputs) != compute_dtype(*inputs, dtype):
        # Only the result is float64, and its kernels cannot round the total to anything narrower.
        x = rounded_sum(x, data.pop("residual"), parameters.pop("update_scale", None))
        summed = {"total": x}
    x, affine, compute = affine.for_kernel(x, *inputs)
    if compute == jnp.float64:
        data = {name: array.astype(compute) for name, array in data.items()}
    if "cos" in neighbours:
        tables = (neighbours[name].astype(compute) for name in ("cos", "sin"))
        data |= tables_alike(x.shape[-1], *tables)
    spread = {
        name: sharding.broadcast_like(value.astype(compute), x, frame, (SEGMENTS, WIDTH))
        for name, value in parameters.items()
    }
    terms = (x, data["residual"]) if "residual" in data else (x,)
    input_dtypes, scales_update = tuple(t.dtype for t in terms), "update_scale" in parameters
    options = NormOptions(centered, epsilon, affine, input_dtypes, gate_first, scales_update)
    op = ROTATED_NORM if "cos" in data else NORM
    results = op(frame, options, implementation, x=x, **data, **spread)
    if "residual" in data and implementation != "xla":
        factor = [parameters["update_scale"]] if scales_update else []
        results["total"] = function_of(results["total"], rounded_sum, *terms, *factor)
    return summed | results | {"y": results["y"].astype(dtype)}
