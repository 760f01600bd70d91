"""What the models share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_norms
from jax_norms._src.core.recomputation import without_saving

ACTIVATIONS = jnp.bfloat16

Linear = functools.partial(nnx.Linear, dtype=ACTIVATIONS)


@dataclasses.dataclass(frozen=True)
class Model:
    """A model with its loss, written in two ways.

    Attributes:
      build: Returns the module.
      batch: Returns a random batch.
      loss: Returns the scalar loss of a module on a batch, in plain JAX.
      by_hand: Returns the same loss through calls of jax_norms.
      scale_offset: What the model adds to its norms' scales, so that they start that far below 1.
    """

    build: Callable[[nnx.Rngs], nnx.Module]
    batch: Callable[[], Any]
    loss: Callable[[Any, Any], jax.Array]
    by_hand: Callable[[Any, Any], jax.Array]
    scale_offset: float = 0.0


def labels(shape: tuple[int, ...], classes: int) -> jax.Array:
    return jax.random.randint(jax.random.key(0), shape, 0, classes)


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)


def with_positions(x: jax.Array, table: jax.Array) -> jax.Array:
    """Returns `x` plus each token's row of a table of learned positions.

    The rows are gathered for each example. If the table is broadcast instead, XLA keeps the batch
    axis last in memory and transposes around every product, which makes the baseline too easy.
    """
    return x + table[jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])].astype(x.dtype)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> jax.Array:
    """Over `[batch, time, heads, width]`, with the heads of the result side by side."""
    device = jax.config.jax_default_device or jax.devices()[0]
    implementation = "cudnn" if device.platform == "gpu" else None
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=implementation)
    return mixed.reshape(*mixed.shape[:2], -1)


class SelfAttention(nnx.Module):
    def __init__(self, width: int, causal: bool, rngs: nnx.Rngs) -> None:
        self.first, self.out = Linear(width, 3 * width, rngs=rngs), Linear(width, width, rngs=rngs)
        self.causal = causal

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.rest(self.first(x))

    def rest(self, qkv: jax.Array) -> jax.Array:
        q, k, v = (a.reshape(*qkv.shape[:2], -1, 64) for a in jnp.split(qkv, 3, -1))
        return self.out(attention(q, k, v, self.causal))


class Mlp(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.first = Linear(width, 4 * width, rngs=rngs)
        self.out = Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.rest(self.first(x))

    def rest(self, wide: jax.Array) -> jax.Array:
        return self.out(jax.nn.gelu(wide))


def after_layer_norm(
    sublayer: Any, y: jax.Array, total: jax.Array, *parameters: jax.Array, **options: Any
) -> jax.Array:
    """`sublayer(y)` by hand. Its gradient computes `y` again from the total, to save memory."""

    def again(sources: Any) -> jax.Array:
        return jax_norms.layer_norm(*sources, **options)

    first = without_saving(
        y, lambda y, linear: linear(y), sublayer.first, again, (total, *parameters)
    )
    return sublayer.rest(first)
