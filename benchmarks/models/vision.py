"""ViT-B, and DiT-B with adaLN-Zero."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jax_norms
from benchmarks.models.common import (
    ACTIVATIONS,
    Linear,
    Mlp,
    Model,
    SelfAttention,
    after_layer_norm,
    cross_entropy,
    labels,
    with_positions,
)
from benchmarks.models.transformer import Transformer
from benchmarks.ops import normal

PATCH, LATENT_PATCH, CLASSES = 16 * 16 * 3, 2 * 2 * 4, 1000


class Vit(nnx.Module):
    """A vision transformer's layers: the patch embedding, the blocks and the classifier."""

    def __init__(self, layers: int, tokens: int, width: int, rngs: nnx.Rngs) -> None:
        self.embed, self.head = Linear(PATCH, width, rngs=rngs), Linear(width, CLASSES, rngs=rngs)
        self.body = Transformer(layers, tokens, width, False, rngs)


def vit(small: bool = False) -> Model:
    """Returns ViT-B with cross-entropy on the mean of its tokens."""
    size, layers, tokens, width = (2, 2, 8, 64) if small else (128, 12, 196, 768)

    def batch() -> Any:
        return normal(1, (size, tokens, PATCH), ACTIVATIONS), labels((size,), CLASSES)

    def loss(model: Vit, batch: Any, body: Any = Transformer.__call__) -> jax.Array:
        patches, targets = batch
        pooled = body(model.body, model.embed(patches)).mean(1)
        return cross_entropy(model.head(pooled), targets).mean()

    by_hand = functools.partial(loss, body=Transformer.by_hand)
    return Model(functools.partial(Vit, layers, tokens, width), batch, loss, by_hand)


class Modulation(nnx.Module):
    """An adaptive layer norm, whose scale and shift are computed from a condition."""

    def __init__(self, width: int, count: int, rngs: nnx.Rngs) -> None:
        self.linear, self.count = Linear(width, count * width, rngs=rngs), count
        self.norm = nnx.LayerNorm(
            width, use_scale=False, use_bias=False, dtype=ACTIVATIONS, rngs=rngs
        )

    def vectors(self, condition: jax.Array) -> list[jax.Array]:
        """Returns the shifts, scales and gates for `condition`, each `[batch, 1, width]`."""
        return jnp.split(self.linear(jax.nn.silu(condition))[:, None], self.count, -1)

    def __call__(self, x: jax.Array, shift: jax.Array, scale: jax.Array) -> jax.Array:
        return self.norm(x) * (1 + scale) + shift

    def by_hand(
        self, sublayer: Any, pending: Any, x: jax.Array, shift: jax.Array, scale: jax.Array
    ) -> Any:
        """Adds a gated update to `x`, and returns `sublayer` of the sum's norm, and the sum.

        `pending` is the pair `(update, gate)`, or None in the first block. The last norm has no
        `sublayer`.
        """
        if pending is None:
            return sublayer(self(x, shift, scale)), x
        (update, gate), options = pending, {"epsilon": self.norm.epsilon, "scale_offset": 1}
        y, x = jax_norms.add_layer_norm(update, x, scale, shift, update_scale=gate, **options)
        return after_layer_norm(sublayer, y, x, scale, shift, **options) if sublayer else y, x


class DitBlock(nnx.Module):
    """A DiT block, in which the condition scales and shifts each norm and gates each update."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.modulate = Modulation(width, 6, rngs)
        self.attention, self.mlp = SelfAttention(width, False, rngs), Mlp(width, rngs)

    @nnx.jit
    def __call__(self, x: jax.Array, condition: jax.Array) -> jax.Array:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulate.vectors(condition)
        x = x + gate1 * self.attention(self.modulate(x, shift1, scale1))
        return x + gate2 * self.mlp(self.modulate(x, shift2, scale2))

    @nnx.jit
    def by_hand(self, pending: Any, x: jax.Array, condition: jax.Array) -> Any:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulate.vectors(condition)
        update, x = self.modulate.by_hand(self.attention, pending, x, shift1, scale1)
        update, x = self.modulate.by_hand(self.mlp, (update, gate1), x, shift2, scale2)
        return (update, gate2), x


class Dit(nnx.Module):
    """A diffusion transformer, which predicts the noise in patches of a latent image."""

    def __init__(self, layers: int, tokens: int, width: int, rngs: nnx.Rngs) -> None:
        self.embed = Linear(LATENT_PATCH, width, rngs=rngs)
        self.head = Linear(width, LATENT_PATCH, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((tokens, width)))
        self.blocks = nnx.List(DitBlock(width, rngs) for _ in range(layers))
        self.modulate = Modulation(width, 2, rngs)

    def start(self, patches: jax.Array) -> jax.Array:
        """Returns the embedded patches with their positions."""
        return with_positions(self.embed(patches), self.positions[...])

    def __call__(self, patches: jax.Array, condition: jax.Array) -> jax.Array:
        x = self.start(patches)
        for block in self.blocks:
            x = block(x, condition)
        return self.head(self.modulate(x, *self.modulate.vectors(condition)))

    def by_hand(self, patches: jax.Array, condition: jax.Array) -> jax.Array:
        pending, x = None, self.start(patches)
        for block in self.blocks:
            pending, x = block.by_hand(pending, x, condition)
        y, _ = self.modulate.by_hand(None, pending, x, *self.modulate.vectors(condition))
        return self.head(y)


def dit(small: bool = False) -> Model:
    """Returns DiT-B with a squared error on the predicted noise."""
    size, layers, tokens, width = (2, 2, 8, 64) if small else (128, 12, 256, 768)

    def batch() -> Any:
        shapes = (size, tokens, LATENT_PATCH), (size, width), (size, tokens, LATENT_PATCH)
        return [normal(seed, shape, ACTIVATIONS) for seed, shape in enumerate(shapes)]

    def loss(model: Dit, batch: Any, run: Any = Dit.__call__) -> jax.Array:
        *inputs, noise = batch
        return jnp.mean(jnp.square(run(model, *inputs).astype(jnp.float32) - noise))

    by_hand = functools.partial(loss, run=Dit.by_hand)
    return Model(functools.partial(Dit, layers, tokens, width), batch, loss, by_hand)
