"""The stack of pre-norm blocks that GPT-2 and ViT share."""

from typing import Any

import jax
from flax import nnx

import jax_norms
from benchmarks.models.common import (
    ACTIVATIONS,
    Mlp,
    SelfAttention,
    after_layer_norm,
    with_positions,
)


def _by_hand(sublayer: Any, norm: nnx.LayerNorm, update: jax.Array | None, x: jax.Array) -> Any:
    """Returns `sublayer(norm(x + update))` and `x + update`, with the add inside the norm's kernel.

    The first norm has no `update`, and the last has no `sublayer`.
    """
    if update is None:
        return sublayer(norm(x)), x
    parameters = norm.scale[...], norm.bias[...]
    y, x = jax_norms.add_layer_norm(update, x, *parameters, epsilon=norm.epsilon)
    return after_layer_norm(sublayer, y, x, *parameters, epsilon=norm.epsilon) if sublayer else y, x


class Block(nnx.Module):
    """A pre-norm block of self-attention and an MLP."""

    def __init__(self, width: int, causal: bool, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = (nnx.LayerNorm(width, dtype=ACTIVATIONS, rngs=rngs) for _ in "12")
        self.attention, self.mlp = SelfAttention(width, causal, rngs), Mlp(width, rngs)

    @nnx.jit
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))

    @nnx.jit
    def by_hand(self, update: jax.Array | None, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the block's last update and the residual stream, for the next norm to add."""
        return _by_hand(self.mlp, self.norm2, *_by_hand(self.attention, self.norm1, update, x))


class Transformer(nnx.Module):
    """Learned positions, a stack of blocks, and a final layer norm."""

    def __init__(self, layers: int, tokens: int, width: int, causal: bool, rngs: nnx.Rngs) -> None:
        self.positions = nnx.Param(0.02 * rngs.normal((tokens, width)))
        self.blocks = nnx.List(Block(width, causal, rngs) for _ in range(layers))
        self.norm = nnx.LayerNorm(width, dtype=ACTIVATIONS, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = with_positions(x, self.positions[...])
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def by_hand(self, x: jax.Array) -> jax.Array:
        update, x = None, with_positions(x, self.positions[...])
        for block in self.blocks:
            update, x = block.by_hand(update, x)
        return _by_hand(None, self.norm, update, x)[0]
