"""Each op as jax_norms computes it and as Flax, Optax or jax.nn does, with its inputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jax_norms

Shape = tuple[int, ...]
Inputs = tuple[tuple[jax.Array, ...], dict[str, jax.Array]]
"""The arguments that get gradients, and keywords that do not."""

EPSILON = 1e-5


@dataclasses.dataclass(frozen=True)
class BenchmarkOp:
    ours: Callable[..., Any]
    xla: Callable[..., Any]
    inputs: Callable[[Shape, str], Inputs]
    passes: tuple[float, float] = (2, 5)  # Over the large array: forward, and with backward.
    scalar: bool = False


def normal(seed: int, shape: Shape, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(dtype)


def _kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return functools.partial(function, implementation="cuda", **options)


def _norm_inputs(parameters: int, axis: int = -1) -> Callable[[Shape, str], Inputs]:
    def inputs(shape: Shape, dtype: str) -> Inputs:
        vectors = (normal(1 + i, (shape[axis],)) for i in range(parameters))
        return (normal(0, shape, dtype), *vectors), {}

    return inputs


def _flax_norm(layer: Any, **options: Any) -> Callable[..., jax.Array]:
    def apply(x: jax.Array, *parameters: jax.Array) -> jax.Array:
        variables = {"params": dict(zip(("scale", "bias"), parameters, strict=False))}
        return layer(epsilon=EPSILON, dtype=x.dtype, **options).apply(variables, x)

    return apply


def _class_inputs(shape: Shape, dtype: str) -> Inputs:
    labels = jax.random.randint(jax.random.key(1), shape[:1] + shape[2:], 0, shape[1])
    return (normal(0, shape, dtype),), {"labels": labels}


def _masked_inputs(shape: Shape, dtype: str) -> Inputs:
    logits, keywords = _class_inputs(shape, dtype)
    half = jax.random.permutation(jax.random.key(2), jnp.arange(shape[0]) % 2 == 0)
    return logits, keywords | {"mask": half}


def _optax_cross_entropy(
    logits: jax.Array, labels: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    wide = logits.astype(jnp.float32)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(wide, labels, 1), where=mask)


OPS = {
    "rms_norm": BenchmarkOp(_kernel(jax_norms.rms_norm), _flax_norm(nn.RMSNorm), _norm_inputs(1)),
    "layer_norm": BenchmarkOp(
        _kernel(jax_norms.layer_norm), _flax_norm(nn.LayerNorm), _norm_inputs(2)
    ),
    "cross_entropy": BenchmarkOp(
        _kernel(jax_norms.cross_entropy, axis=1), _optax_cross_entropy, _class_inputs, (1, 2), True
    ),
    "masked_cross_entropy": BenchmarkOp(
        _kernel(jax_norms.masked_cross_entropy),
        _optax_cross_entropy,
        _masked_inputs,
        (0.5, 1.5),
        True,
    ),
}
