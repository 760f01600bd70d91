"""GPT-2 124M, Qwen3 0.6B and Gemma 3 270M, with the losses of pre- and post-training."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_norms
from benchmarks.models.common import ACTIVATIONS, Linear, Model, attention, cross_entropy, labels
from benchmarks.models.transformer import Transformer
from benchmarks.ops import normal, rotate

SELECTED = 0.4  # The share of tokens that are not masked, in every model but GPT-2.


class Gpt2(nnx.Module):
    """GPT-2's layers. The embedding table is also the output layer."""

    def __init__(self, layers: int, tokens: int, width: int, classes: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(classes, width, dtype=ACTIVATIONS, rngs=rngs)
        self.body = Transformer(layers, tokens, width, True, rngs)


def gpt2(small: bool = False) -> Model:
    """Returns GPT-2 with next-token cross-entropy on every token."""
    batch, *sizes = (2, 2, 8, 64, 99) if small else (16, 12, 1024, 768, 50257)

    def loss(model: Gpt2, text: jax.Array) -> jax.Array:
        logits = model.embed.attend(model.body(model.embed(text[:, :-1])))
        return cross_entropy(logits, text[:, 1:]).mean()

    def by_hand(model: Gpt2, text: jax.Array) -> jax.Array:
        hidden = model.body.by_hand(model.embed(text[:, :-1]))
        return jax_norms.linear_cross_entropy(hidden, model.embed.embedding[...].T, text[:, 1:])

    text = functools.partial(labels, (batch, sizes[1] + 1), sizes[3])
    return Model(functools.partial(Gpt2, *sizes), text, loss, by_hand)


@dataclasses.dataclass(frozen=True)
class Config:
    """The sizes of a Qwen3 or Gemma 3 decoder. `tokens` is the batch's shape."""

    gemma: bool
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp: int
    classes: int
    tokens: tuple[int, int] = (4, 2048)

    def shrunk(self, small: bool) -> "Config":
        """Returns tiny sizes for the tests if `small` is set, and otherwise these sizes."""
        sizes = Config(self.gemma, 2, 32, 2, 1, 16, 48, 99, (2, 8))
        return sizes if small else self


QWEN3 = Config(False, 28, 1024, 16, 8, 128, 3072, 151936)
GEMMA3 = Config(True, 18, 640, 4, 1, 256, 2048, 262144)


class GemmaNorm(nnx.Module):
    """Gemma's RMS norm, which multiplies by `1 + scale`."""

    epsilon = 1e-6

    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.zeros(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + self.epsilon)
        return (wide * (1 + self.scale[...])).astype(x.dtype)


def _norm(config: Config, width: int, rngs: nnx.Rngs) -> Any:
    return GemmaNorm(width) if config.gemma else nnx.RMSNorm(width, dtype=ACTIVATIONS, rngs=rngs)


def _options(norm: Any) -> dict[str, Any]:
    """Returns the keywords with which `jax_norms.rms_norm` computes the layer `norm`."""
    offset = float(isinstance(norm, GemmaNorm))
    return {"scale": norm.scale[...], "epsilon": norm.epsilon, "scale_offset": offset}


def _add_norm(norm: Any, update: jax.Array | None, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the norm of `x + update` and that sum. The first block has no update."""
    return (norm(x), x) if update is None else jax_norms.add_rms_norm(update, x, **_options(norm))


class Block(nnx.Module):
    """A decoder block with QK norm and rotary embeddings. Gemma's also normalizes its updates."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        linear, width = functools.partial(Linear, use_bias=False, rngs=rngs), config.width
        self.config = config
        self.norm1, self.norm2 = (_norm(config, width, rngs) for _ in "12")
        self.q_norm, self.k_norm = (_norm(config, config.head_width, rngs) for _ in "qk")
        self.post1, self.post2 = (GemmaNorm(width) if config.gemma else None for _ in "12")
        self.q = linear(width, config.heads * config.head_width)
        self.k, self.v = (linear(width, config.kv_heads * config.head_width) for _ in "kv")
        self.out = linear(config.heads * config.head_width, width)
        self.gate, self.up = (linear(width, config.mlp) for _ in "gu")
        self.down = linear(config.mlp, width)

    def heads(self, x: jax.Array) -> list[jax.Array]:
        """Returns the queries, keys and values, each `[batch, time, heads, width]`."""
        shape = (*x.shape[:2], -1, self.config.head_width)
        return [projection(x).reshape(shape) for projection in (self.q, self.k, self.v)]

    def mlp(self, x: jax.Array) -> jax.Array:
        activation = jax.nn.gelu if self.config.gemma else jax.nn.silu
        return self.down(activation(self.gate(x)) * self.up(x))

    @nnx.jit
    def __call__(self, x: jax.Array, rotary: Any) -> jax.Array:
        q, k, v = self.heads(self.norm1(x))
        q, k = rotate(self.q_norm(q), *rotary), rotate(self.k_norm(k), *rotary)
        update = self.out(attention(q, k, v, causal=True))
        x = x + (self.post1(update) if self.post1 else update)
        update = self.mlp(self.norm2(x))
        return x + (self.post2(update) if self.post2 else update)

    @nnx.jit
    def by_hand(self, update: jax.Array | None, x: jax.Array, rotary: Any) -> Any:
        """Returns the block's last update and the residual stream, for the next norm to add."""

        def post(norm: Any, update: jax.Array) -> jax.Array:
            return jax_norms.rms_norm(update, **_options(norm)) if norm else update

        y, x = _add_norm(self.norm1, update, x)
        q, k, v = self.heads(y)
        q = jax_norms.rms_norm(q, rotary=rotary, **_options(self.q_norm))
        k = jax_norms.rms_norm(k, rotary=rotary, **_options(self.k_norm))
        y, x = _add_norm(self.norm2, post(self.post1, self.out(attention(q, k, v, causal=True))), x)
        return post(self.post2, self.mlp(y)), x


class Decoder(nnx.Module):
    """A Qwen3 or Gemma 3 language model, which returns float32 logits."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = nnx.Embed(config.classes, config.width, dtype=ACTIVATIONS, rngs=rngs)
        self.blocks = nnx.List(Block(config, rngs) for _ in range(config.layers))
        self.norm = _norm(config, config.width, rngs)

    def start(self, tokens: jax.Array) -> tuple[jax.Array, Any]:
        """Returns the embedded tokens and the rotary tables."""
        half = self.config.head_width // 2
        angles = jnp.arange(tokens.shape[1])[None, :, None, None] / 1e6 ** (jnp.arange(half) / half)
        x = self.embed(tokens)
        rotary = jnp.cos(angles), jnp.sin(angles)
        return x * self.config.width**0.5 if self.config.gemma else x, rotary

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, rotary = self.start(tokens)
        for block in self.blocks:
            x = block(x, rotary)
        return self.embed.attend(self.norm(x)).astype(jnp.float32)

    def by_hand(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the last hidden states and the kernel of the output layer."""
        (x, rotary), update = self.start(tokens), None
        for block in self.blocks:
            update, x = block.by_hand(update, x, rotary)
        return _add_norm(self.norm, update, x)[0], self.embed.embedding[...].T


def _text(config: Config) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns random input tokens, their targets, and a mask of the tokens that have a loss."""
    batch, length = config.tokens
    text = labels((batch, length + 1), config.classes)
    mask = jax.random.bernoulli(jax.random.key(1), SELECTED, config.tokens)
    return text[:, :-1], text[:, 1:], mask


def _masked_mean(losses: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.sum(losses * mask) / jnp.sum(mask)


def _fine_tuning(config: Config, small: bool = False) -> Model:
    """Returns a decoder with cross-entropy on the tokens that are not masked."""

    def loss(model: Decoder, batch: Any) -> jax.Array:
        tokens, targets, mask = batch
        return _masked_mean(cross_entropy(model(tokens), targets), mask)

    def by_hand(model: Decoder, batch: Any) -> jax.Array:
        tokens, targets, mask = batch
        return jax_norms.linear_cross_entropy(*model.by_hand(tokens), targets, mask=mask)

    config = config.shrunk(small)
    build, batch = functools.partial(Decoder, config), functools.partial(_text, config)
    return Model(build, batch, loss, by_hand, scale_offset=float(config.gemma))


qwen3, gemma3 = (functools.partial(_fine_tuning, config) for config in (QWEN3, GEMMA3))


def policy_loss(
    log_prob: jax.Array, entropy: jax.Array, old: jax.Array, advantage: jax.Array
) -> jax.Array:
    """Returns each token's clipped policy loss, as in PPO and GRPO, with an entropy bonus."""
    ratio = jnp.exp(log_prob - old)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage) - 0.01 * entropy


def qwen3_grpo(small: bool = False) -> Model:
    """Returns Qwen3 with the policy loss on the tokens that are not masked."""
    config, temperature = QWEN3.shrunk(small), 0.8

    def batch() -> Any:
        old_log_probs = normal(2, config.tokens) - jnp.log(config.classes)
        return *_text(config), old_log_probs, normal(3, config.tokens)

    def loss(model: Decoder, batch: Any) -> jax.Array:
        tokens, targets, mask, *per_token = batch
        log_p = jax.nn.log_softmax(model(tokens) / temperature)
        log_prob = jnp.take_along_axis(log_p, targets[..., None], -1)[..., 0]
        entropy = -jnp.sum(jnp.exp(log_p) * log_p, -1)
        return _masked_mean(policy_loss(log_prob, entropy, *per_token), mask)

    def by_hand(model: Decoder, batch: Any) -> jax.Array:
        tokens, targets, mask, *per_token = batch
        return jax_norms.linear_token_loss(
            lambda token, *others: policy_loss(token.log_prob, token.entropy, *others),
            *model.by_hand(tokens),
            targets,
            *per_token,
            mask=mask,
            temperature=temperature,
        )[0]

    return Model(functools.partial(Decoder, config), batch, loss, by_hand)


def gemma3_distilled(small: bool = False) -> Model:
    """Returns Gemma 3 with a KL divergence from a teacher, given by its last hidden states."""
    config, temperature, width = GEMMA3.shrunk(small), 2.0, 24 if small else 1152

    def batch() -> Any:
        tokens, _, mask = _text(config)
        table = (normal(3, (config.classes, width)) * width**-0.5).astype(ACTIVATIONS)
        return tokens, mask, normal(2, (*config.tokens, width), ACTIVATIONS), table

    def loss(model: Decoder, batch: Any) -> jax.Array:
        tokens, mask, hidden, table = batch
        pair = model(tokens), (hidden @ table.T).astype(jnp.float32)
        log_p, log_q = (jax.nn.log_softmax(logits / temperature) for logits in pair)
        return _masked_mean(optax.losses.kl_divergence_with_log_targets(log_p, log_q), mask)

    def by_hand(model: Decoder, batch: Any) -> jax.Array:
        tokens, mask, hidden, table = batch
        options = {"mask": mask, "temperature": temperature}
        return jax_norms.linear_distillation_loss(
            *model.by_hand(tokens), hidden, table.T, **options
        )

    return Model(functools.partial(Decoder, config), batch, loss, by_hand, scale_offset=1.0)
