"""Checks the arguments that all functions of the output layer have."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import Arguments, ArrayLike
from jax_norms._src.core.kernel import Arrays, Implementation
from jax_norms._src.output_layer.head import Layer, LinearOptions


def checked_layer(
    check: Arguments, layer: Layer, hidden: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None
) -> Arrays:
    hidden, kernel = check.floating(layer.hidden, hidden), check.floating(layer.kernel, kernel)
    if hidden.ndim == 0 or hidden.shape[-1] == 0:
        raise check.wrong_value(layer.hidden, "have a non-empty last axis", f"shape {hidden.shape}")
    if kernel.ndim != 2 or kernel.shape[0] != hidden.shape[-1]:
        need = f"have shape ({hidden.shape[-1]}, classes)"
        raise check.wrong_value(layer.kernel, need, kernel.shape)
    check.reducible(f"the last axis of {layer.kernel}", kernel.shape[1], kernel.shape)
    operands = {layer.hidden: hidden, layer.kernel: kernel}
    if bias is not None:
        operands[layer.bias] = check.floating(layer.bias, bias)
        check.shaped(layer.bias, operands[layer.bias], kernel.shape[1:], "one entry for each class")
    _check_product_is_plain(check, hidden, kernel)
    return operands


def _check_product_is_plain(check: Arguments, hidden: jax.Array, kernel: jax.Array) -> None:
    """Our products are traced at lowering, where a tool that replaces the caller's has no say."""

    def product(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.dot_general(hidden, kernel, (((hidden.ndim - 1,), (0,)), ((), ())))

    types = (jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in (hidden, kernel))
    if [eqn.primitive for eqn in jax.make_jaxpr(product)(*types).eqns] != [jax.lax.dot_general_p]:
        raise RuntimeError(
            f"{check.function}: something replaces jax.lax.dot_general here, as Qwix does to "
            "quantize it, and that cannot reach this function's products. Leave this module out of "
            "its rules, or compute the logits yourself and pass them to a function that takes them."
        )


def checked_linear(
    check: Arguments,
    softmax: Any,
    chunk_size: int | None,
    precision: jax.lax.PrecisionLike,
    implementation: Implementation,
) -> LinearOptions:
    if chunk_size is not None and (chunk_size := check.integer("chunk_size", chunk_size)) < 1:
        raise check.wrong_value("chunk_size", "be positive", chunk_size)
    check.static("precision", precision)
    matrix = jax.ShapeDtypeStruct((1, 1), jnp.float32)
    if precision is None:  # The products are traced at lowering, outside the caller's context.
        precision = jax.default_matmul_precision.value
    else:
        try:
            jax.eval_shape(functools.partial(jnp.matmul, precision=precision), matrix, matrix)
        except (TypeError, ValueError):
            need = "be one that jnp.matmul takes"
            raise check.wrong_value("precision", need, repr(precision)) from None
    return LinearOptions(softmax, chunk_size, precision, check.implementation(implementation))
