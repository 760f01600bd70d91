"""Whole models, each as a loss on jax_norms and as the same loss on Flax and Optax."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_norms
from benchmarks.ops import OPS, Shape, normal

ACTIVATIONS = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Model:
    inputs: Callable[[], tuple[Any, jax.Array]]  # The parameters and a batch.
    loss: Callable[[str, Any, jax.Array], jax.Array]  # Takes "ours" or "xla" first.


def _labels(shape: Shape, classes: int) -> jax.Array:
    return jax.random.randint(jax.random.key(0), shape, 0, classes)


def _weights() -> Callable[..., jax.Array]:
    seeds = itertools.count()
    return lambda *shape: 0.02 * normal(next(seeds), shape)


def _output_loss(side: str, hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    if side == "ours":
        return jax_norms.linear_cross_entropy(hidden, kernel, labels, implementation="cuda")
    logits = hidden @ kernel.astype(hidden.dtype)
    return OPS["cross_entropy"].xla(logits.reshape(labels.size, -1), labels.ravel())


def _output_layer(tokens: int, width: int, classes: int) -> Model:
    def inputs() -> tuple[Any, jax.Array]:
        kernel = _weights()(width, classes).astype(ACTIVATIONS)
        return (normal(1, (tokens, width), ACTIVATIONS), kernel), _labels((tokens,), classes)

    return Model(inputs, lambda side, pair, labels: _output_loss(side, *pair, labels))


def _llama(layers: int, width: int, mlp: int, heads: int, classes: int, batch: int) -> Model:
    def inputs() -> tuple[Any, jax.Array]:
        weight = _weights()
        shapes = {name: (width, width) for name in ("q", "k", "v", "out")}
        shapes |= {"gate": (width, mlp), "up": (width, mlp), "down": (mlp, width)}
        block = {name: weight(*shape) for name, shape in shapes.items()}
        block |= {name: jnp.ones(width) for name in ("mlp_scale", "next_scale")}
        parameters = {
            "table": weight(classes, width),
            "scale": jnp.ones(width),
            "blocks": [block] * layers,
        }
        return parameters, _labels((batch, 2049), classes)

    def loss(side: str, parameters: Any, text: jax.Array) -> jax.Array:
        add_norm = getattr(OPS["add_rms_norm"], side)
        stream = parameters["table"][text[:, :-1]].astype(ACTIVATIONS)
        x = getattr(OPS["rms_norm"], side)(stream, parameters["scale"])
        for block in parameters["blocks"]:
            w = {name: value.astype(ACTIVATIONS) for name, value in block.items()}
            q, k, v = ((x @ w[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
            x, stream = add_norm(mixed.reshape(x.shape) @ w["out"], stream, block["mlp_scale"])
            update = (jax.nn.silu(x @ w["gate"]) * (x @ w["up"])) @ w["down"]
            x, stream = add_norm(update, stream, block["next_scale"])
        return _output_loss(side, x, parameters["table"].T, text[:, 1:])

    return Model(inputs, loss)


def _residual_blocks(shape: Shape) -> Model:
    channels = shape[-1]
    convolve = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )

    def inputs() -> tuple[Any, jax.Array]:
        layer = jnp.ones(channels), jnp.zeros(channels), _weights()(3, 3, channels, channels)
        return [[layer] * 2] * 4, normal(1, shape, ACTIVATIONS)

    def loss(side: str, blocks: Any, x: jax.Array) -> jax.Array:
        norm = getattr(OPS["group_norm_silu_nhwc"], side)
        for block in blocks:
            update = x
            for scale, bias, kernel in block:
                update = convolve(norm(update, scale, bias), kernel.astype(ACTIVATIONS))
            x += update
        return jnp.mean(jnp.square(x.astype(jnp.float32)))

    return Model(inputs, loss)


MODELS = {
    "output_layer": _output_layer(16384, 2048, 131072),
    "llama_576": _llama(30, 576, 1536, 9, 49152, 8),
    "llama_2048": _llama(16, 2048, 8192, 32, 131072, 4),
    "residual_blocks_512": _residual_blocks((4, 512, 512, 128)),
    "residual_blocks_64": _residual_blocks((32, 64, 64, 320)),
}
