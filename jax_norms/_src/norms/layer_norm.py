"""Layer and RMS norm."""

import functools
from collections.abc import Sequence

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
from jax_norms._src.norms.layer_norm_kernels import NORM, WIDTH, NormOptions, rounded_sum


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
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
      activation: `"relu"` or `"silu"`, applied last.
      dtype: The dtype of the result, by default that of `x`.
      implementation: `"cuda"` or `"xla"`. By default, the faster on NVIDIA GPUs, and XLA elsewhere.

    Returns:
      `activation(normalized * (scale + scale_offset) + bias)`, in the shape of `x`.
    """
    check = Arguments("layer_norm")
    x = check.floating("x", x)
    affine = Affine.checked(check, x, activation, dtype, scale_offset)
    return _norm(check, True, x, None, scale, bias, axis, epsilon, affine, implementation)["y"]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    activation: Activation = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Normalizes `x` to `x / sqrt(mean(x**2) + epsilon)`.

    The arguments and the result are those of `layer_norm`.
    """
    check = Arguments("rms_norm")
    x = check.floating("x", x)
    affine = Affine.checked(check, x, activation, dtype, scale_offset)
    return _norm(check, False, x, None, scale, bias, axis, epsilon, affine, implementation)["y"]


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Adds an update to the residual stream and normalizes the sum over its last axis, in one pass.

    Args:
      x: The update.
      residual: The stream, of the same shape. It may be float32 under 16-bit updates.
      dtype: The dtype of `y`, by default that of `x`.

    The other arguments are those of `layer_norm`.

    Returns:
      `(y, total)`, where `total = x + residual` in their promoted dtype, and `y` is the norm of
      that rounded total.
    """
    check = Arguments("add_layer_norm")
    return _add_norm(
        check, True, x, residual, scale, bias, epsilon, scale_offset, dtype, implementation
    )


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Like `add_layer_norm`, with `rms_norm`."""
    check = Arguments("add_rms_norm")
    return _add_norm(
        check, False, x, residual, scale, bias, epsilon, scale_offset, dtype, implementation
    )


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
    scale, bias = vectors.get("scale"), vectors.get("bias")
    affine = Affine.checked(check, x, activation, dtype)
    return _norm(check, True, x, None, scale, bias, 1, epsilon, affine, implementation)["y"]


def _add_norm(
    check: Arguments,
    centered: bool,
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    epsilon: float,
    scale_offset: float,
    dtype: DTypeLike | None,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    x, residual = check.floating("x", x), check.floating("residual", residual)
    check.shaped("residual", residual, x.shape, "that of x")
    affine = Affine.checked(check, x, None, dtype, scale_offset)
    results = _norm(check, centered, x, residual, scale, bias, -1, epsilon, affine, implementation)
    return results["y"], results["total"]


def _norm(
    check: Arguments,
    centered: bool,
    x: jax.Array,
    residual: jax.Array | None,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    axis: int | Sequence[int],
    epsilon: float,
    affine: Affine,
    implementation: Implementation,
) -> Arrays:
    axes = check.reduced_axes(axis, x.shape)
    parameters = {
        name: _checked_parameter(check, name, value, x, axes)
        for name, value in (("scale", scale), ("bias", bias))
        if value is not None
    }
    epsilon = checked_epsilon(check, epsilon, x)
    return use(
        check, implementation, _apply, x, residual, parameters, axes, centered, epsilon, affine
    )


def _checked_parameter(
    check: Arguments, name: str, value: ArrayLike, x: jax.Array, axes: tuple[int, ...]
) -> jax.Array:
    parameter = check.real(name, value)
    plain = tuple(x.shape[axis] for axis in axes)
    if parameter.shape != plain and not broadcasts(parameter.shape, x.shape):
        need = f"have shape {plain}, or have rank {x.ndim} and broadcast to x's shape {x.shape}"
        raise check.wrong_value(name, need, parameter.shape)
    return parameter


@functools.partial(jax.jit, static_argnums=range(3, 8))
def _apply(
    x: jax.Array,
    residual: jax.Array | None,
    parameters: Arrays,
    axes: tuple[int, ...],
    centered: bool,
    epsilon: float,
    affine: Affine,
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
    if residual is not None and compute_dtype(x.dtype, residual.dtype) != compute_dtype(
        x.dtype, residual.dtype, dtype
    ):
        # Only the result is float64, and its kernels cannot round the total to anything narrower.
        x, residual = rounded_sum(x, residual), None
        summed = {"total": x}
    x, affine, compute = affine.for_kernel(x, *([] if residual is None else [residual.dtype]))
    if residual is not None and compute == jnp.float64:
        residual = residual.astype(compute)
    parameters = {
        name: sharding.broadcast_like(value.astype(compute), x, frame, (SEGMENTS, WIDTH))
        for name, value in parameters.items()
    }
    input_dtypes = (x.dtype,) if residual is None else (x.dtype, residual.dtype)
    options = NormOptions(centered, epsilon, affine, input_dtypes)
    results = NORM(frame, options, implementation, x=x, residual=residual, **parameters)
    if residual is not None and implementation != "xla":
        results["total"] = function_of(results["total"], rounded_sum, x, residual)
    return summed | results | {"y": results["y"].astype(dtype)}
