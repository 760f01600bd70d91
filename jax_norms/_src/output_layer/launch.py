"""Runs the output layer on one device, one chunk of tokens at a time.

This module chooses the path that the chunks take, prepares the layers for it, and runs the loop.
"""

import dataclasses
import functools
import operator
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_norms._src.core.frame import ROWS
from jax_norms._src.core.kernel import Arrays, Types
from jax_norms._src.core.primitive import without_dead_code
from jax_norms._src.core.sharding import with_last_size
from jax_norms._src.losses.class_shard import ClassShard
from jax_norms._src.losses.softmax import CLASSES, intersect_masks, only_where
from jax_norms._src.output_layer import tensor_cores
from jax_norms._src.output_layer.chunks import Step
from jax_norms._src.output_layer.head import SAVED, Head, LinearOptions
from jax_norms._src.output_layer.path import ALIGNED_COLUMNS, Path
from jax_norms._src.output_layer.saving import Saving
from jax_norms._src.output_layer.sizes import chunks_of, padded_classes
from jax_norms._src.output_layer.stored_logits import StoredLogits

_EXAMPLES = "jax_norms_examples"


def launch(head: Head, options: LinearOptions, operands: Arrays, types: Types) -> Arrays:
    """Returns the results that have a type in `types`. Each array's first axis holds segments."""
    first = {name: x[0] for name, x in operands.items()}
    if len(operands["hidden"]) == 1:
        results = _run(head, options, types, None, first)
        results = {name: x[None] for name, x in results.items()}
    else:
        # The tensor-core kernel takes no segments, and is not chosen without a device. But it may
        # have run the forward pass on all their tokens, without rounding the logits.
        columns, segments = padded_classes(first["kernel"].shape[1]), len(operands["hidden"])
        if head.saved and tensor_cores.can_run(head, options, first, columns, segments):
            options = dataclasses.replace(options, wide_product=True)
        options = dataclasses.replace(options, device=None)
        run = functools.partial(_run, head, options, types, _EXAMPLES)
        axes = {name: 0 if len(x) > 1 else None for name, x in operands.items()}
        mapped = first | {name: x for name, x in operands.items() if axes[name] == 0}
        results = jax.vmap(run, [axes], axis_name=_EXAMPLES)(mapped)
    # Whatever the path did not save is 0, and a tag of 0 matches no arrangement.
    results = {n: jnp.zeros(t.shape, t.dtype) for n, t in types.items() if n in SAVED} | results
    return {name: results[name].astype(t.dtype).reshape(t.shape) for name, t in types.items()}


def _active(head: Head, tokens: Arrays, wanted: Collection[str]) -> jax.Array | None:
    """Returns a mask of the tokens that a wanted result depends on, or None if all matter."""
    active = tokens.get("selected")
    if "weightless" in tokens and "loss" not in wanted:
        active = intersect_masks(active, ~tokens["weightless"])
    if not {*head.outputs, "weighted_loss"}.intersection(wanted):
        cotangents = [tokens[name] for name in head.cotangents if name in tokens]
        nonzero = [(x != 0).reshape(len(x), -1).any(1) for x in cotangents]
        if nonzero:
            active = intersect_masks(active, functools.reduce(jnp.logical_or, nonzero))
    return active


def _path_for(head: Head, options: LinearOptions, operands: Arrays, columns: int) -> Path:
    """Returns the path for these operands, whose products compute `columns` columns."""
    classes = operands["kernel"].shape[1]
    softmax = dataclasses.replace(
        options.softmax,
        padded=options.softmax.padded or columns > classes,
        overwrites_logits=not options.repeats_product,
    )
    shard = ClassShard(
        head.chunk_frame, softmax, options.implementation, options.class_axes, classes
    )
    on_tensor_cores = tensor_cores.can_run(head, options, operands, columns)
    kind = tensor_cores.TensorCores if on_tensor_cores else StoredLogits
    return kind(head, options, shard, len(operands["hidden"]), len(operands.get("update", ())))


def _parameters(path: Path, operands: Arrays, columns: int) -> Arrays:
    """Returns the operands that all tokens share, with the layers' arrays cast and padded."""
    shared = {name: x for name, x in operands.items() if ROWS not in path.head.dims[name]}
    for layer in path.head.layers:
        dtype = operands[layer.hidden].dtype
        rows = [
            shared[name].astype(dtype) for name in (layer.kernel, layer.update) if name in shared
        ]
        shared[layer.kernel] = jnp.concatenate(rows)
        for name in layer.parameters_in(shared):
            values = shared[name]
            if path.options.softmax.padded:  # A NaN there would reach the backward products.
                column = jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
                values = jnp.where(column < path.shard.count, values, 0)
            shared[name] = with_last_size(values, columns)
    return path.prepare(shared)


