"""The stack of pre-norm blocks that GPT-2 and ViT share."""

import jax
from flax import nnx

import jax_norms
from benchmarks.models.common import ACTIVATIONS, Mlp, SelfAttention


def _add_norm(
    norm: nnx.LayerNorm, update: jax.Array | None, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if update is None:
        return norm(x), x
    return jax_norms.add_layer_norm(
        update, x, norm.scale[...], norm.bias[...], epsilon=norm.epsilon
    )


class Block(nnx.Module):
    def __init__(self, width: int, causal: bool, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = (nnx.LayerNorm(width, dtype=ACTIVATIONS, rngs=rngs) for _ in "12")
        self.attention, self.mlp = SelfAttention(width, causal, rngs), Mlp(width, rngs)

    @nnx.jit
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))

    @nnx.jit
    def by_hand(self, update: jax.Array | None, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Its last update is left for the next norm to add."""
        y, x = _add_norm(self.norm1, update, x)
        y, x = _add_norm(self.norm2, self.attention(y), x)
        return self.mlp(y), x


class Transformer(nnx.Module):
    def __init__(self, layers: int, tokens: int, width: int, causal: bool, rngs: nnx.Rngs) -> None:
        self.positions = nnx.Param(0.02 * rngs.normal((tokens, width)))
        self.blocks = nnx.List(Block(width, causal, rngs) for _ in range(layers))
        self.norm = nnx.LayerNorm(width, dtype=ACTIVATIONS, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.positions[...].astype(x.dtype)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def by_hand(self, x: jax.Array) -> jax.Array:
        update, x = None, x + self.positions[...].astype(x.dtype)
        for block in self.blocks:
            update, x = block.by_hand(update, x)
        return _add_norm(self.norm, update, x)[0]
