"""The output layer fused with its loss."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import Arguments, ArrayLike, compute_dtype
from jax_norms._src.core.frame import ROWS, Frame
from jax_norms._src.core.kernel import Implementation
from jax_norms._src.core.lowering import warn_once
from jax_norms._src.core.sharding import mesh_of, splits
from jax_norms._src.core.uses import use
from jax_norms._src.losses.cross_entropy import checked_options
from jax_norms._src.losses.linear_cross_entropy_kernels import (
    HOLDS_ALL_LOGITS,
    LINEAR_CROSS_ENTROPY,
    WIDTH,
    LinearOptions,
    losses_in_plain_jax,
)
from jax_norms._src.losses.softmax import CLASSES, excludes_rows, narrowed
from jax_norms._src.losses.targets import Reduction, Targets


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    chunk_size: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    mask: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
    denominator: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`cross_entropy(hidden @ kernel + bias, labels)`, holding one chunk of the logits at a time.

    Args:
      hidden: Of shape `[..., D]`. The products run in its dtype, to which `kernel` and `bias` are
        cast and the logits are rounded. An excluded row reaches no gradient, even if it is NaN.
      kernel: Of shape `[D, V]`. Its gradient accumulates in at least float32.
      labels: Integers, in the shape of `hidden` without its last axis.
      bias: Of shape `[V]`.
      chunk_size: The most tokens in a chunk. By default, as many as have about 2**28 logits.
      precision: That of the products, as in `jax.numpy.matmul`.

    The other arguments and the result are those of `cross_entropy`.
    """
    check = Arguments("linear_cross_entropy")
    hidden, kernel = check.floating("hidden", hidden), check.floating("kernel", kernel)
    if hidden.ndim == 0 or hidden.shape[-1] == 0:
        raise check.wrong_value("hidden", "have a non-empty last axis", f"shape {hidden.shape}")
    if kernel.ndim != 2 or kernel.shape[0] != hidden.shape[-1]:
        raise check.wrong_value("kernel", f"have shape ({hidden.shape[-1]}, classes)", kernel.shape)
    check.reducible("the last axis of kernel", kernel.shape[1], kernel.shape)
    if bias is not None:
        bias = check.floating("bias", bias)
        check.shaped("bias", bias, kernel.shape[1:], "one entry for each class")
    if chunk_size is not None and (chunk_size := check.integer("chunk_size", chunk_size)) < 1:
        raise check.wrong_value("chunk_size", "be positive", chunk_size)
    _check_precision(check, precision)
    if precision is None:  # The products are traced at lowering, outside the caller's context.
        precision = jax.default_matmul_precision.value

    rows = hidden.shape[:-1]
    targets = Targets.checked(
        check, rows, labels, mask, weights, ignore_index, reduction, denominator
    )
    loss = checked_options(check, kernel.shape[1], hidden.dtype, label_smoothing, z_loss, softcap)
    options = LinearOptions(loss, chunk_size, precision, check.implementation(implementation))
    return use(check, implementation, _apply, hidden, kernel, bias, targets, options)


def _check_precision(check: Arguments, precision: jax.lax.PrecisionLike) -> None:
    check.static("precision", precision)
    matrix = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    try:
        if precision is not None:
            jax.eval_shape(functools.partial(jnp.matmul, precision=precision), matrix, matrix)
    except (TypeError, ValueError):
        raise check.wrong_value(
            "precision", "be one that jnp.matmul takes", repr(precision)
        ) from None


def _chunks_in_plain_jax(hidden: jax.Array, kernel: jax.Array) -> bool:
    """Whether `implementation="xla"` can form chunks. If not, it warns."""
    mesh = mesh_of(map(jax.typeof, (hidden, kernel)))
    if splits(mesh, mesh.explicit_axes):
        problem = "implementation='xla' cannot form chunks on explicit mesh axes"
    elif not all(isinstance(size, int) for size in (*hidden.shape, *kernel.shape)):
        problem = "chunks need static shapes, and this export has symbolic ones"
    else:
        return True
    warn_once(HOLDS_ALL_LOGITS, problem)
    return False


@functools.partial(jax.jit, static_argnums=(4, 5))
def _apply(
    hidden: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    targets: Targets,
    options: LinearOptions,
    implementation: Implementation,
) -> jax.Array:
    rows = hidden.shape[:-1]
    per_token, factor = targets.weigh(compute_dtype(hidden.dtype))
    if "weightless" in per_token:  # Or junk would reach the kernel's gradient, times a zero.
        usable = ~per_token["weightless"] | jnp.isfinite(hidden).all(-1)
        per_token["selected"] = narrowed(per_token.get("selected"), usable)
    if implementation == "xla" and _chunks_in_plain_jax(hidden, kernel):
        losses = factor * losses_in_plain_jax(options, hidden, kernel, bias, per_token)
        return losses if targets.reduction == "none" else jnp.sum(losses)

    frame = Frame((*[ROWS] * len(rows), WIDTH, CLASSES))
    operands: Mapping[str, jax.Array | None] = {
        "hidden": hidden[..., None],
        "kernel": jax.lax.broadcast_to_rank(kernel, hidden.ndim + 1),
        "bias": None if bias is None else jax.lax.broadcast_to_rank(bias, hidden.ndim + 1),
        **{name: x[..., None, None] for name, x in per_token.items()},
    }
    if targets.reduction == "none":
        return (
            factor
            * LINEAR_CROSS_ENTROPY(frame, options, implementation, **operands)["loss"][..., 0, 0]
        )
    factor = factor[..., None, None]
    return LINEAR_CROSS_ENTROPY.total(
        frame, options, implementation, factor, keeps_zeros=excludes_rows(per_token), **operands
    )