def _as_stored(options: LinearOptions, arrays: Arrays) -> Arrays:
    """Transposes the kernels that are stored transposed, and their gradients. It undoes itself.

    XLA folds a transpose into a product, but not across the boundary of a loop or a branch.
    """
    names = {prefix + name for name in options.transposed for prefix in ("", "d_")}
    return {name: x.T if name in names else x for name, x in arrays.items()}


def _run(
    head: Head, options: LinearOptions, types: Types, examples: str | None, operands: Arrays
) -> Arrays:
    """Returns the wanted results for one segment. `examples` names a `vmap` around this call."""
    classes, wanted = operands["kernel"].shape[1], [name for name in types if name not in SAVED]
    saved = {name: x for name, x in operands.items() if name in SAVED}
    operands = {name: x for name, x in operands.items() if name not in SAVED}
    saves = bool(saved) or len(wanted) < len(types)
    columns = padded_classes(classes, saves)
    path = _path_for(head, options, operands, columns)
    saves = saves and columns == classes and path.can_save(operands)

    has_gradient = any(name in wanted for name in head.gradients)
    bytes_per_logit = functools.partial(path.bytes_per_logit, operands, has_gradient)
    chunks = chunks_of(head, options, operands, bytes_per_logit, "d_kernel" in wanted)
    shared = _parameters(path, operands, columns)
    tokens = {name: x for name, x in operands.items() if ROWS in head.dims[name]}
    if "teacher" in tokens:
        tokens["teacher"] = with_last_size(tokens["teacher"], columns)
        # A chunk would copy its rows of the teacher. The kernel can find them in place.
        is_plain = not (examples or options.class_axes or "d_teacher" in wanted)
        if is_plain and columns == classes and classes % ALIGNED_COLUMNS == 0:
            shared["teacher"] = tokens.pop("teacher")
            tokens["teacher_rows"] = jnp.arange(chunks.tokens, dtype=jnp.int32)
    shared = _as_stored(options, shared)
    if chunks.is_large and not options.repeats_product:
        # XLA would cast a tied table once for the loop and once outside it.
        shared = {name: jax.lax.optimization_barrier(x) for name, x in shared.items()}

    def step(is_only_chunk: bool, also_wanted: Collection[str] = ()) -> Step:
        is_narrow = is_only_chunk and operands["kernel"].dtype == operands["hidden"].dtype
        own_path = dataclasses.replace(path, narrow_gradient=is_narrow)
        whole = functools.partial(_step, own_path, [*wanted, *also_wanted], shared)
        return functools.partial(without_dead_code, whole)

    active, usual_step = _active(head, tokens, wanted), step(chunks.number == 1)
    description = f"{type(path).__name__} {classes}"
    saving = Saving(chunks, options.saved_dtype, tokens.get("selected"), description, examples)
    if saves and saved:
        assert active is not None
        results = saving.backward(step(True), usual_step, tokens, saved, active)
    elif saves:
        results = saving.forward(step(True, SAVED), tokens)
    elif options.repeats_product:
        results = operator.or_(*usual_step(tokens))
    else:
        results = chunks.run(usual_step, tokens, active, examples)
    results = path.finish(_as_stored(options, results), wanted)
    per_class = (name for name in wanted if name in head.gradients and CLASSES in head.dims[name])
    return results | {name: results[name][..., :classes] for name in per_class}


def _step(
    path: Path, wanted: Collection[str], shared: Arrays, chunk: Arrays
) -> tuple[Arrays, Arrays]:
    """Returns a chunk's results for each of its tokens, and its terms of the sums over tokens."""
    operands = _as_stored(path.options, shared) | chunk
    for layer in path.head.layers:
        # A NaN in an excluded row would reach the kernel's gradient, even multiplied by 0.
        selected = chunk["selected"][:, None] if "selected" in chunk else None
        operands[layer.hidden] = only_where(selected, chunk[layer.hidden])
    needed = {"loss" if name == "weighted_loss" else name for name in wanted}
    results = path.run(operands, needed)
    if "weighted_loss" in wanted:
        results["weighted_loss"] = chunk["d_loss"] * results["loss"]
    # The saved logits come whole from the only chunk, so they count as its term.
    per_token = {n for n, dims in path.head.dims.items() if ROWS in dims} - {"saved_logits"}
    terms = _as_stored(path.options, {n: x for n, x in results.items() if n not in per_token})
    return {name: results[name] for name in wanted if name in per_token & results.keys()}, terms
