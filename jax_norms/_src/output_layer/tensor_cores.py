"""Cross-entropy from the kernel that computes the logits' product together with its softmax.

The kernel stores each row's exponentials, measured from an offset of its own. They are the logits'
gradient but for one factor a row and the label's entry, so the other two products take them as they
are, and the factors go onto their small operand or result.
"""

import functools
import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jax_norms._src.core import extension, plans
from jax_norms._src.core.frame import ROWS, SEGMENTS, Frame
from jax_norms._src.core.kernel import Arrays, Kernel, Types
from jax_norms._src.core.primitive import bind
from jax_norms._src.losses.class_shard import ClassShard
from jax_norms._src.losses.cross_entropy_rows import STATISTICS, gradient_from
from jax_norms._src.losses.cross_entropy_shards import whole_rows
from jax_norms._src.losses.softmax import CLASSES, columns, finite_peak, in_range, only_where
from jax_norms._src.output_layer.head import PER_TOKEN, STUDENT, WIDTH, LinearOptions
from jax_norms._src.output_layer.reference import logits_in_frame

_FRAME = Frame((ROWS, WIDTH, CLASSES))
_PER_ROW = (*STATISTICS, "offset")
# A precision that names an algorithm is left to XLA. No other changes a bfloat16 product.
_PRECISIONS = (None, *jax.lax.Precision, "default", "high", "highest", "bfloat16", "float32")
# The label's entry is divided by its row's factor, which a z-loss or a far higher peak on another
# device can bring to 0. Times this, even the largest exponential is nothing.
_LEAST_FACTOR = 2.0**-80


def _offset_gap() -> float:
    assert extension.native is not None
    return extension.native.offset_bits * math.log(2)


def _reference(frame: Frame, temperature: float, **operands: jax.Array) -> Arrays:
    """See LinearSoftmax in cuda/ops/linear_softmax. Any offset near the peak would do."""
    wide = {name: operands[name].astype(jnp.float32) for name in ("hidden", "kernel")}
    logits, axes = logits_in_frame(frame, STUDENT, wide, "highest"), frame.axes(CLASSES)
    if "class_count" in operands:
        logits = jnp.where(columns(frame, logits) < operands["class_count"], logits, -jnp.inf)
    is_label, peak = columns(frame, logits) == operands["labels"], finite_peak(frame, logits)
    gaps = (peak - jnp.where(is_label, -jnp.inf, logits)) / temperature
    spoiled = ~jnp.all(logits < jnp.inf, axes, keepdims=True)
    return {
        "peak": peak,
        "others": jnp.where(spoiled, jnp.nan, jnp.exp(-gaps).sum(axes, keepdims=True)),
        "picked": jnp.max(jnp.where(is_label, logits, -jnp.inf), axes, keepdims=True),
        "exponentials": jnp.where(spoiled, 0, jnp.exp(-gaps - _offset_gap())).astype(jnp.bfloat16),
        "offset": jnp.where(spoiled, jnp.nan, peak),
    }


def _call(temperature: float, stores: bool, operands: Arrays) -> Arrays:
    assert extension.native is not None
    rows, classes = len(operands["hidden"]), operands["kernel"].shape[1]
    tiles = -(-classes // extension.native.linear_tile_classes)
    per_row = jax.ShapeDtypeStruct((rows,), jnp.float32)
    results = {
        **dict.fromkeys(STATISTICS, per_row),
        "exponentials": jax.ShapeDtypeStruct((rows, classes), jnp.bfloat16) if stores else None,
        "offset": per_row,
        "partials": jax.ShapeDtypeStruct((tiles, 2 * rows), jnp.float32),
    }
    arrays = [operands["hidden"][None], *map(operands.get, ("kernel", "labels", "class_count"))]
    target = "jax_norms_linear_softmax_v1"
    return extension.call_target(target, arrays, results, temperature=temperature)


def _launch(temperature: float, operands: Arrays, types: Types) -> Arrays:
    def one(segment: int) -> Arrays:
        own = {name: x[segment % len(x)] for name, x in operands.items()}
        return _call(temperature, "exponentials" in types, own)

    segments = [one(segment) for segment in range(len(operands["hidden"]))]
    return {name: jnp.stack([results[name] for results in segments]) for name in types}


LINEAR_SOFTMAX = Kernel(
    "linear_softmax",
    operands=STUDENT.operands | dict.fromkeys(("labels", "class_count"), PER_TOKEN),
    results={"exponentials": (SEGMENTS, ROWS, CLASSES), **dict.fromkeys(_PER_ROW, PER_TOKEN)},
    whole=(WIDTH, CLASSES),
    reference=_reference,
    launch=_launch,
)


def _pays(options: LinearOptions, stores: bool, operands: Arrays) -> bool:
    softmax = options.softmax
    if softmax.softcap or softmax.label_smoothing or options.precision not in _PRECISIONS:
        return False
    (call,) = plans.custom_calls(functools.partial(_call, softmax.temperature, stores), operands)
    try:
        return call.plan(options.device).xla_reason is None
    except ValueError:  # The plan says which dtypes, shapes and GPUs it takes.
        return False


def cross_entropy_on_tensor_cores(
    options: LinearOptions, shard: ClassShard, operands: Arrays, wanted: Collection[str]
) -> Arrays | None:
    """A chunk's loss, `d_logits` and `row_factor`, or None to leave it to the general path."""
    stores, temperature = "d_logits" in wanted, shard.options.temperature
    labels = operands["labels"] - shard.start
    given = {"hidden": operands["hidden"], "kernel": operands["kernel"], "labels": labels}
    if shard.options.padded:
        given["class_count"] = jnp.full_like(labels, shard.count)
    if "bias" in operands or not _pays(options, stores, given):
        return None
    framed = {n: _FRAME.expand(x, LINEAR_SOFTMAX.operands[n]) for n, x in given.items()}
    names = [*_PER_ROW, *["exponentials"] * stores]
    found = bind(LINEAR_SOFTMAX, _FRAME, temperature, options.implementation, framed, names)
    found = {n: _FRAME.squeeze(x, LINEAR_SOFTMAX.results[n]) for n, x in found.items()}

    # Measured from the whole row's peak before the temperature, which then rounds only gaps.
    top = shard.peak(found["peak"]) if shard.across else found["peak"]
    below = {name: (found[name] - top) / temperature for name in ("peak", "picked", "offset")}
    rows = whole_rows(shard, operands, found | below, top / temperature)
    if not stores:
        return {"loss": rows["loss"]}

    factor, at_label = gradient_from(shard.options, rows, top / temperature)
    factor *= jnp.exp(below["offset"] + _offset_gap())
    factor = jnp.where(abs(factor) < _LEAST_FACTOR, _LEAST_FACTOR, factor)
    counts = only_where(operands.get("selected"), operands["d_loss"] != 0, False)
    entry = jnp.where(counts, at_label / factor, 0)
    column = jnp.where(in_range(labels, shard.count), labels, found["exponentials"].shape[1])
    place = found["exponentials"].at[jnp.arange(len(labels)), column]
    return {
        "loss": rows["loss"],
        "d_logits": place.set(entry.astype(jnp.bfloat16), mode="drop", unique_indices=True),
        "row_factor": jnp.where(counts, operands["d_loss"] * factor / temperature, 0),
    }
