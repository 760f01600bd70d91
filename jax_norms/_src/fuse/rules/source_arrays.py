"""Computes the arrays that a source of logits describes: stored logits, or a layer's operands."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.sharding import with_whole_axis
from jax_norms._src.fuse.algebra.values import Read, evaluate_leaves
from jax_norms._src.fuse.patterns.losses.last_rounding import find_last_rounding
from jax_norms._src.fuse.patterns.losses.logits_source import LogitsSource
from jax_norms._src.fuse.patterns.losses.source_search import rounds_when_scaled
from jax_norms._src.output_layer.arguments import EXACT_FOR_BFLOAT16, FoundKernel
from jax_norms._src.output_layer.path import ALIGNED_COLUMNS


def precision_of(source: LogitsSource) -> Any:
    """Returns the `precision` with which a `linear_*` function is as exact as the user's code."""
    # None would stand for the default that is in force now.
    precision = source.base.params["precision"] or (jax.lax.Precision.DEFAULT,) * 2
    is_plain = isinstance(precision, tuple) or precision in EXACT_FOR_BFLOAT16
    # This changes no bfloat16 product, but keeps a float32 bias's gradient in float32.
    return jax.lax.Precision.HIGHEST if is_plain and source.has_float32_bias_gradient else precision


def _moved(array: jax.Array, source: LogitsSource, read: Read) -> jax.Array:
    """Returns the hidden states or the logits of a source's base, after its moves."""
    for move in reversed(source.moves):
        array = move(array, read)
    return array


def stored_logits(source: LogitsSource, read: Read) -> jax.Array:
    """Returns the logits that a kernel reads. Slicing `hidden` spares two passes over them."""
    if not source.moves or not source.is_plain_product:
        return _moved(read(source.base), source, read)
    (of_hidden, of_kernel), batch = source.base.params["dimension_numbers"]
    hidden, kernel = map(read, source.base.inputs)
    hidden = _moved(jnp.moveaxis(hidden, of_hidden[0], -1), source, read)
    numbers = ((hidden.ndim - 1,), of_kernel), batch
    return source.base.apply(hidden, kernel, dimension_numbers=numbers)


def layer_arrays(source: LogitsSource, read: Read) -> dict[str, Any]:
    """Returns `hidden`, `kernel` and any `bias` of an output layer.

    A sum of products is one product of their operands, joined along the summed axis.
    """
    hidden = [_hidden(term, source, read) for term in source.terms]
    kernels = [term.kernel for term in source.terms]
    kernel, *updates = (read(x).T if is_transposed else read(x) for x, is_transposed in kernels)
    joined, update = hidden[0], None
    if updates:
        zeros = -sum(map(len, updates)) % ALIGNED_COLUMNS
        dtype = compute_dtype(source.product_dtype)
        update = _joined([x.astype(dtype) for x in updates], 0, zeros)
        joined = _joined(hidden, hidden[0].ndim - 1, zeros)
    layer: dict[str, Any] = {
        "hidden": joined,
        "kernel": FoundKernel(kernel, update, source.kernel[1]),
    }
    if source.bias:
        (node,) = source.bias.leaf_nodes()
        bias = evaluate_leaves(source.bias, read, (node.size,), compute_dtype(source.product_dtype))
        layer["bias"] = bias.astype(source.logits_dtype)
    return layer


def times_column(hidden: jax.Array, column: Any) -> jax.Array:
    """Returns the product of hidden states with a column, which is in parts if its kernel is."""
    parts = [x.astype(hidden.dtype) for x in jax.tree.leaves(column)]
    return jnp.sum(hidden * (_joined(parts, 0, 0) if parts[1:] else parts[0]), -1)


def _hidden(term: LogitsSource, layer: LogitsSource, read: Read) -> jax.Array:
    """Returns a term's hidden states after its moves, and times its share of the layer's gain."""
    (node, axis), dtype = term.hidden, layer.product_dtype
    rounding = rounds_when_scaled(term, layer) and find_last_rounding(node)
    hidden = rounding.unrounded(read) if rounding else read(node).astype(dtype)
    hidden = _moved(jnp.moveaxis(hidden, axis, term.class_axis), term, read)
    return (hidden if term.gain == layer.gain else hidden * (term.gain / layer.gain)).astype(dtype)


def _joined(arrays: list[jax.Array], axis: int, zeros: int) -> jax.Array:
    """Returns the arrays and then some zeros along `axis`, sharded as the first array is."""
    sharding = jax.typeof(arrays[0]).sharding
    if sharding.mesh.explicit_axes:
        arrays = jax.reshard(arrays, with_whole_axis(sharding, axis))
    joined = jnp.concatenate(arrays, axis)
    return jnp.pad(joined, [(0, zeros * (a == axis)) for a in range(joined.ndim)])
