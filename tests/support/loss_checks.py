"""Compares the losses and sparsemax, and their gradients, with the reference."""

import functools

import jax.numpy as jnp
import numpy as np
import reference
from checks import assert_close, normal, value_and_vjp, wide

import jax_norms

BINARY_LOSSES = ["binary_cross_entropy", "binary_cross_entropy_with_logits"]
POINTWISE_LOSSES = ["mse_loss", "l1_loss", "smooth_l1_loss", *BINARY_LOSSES]


def random_labels(rows, classes):
    labels = np.random.default_rng(classes).integers(classes, size=rows, dtype=np.int32)
    labels.flat[:2] = (0, classes - 1)[: labels.size]
    return labels


def random_mask(rows):
    """Selects most rows, and always the first."""
    mask = np.array(normal(rows, seed=4) > -0.7)
    mask.flat[0] = True
    return mask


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
    if reduction != "none" and axis % logits.ndim < logits.ndim - 1:  # It has a kernel of its own.
        alone = function(logits, labels, mask=mask, weights=weights)
        assert_close(alone, np.sum(factor * losses), dtype)
    expected = np.moveaxis((factor * cotangent)[..., None] * gradient, -1, axis)
    assert_close(d_logits, expected, logits.dtype)


def check_random_cross_entropy(shape, implementation, dtype=jnp.bfloat16, axis=-1, **options):
    labels = random_labels(tuple(np.delete(shape, axis)), options.get("num_classes") or shape[axis])
    check_cross_entropy(
        normal(shape, dtype, deviation=3), labels, implementation, axis=axis, **options
    )


def random_pair(name, shape, dtype, target_dtype=None):
    p, t = normal(shape, np.float64, deviation=2), normal(shape, np.float64, 1)
    p = reference.sigmoid(p / 2) if name == "binary_cross_entropy" else p
    t = reference.sigmoid(t) if name in BINARY_LOSSES else t
    return np.asarray(p).astype(dtype), np.asarray(t).astype(target_dtype or dtype)


def check_pointwise(name, p, t, reduction, implementation, **options):
    dtype = np.float64 if np.float64 in (p.dtype, t.dtype) else np.float32
    cotangent = normal(p.shape, dtype, 9) if reduction == "none" else np.ones((), dtype)
    function = functools.partial(
        getattr(jax_norms, name), reduction=reduction, implementation=implementation, **options
    )
    loss, gradients = value_and_vjp(function, (p, t), cotangent)
    losses, *slopes = reference.pointwise(name, wide(p), wide(t), **options)
    factor = 1 / p.size if reduction == "mean" else 1
    assert_close(loss, losses if reduction == "none" else factor * losses.sum(), dtype)
    for gradient, slope, argument in zip(gradients, slopes, (p, t), strict=True):
        assert_close(gradient, factor * cotangent * slope, argument.dtype)


def check_sparsemax(x, implementation, axis=-1, where=None):
    d_y = normal(x.shape, x.dtype, 9)
    function = functools.partial(
        jax_norms.sparsemax, axis=axis, where=where, implementation=implementation
    )
    y, (d_x,) = value_and_vjp(function, (x,), d_y)
    masked = wide(x) if where is None else np.where(where, wide(x), -np.inf)
    expected = reference.sparsemax(np.moveaxis(masked, axis, -1), np.moveaxis(wide(d_y), axis, -1))
    assert_close(y, np.moveaxis(expected[0], -1, axis), x.dtype, magnitude=1)
    # An entry within rounding of the threshold may fall on either side, and shifts its row's mean.
    same_support = ((np.moveaxis(y, axis, -1) > 0) == (expected[0] > 0)).all(-1)
    assert same_support.mean() > 0.9
    assert_close(np.moveaxis(d_x, axis, -1)[same_support], expected[1][same_support], x.dtype, 4)
