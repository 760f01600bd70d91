"""The output layer on one device: XLA's products around a head's kernels, a chunk at a time."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core.arguments import compute_dtype
from jax_norms._src.core.frame import ROWS
from jax_norms._src.core.kernel import Arrays, Types
from jax_norms._src.core.primitive import without_dead_code
from jax_norms._src.core.sharding import with_last_size
from jax_norms._src.losses.class_shard import ClassShard
from jax_norms._src.losses.softmax import narrowed, only_where
from jax_norms._src.output_layer.chunks import Chunks, round_up
from jax_norms._src.output_layer.head import Head, Layer, LinearOptions

# An odd vocabulary halves the speed of the products, so a large one is padded.
_ALIGNED, _PADDED, _MANY_CLASSES = 64, 128, 1024

# Each chunk reads and writes the float32 gradient of the kernel, so chunks should be large. With
# the kernels' copies they stay within the first of these, unless that leaves less than the second.
_ALL_BYTES, _FEWEST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 1900 << 20, 512 << 20, 1400 << 20
_FEWEST_TOKENS = 256

_EXAMPLES = "jax_norms_examples"


def _padded(classes: int) -> int:
    is_slow = classes % _ALIGNED and classes >= _MANY_CLASSES
    return round_up(classes, _PADDED) if is_slow else classes


def chunks_of(head: Head, options: LinearOptions, operands: Mapping[str, Any]) -> Chunks:
    """The layers' operands, or their types, are matrices."""
    token_bytes = copied_bytes = work = 0
    for layer in head.layers:
        hidden, kernel = operands[layer.hidden], operands[layer.kernel]
        width, classes = kernel.shape[0], _padded(kernel.shape[1])
        token_bytes += classes * hidden.dtype.itemsize
        work += width * classes
        if kernel.dtype != hidden.dtype or classes > kernel.shape[1] or options.softmax.padded:
            copied_bytes += width * classes * hidden.dtype.itemsize
    room = min(max(_ALL_BYTES - copied_bytes, _FEWEST_CHUNK_BYTES), _MOST_CHUNK_BYTES)
    fitting = max(room // token_bytes // _FEWEST_TOKENS, 1) * _FEWEST_TOKENS
    return Chunks(operands["hidden"].shape[0], options.chunk_size or fitting, work)


def launch(head: Head, options: LinearOptions, operands: Arrays, types: Types) -> Arrays:
    first = {name: x[0] for name, x in operands.items()}
    if len(operands["hidden"]) == 1:
        results = _run(head, options, types, None, first)
        results = {name: x[None] for name, x in results.items()}
    else:
        # The kernel for tensor cores would take the examples one at a time.
        options = dataclasses.replace(options, device=None)
        run = functools.partial(_run, head, options, types, _EXAMPLES)
        axes = {name: 0 if len(x) > 1 else None for name, x in operands.items()}
        mapped = first | {name: x for name, x in operands.items() if len(x) > 1}
        results = jax.vmap(run, [axes], axis_name=_EXAMPLES)(mapped)
    return {name: results[name].astype(t.dtype).reshape(t.shape) for name, t in types.items()}


def _active(head: Head, tokens: Arrays, wanted: Collection[str]) -> jax.Array | None:
    """The tokens that any wanted result depends on, or None for all."""
    active = tokens.get("selected")
    if "weightless" in tokens and "loss" not in wanted:
        active = narrowed(active, ~tokens["weightless"])
    if not {*head.outputs, "weighted_loss"}.intersection(wanted):
        cotangents = [tokens[name] for name in head.cotangents if name in tokens]
        moves = [(x != 0).reshape(len(x), -1).any(1) for x in cotangents]
        active = narrowed(active, functools.reduce(jnp.logical_or, moves))
    return active


def _run(
    head: Head,
    options: LinearOptions,
    wanted: Collection[str],
    examples: str | None,
    operands: Arrays,
) -> Arrays:
    tokens = {name: x for name, x in operands.items() if ROWS in head.dims[name]}
    width = operands["kernel"].shape[1]
    padded_width = _padded(width)
    softmax = dataclasses.replace(
        options.softmax,
        padded=options.softmax.padded or padded_width > width,
        overwrites_logits=not options.repeats_product,
    )
    shard = ClassShard(head.chunk_frame, softmax, options.implementation, options.class_axes, width)

    shared = {name: x for name, x in operands.items() if name not in tokens}
    for layer in head.layers:
        for name in layer.parameters_in(shared):
            values = shared[name].astype(tokens[layer.hidden].dtype)
            if options.softmax.padded:  # Or a NaN there would meet a zero in a later product.
                column = jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
                values = jnp.where(column < shard.count, values, 0)
            shared[name] = with_last_size(values, padded_width)

    step = functools.partial(_step, head, options, shard, wanted, shared)
    if options.repeats_product:
        per_token, sums = without_dead_code(step, tokens)
        results = per_token | sums
    else:
        chunks = chunks_of(head, options, operands)
        if chunks.is_large:  # Or XLA casts a tied table for the loop, and again for a chunk apart.
            shared.update({name: jax.lax.optimization_barrier(x) for name, x in shared.items()})
        active = _active(head, tokens, wanted)
        results = chunks.run(functools.partial(without_dead_code, step), tokens, active, examples)
    for layer in head.layers:
        for name in layer.parameters_in(results, "d_"):
            results[name] = results[name][..., :width]
    return results


def _step(
    head: Head,
    options: LinearOptions,
    shard: ClassShard,
    wanted: Collection[str],
    shared: Arrays,
    chunk: Arrays,
) -> tuple[Arrays, Arrays]:
    operands = shared | chunk
    needed = {"loss" if name == "weighted_loss" else name for name in wanted}
    for layer in head.layers:
        # An excluded row's zero gradient would still carry a NaN in it into that of the kernel.
        selected = chunk["selected"][:, None] if "selected" in chunk else None
        operands[layer.hidden] = only_where(selected, chunk[layer.hidden])
        if gradients := needed & {f"d_{name}" for name in layer.operands}:
            needed = needed - gradients | {f"d_{layer.logits}"}

    results = None
    if head.on_tensor_cores and options.device and not options.repeats_product:
        results = head.on_tensor_cores(options, shard, operands, needed)
    if results is None:
        of_layers = {name for layer in head.layers for name in layer.operands}
        given = {name: x for name, x in operands.items() if name not in of_layers}
        given |= {layer.logits: _logits(options, layer, operands) for layer in head.layers}
        results = head.on_chunk(shard, head.expand(shard.frame, given), sorted(needed))
        results = head.squeeze(shard.frame, results)

    if "weighted_loss" in wanted:
        results["weighted_loss"] = chunk["d_loss"] * results["loss"]
    for layer in head.layers:
        if f"d_{layer.logits}" in needed:
            results |= _layer_gradients(options, layer, operands, results)
    per_token = {name: results[name] for name in wanted if ROWS in head.dims[name]}
    return per_token, {name: results[name] for name in wanted if name not in per_token}


def _logits(options: LinearOptions, layer: Layer, operands: Arrays) -> jax.Array:
    logits = jnp.matmul(operands[layer.hidden], operands[layer.kernel], precision=options.precision)
    return logits + operands[layer.bias][None] if layer.bias in operands else logits


def _layer_gradients(
    options: LinearOptions, layer: Layer, operands: Arrays, results: Arrays
) -> Arrays:
    """With a `row_factor`, the logits' gradient is that times `d_logits`."""
    hidden, kernel = operands[layer.hidden], operands[layer.kernel]
    d_logits, compute = results[f"d_{layer.logits}"], compute_dtype(hidden.dtype)
    product = functools.partial(jnp.matmul, precision=options.precision)
    wide_product = functools.partial(product, preferred_element_type=compute)
    if (factor := results.get("row_factor")) is None:
        d_hidden = product(d_logits, kernel.T)
    else:
        d_hidden = (factor[:, None] * wide_product(d_logits, kernel.T)).astype(hidden.dtype)
        hidden = (factor[:, None] * hidden.astype(compute)).astype(hidden.dtype)
    return {
        f"d_{layer.hidden}": d_hidden,
        f"d_{layer.kernel}": wide_product(hidden.T, d_logits),
        f"d_{layer.bias}": d_logits.sum(0, compute),
    }
