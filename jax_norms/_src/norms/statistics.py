"""The statistics that norms save for their backward pass."""

import jax
import jax.numpy as jnp

from jax_norms._src.core.kernel import Arrays
from jax_norms._src.core.reductions import max_over, mean_over, min_over, repeat_over

STATISTICS = ("rstd", "pivot", "offset")
"""`normalized = ((x - pivot) - offset) * rstd`. RMS norm has only `rstd`.

The mean is `pivot + offset`. They stay apart because, next to a large mean, rounding their sum
would cost more than the spread of the data.
"""


def as_pivot(mean: jax.Array, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A constant near the `mean` of `x`, with the same value wherever it is used.

    Dropping a bit forces a rounding. Otherwise XLA may fuse the mean's last product into one
    subtraction and not into another. The pivot of constant data is exact: if that is huge, an
    error of one ulp would pass for a deviation.
    """
    mean, x = jax.lax.stop_gradient((mean, x))
    info = jnp.finfo(mean.dtype)
    rounded = jax.lax.reduce_precision(mean, info.nexp, info.nmant - 1)
    lowest, highest = min_over(x, axes, initial=info.max), max_over(x, axes, initial=info.min)
    return jnp.where(lowest == highest, highest, rounded)


def center(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, Arrays]:
    """`x` less its mean, and the two parts of that mean."""
    pivot = as_pivot(mean_over(x, axes), x, axes)
    shifted = x - pivot
    offset = mean_over(shifted, axes)
    return shifted - repeat_over(offset, x, axes), {"pivot": pivot, "offset": offset}


def normalize(
    x: jax.Array, axes: tuple[int, ...], epsilon: float, centered: bool = True
) -> tuple[jax.Array, Arrays]:
    """The normalized values and their statistics."""
    x, mean = center(x, axes) if centered else (x, {})
    rstd = jax.lax.rsqrt(mean_over(x * x, axes) + epsilon)
    return x * repeat_over(rstd, x, axes), {"rstd": rstd, **mean}
