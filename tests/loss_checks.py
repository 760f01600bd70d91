"""Compares cross-entropy, and its gradient, with the reference."""

import functools

import jax.numpy as jnp
import numpy as np
import reference
from checks import assert_close, normal, value_and_vjp, wide

import jax_norms


def random_labels(rows, classes):
    labels = np.random.default_rng(classes).integers(classes, size=rows, dtype=np.int32)
    labels.flat[:2] = (0, classes - 1)[: labels.size]
    return labels


def check_cross_entropy(
    logits, labels, implementation, reduction="mean", mask=None, weights=None, axis=-1, **options
):
    selected = np.ones(labels.shape, bool) if mask is None else mask != 0
    losses, gradient = reference.cross_entropy(
        np.moveaxis(wide(logits), axis, -1), labels, selected, **options
    )
    factor = np.where(selected, 1.0 if weights is None else wide(weights), 0)
    if reduction == "mean":
        factor = factor / factor.sum()
    dtype = np.float64 if logits.dtype == np.float64 else np.float32
    cotangent = normal(labels.shape, dtype, 3) if reduction == "none" else np.ones((), dtype)

    function = functools.partial(
        jax_norms.cross_entropy,
        axis=axis,
        reduction=reduction,
        implementation=implementation,
        **options,
    )
    loss, (d_logits,) = value_and_vjp(
        lambda logits: function(logits, labels, mask=mask, weights=weights), (logits,), cotangent
    )
    assert_close(loss, factor * losses if reduction == "none" else np.sum(factor * losses), dtype)
    expected = np.moveaxis((factor * cotangent)[..., None] * gradient, -1, axis)
    assert_close(d_logits, expected, logits.dtype)


def check_random_cross_entropy(shape, implementation, dtype=jnp.bfloat16, axis=-1, **options):
    labels = random_labels(tuple(np.delete(shape, axis)), shape[axis])
    check_cross_entropy(
        normal(shape, dtype, deviation=3), labels, implementation, axis=axis, **options
    )
