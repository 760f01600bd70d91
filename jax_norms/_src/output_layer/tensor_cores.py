"""The tensor-core path: one kernel computes the logits' product together with their softmax.

That kernel never stores logits. It gives statistics of each row, from which the head computes its
outputs. For a gradient it also stores each row's exponentials, measured from an offset of its own.
Apart from the label's entry, the logits' gradient is usually those exponentials times one factor
for each row. So the two backward products read the exponentials as they are, and the factors
multiply their small operand or their result.

Two gradients have another form: that of the entropy, and that of label smoothing under a softcap.
For those the kernel stores gaps, and one more pass turns them into the gradient.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jax_norms._src.core.frame import ROWS
from jax_norms._src.core.kernel import Arrays
from jax_norms._src.core.op import present
from jax_norms._src.losses.softmax import only_where
from jax_norms._src.output_layer import linear_softmax
from jax_norms._src.output_layer.head import (
    SAVED_STATISTICS,
    STUDENT,
    Head,
    Layer,
    LinearOptions,
    RowGradient,
)
from jax_norms._src.output_layer.linear_softmax import BACKWARD, FORWARD, STATISTICS
from jax_norms._src.output_layer.path import ALIGNED_COLUMNS, Path

_LAYER_GRADIENTS = ("d_hidden", "d_kernel", "d_update", "d_bias")
# Under a softcap, gaps reach twice its size in nats, which must suit float16's range.
_LEAST_CAP_IN_NATS, _GREATEST_CAP_IN_NATS = 2.0**-10, 3e4
# A row's factor stays outside its exponentials only if it is this far from the ends of the range.
_LEAST_FACTOR, _GREATEST_FACTOR = 2.0**-80, 2.0**100
_PARTIAL_BYTES = 1 / 8  # For each logit, the statistics of the tiles take less than this.


def can_run(
    head: Head, options: LinearOptions, operands: Arrays, classes: int, copies: int = 1
) -> bool:
    """Returns whether the path can run the head on `copies` times these tokens, and is worth it.

    The answer depends neither on the chunks nor on the gradients that are wanted, so that all calls
    on the same inputs round alike.
    """
    softmax, hidden, labels = options.softmax, operands["hidden"], operands.get("labels")
    all_hidden = jax.ShapeDtypeStruct((copies * len(hidden), hidden.shape[1]), hidden.dtype)
    cap_in_nats = softmax.softcap / softmax.temperature if softmax.softcap else 1
    return bool(
        options.device
        and head.from_statistics
        and hidden.dtype == jnp.bfloat16
        and (labels is None or labels.size == len(hidden))
        and _LEAST_CAP_IN_NATS < cap_in_nats < _GREATEST_CAP_IN_NATS
        and not options.repeats_product
        and _is_precise_enough(options.precision, operands.get("bias"))
        and linear_softmax.is_worth_running(options.device, all_hidden, classes)
    )


def _is_precise_enough(precision: Any, bias: jax.Array | None) -> bool:
    """Returns whether the path is as exact as `precision` asks."""
    if not isinstance(precision, tuple):  # A named algorithm is left to XLA.
        return False
    # No pair of precisions changes a bfloat16 product. But a bias's gradient is a sum of bfloat16
    # terms here, which the highest precision rules out for a wider bias.
    return bias is None or bias.dtype.itemsize == 2 or jax.lax.Precision.HIGHEST not in precision


class TensorCores(Path):
    """Runs a head that needs only statistics of each row, in bfloat16 on Hopper."""

    def prepare(self, parameters: Arrays) -> Arrays:
        own = {"kernel_sums": parameters["kernel"].sum(1, jnp.float32)}
        if "bias" in parameters:
            own["bias"] = parameters["bias"].astype(jnp.float32)
        return parameters | own

    def can_save(self, operands: Arrays) -> bool:
        # What is saved has no room for an offset for each device's classes, nor for the peak of
        # each tile, which gaps would need.
        needs_more = self.shard.across or self._needs_gaps(operands)
        return not needs_more and self.options.saved_dtype == jnp.bfloat16

    def bytes_per_logit(self, operands: Arrays, has_gradient: bool, layer: Layer) -> float:
        return 2 if has_gradient else _PARTIAL_BYTES

    def run(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        head, shard = self.head, self.shard
        labels = operands.get("labels", jnp.full(len(operands["hidden"]), -1, jnp.int32)).reshape(
            -1
        )
        labels = (labels - shard.start).astype(jnp.int32)
        found = self._measure(operands, labels, wanted)
        found["top"] = shard.peak(found["peak"]) if shard.across else found["peak"]

        given = {n: x for n, x in operands.items() if n in head.operands or n in head.cotangents}
        statistics = {n: shard.frame.expand(found[n], (ROWS,)) for n in (*STATISTICS, "top")}
        assert head.from_statistics is not None
        results, gradient = head.from_statistics(
            shard, head.expand(shard.frame, given), statistics, wanted
        )
        results = head.squeeze(shard.frame, {n: x for n, x in results.items() if n in wanted})
        if "saved_logits" in wanted:
            results |= {f"saved_{name}": found[name] for name in SAVED_STATISTICS}
            results["saved_logits"] = found["exponentials"]
        if any(name in wanted for name in _LAYER_GRADIENTS):
            assert gradient is not None
            results |= self._gradients(operands, labels, found, gradient.flattened(), wanted)
        return results

    def finish(self, results: Arrays, wanted: Collection[str]) -> Arrays:
        results = dict(results)
        if (both := results.pop("d_kernel", None)) is not None:
            if "uniform_sums" in results:
                is_class = jnp.arange(both.shape[1], dtype=jnp.int32) < self.shard.count
                both -= jnp.where(is_class[None], results.pop("uniform_sums")[:, None], 0)
            rows = len(both) - ALIGNED_COLUMNS * ("d_bias" in wanted)
            split = rows - self.rank * ("d_update" in wanted)
            results |= {"d_kernel": both[:split], "d_update": both[split:rows], "d_bias": both[-1]}
        return results

    def _needs_gaps(self, operands: Arrays) -> bool:
        return self.head.needs_gaps(self.shard.options, operands)

    @property
    def _kernel_options(self) -> linear_softmax.Options:
        softmax = self.shard.options
        like_jax = getattr(softmax, "like_jax", False)
        transposed = STUDENT.kernel in self.options.transposed
        return linear_softmax.Options(softmax.softcap, softmax.temperature, like_jax, transposed)

    def _measure(self, operands: Arrays, labels: jax.Array, wanted: Collection[str]) -> Arrays:
        """Returns the statistics of this device's classes, and what the kernel stores."""
        if "saved_logits" in operands:
            saved = {name: operands[f"saved_{name}"] for name in SAVED_STATISTICS}
            unused = dict.fromkeys(STATISTICS, jnp.zeros_like(saved["peak"]))
            unused["argmax"] = jnp.zeros_like(labels)
            return unused | saved | {"exponentials": operands["saved_logits"]}
        options = self._kernel_options
        given = {n: operands[n] for n in STUDENT.operands if n in operands and n != "update"}
        given["labels"] = labels
        if self.shard.options.padded:
            given["class_count"] = jnp.full_like(labels, self.shard.count)
        if "saved_logits" in wanted:
            options = dataclasses.replace(options, spare_rows=self.tokens - len(labels))
        # Results that nothing reads are dropped later, together with the work for them.
        has_gaps = self._needs_gaps(operands)
        stored = ("gaps", "tile_peaks") if has_gaps else ("exponentials", "offset")
        implementation = self.shard.implementation
        return linear_softmax.apply(FORWARD, options, implementation, given, (*STATISTICS, *stored))

    def _logits_gradient(
        self, operands: Arrays, labels: jax.Array, found: Arrays, gradient: RowGradient
    ) -> tuple[jax.Array, jax.Array]:
        """Returns an array in the shape of the logits, and a multiplier for each of its rows.

        Their product is the logits' gradient, except for a `uniform` term without a softcap.
        `gradient.cotangent` includes the temperature, and is 0 in excluded rows.
        """
        options, counts = self._kernel_options, gradient.cotangent != 0
        at_label = gradient.at_label
        if options.softcap:
            at_label *= jnp.clip(1 - jnp.square(found["picked"] / options.softcap), 0, 1)
        entry, multiplier = gradient.cotangent * at_label, jnp.ones_like(at_label)
        if "gaps" in found:
            given = {"stored": found["gaps"], "tile_peaks": found["tile_peaks"]}
            options = dataclasses.replace(options, uniform=gradient.uniform)
        else:
            given = {"stored": found["exponentials"], "offset": found["offset"]}
            unit = linear_softmax.exponential_unit(options, found["offset"], found["top"])
            factor = gradient.factor * unit
            outside = gradient.cotangent * factor
            largest = jnp.maximum(abs(operands["hidden"]).max(1).astype(jnp.float32), 1)
            fits = jnp.minimum(abs(outside), abs(factor)) > _LEAST_FACTOR
            fits &= abs(outside) * largest < _GREATEST_FACTOR
            given["rewrites"] = counts & ~fits
            entry = jnp.where(fits, at_label / factor, entry)
            multiplier = jnp.where(fits, outside, multiplier)
        given |= {"labels": labels, "peak": found["top"], "at_label": only_where(counts, entry)}
        given |= present({n: getattr(gradient, n) for n in ("cotangent", "factor", "gap_factor")})
        implementation = self.shard.implementation
        results = linear_softmax.apply(BACKWARD, options, implementation, given, ["d_logits"])
        return results["d_logits"][: len(labels)], only_where(counts, multiplier)

    def _gradients(
        self,
        operands: Arrays,
        labels: jax.Array,
        found: Arrays,
        gradient: RowGradient,
        wanted: Collection[str],
    ) -> Arrays:
        """Returns `d_hidden` if it is wanted, and the terms that `finish` takes.

        The term `d_kernel` has the gradients of the kernel and the update, and then the bias's
        in each of some more rows. `uniform_sums` is what label smoothing subtracts from each
        class's column of it.
        """
        cotangent = gradient.cotangent / self.shard.options.temperature
        cotangent = only_where(operands.get("selected"), cotangent)
        gradient = gradient._replace(cotangent=cotangent)
        # Without a softcap, label smoothing adds a term of rank one, which needs no large product.
        has_rank_one = gradient.uniform != 0 and "gaps" not in found
        if not has_rank_one:
            gradient = gradient._replace(at_label=gradient.at_label - gradient.uniform)
        d_logits, multiplier = self._logits_gradient(operands, labels, found, gradient)
        uniform, multiplier = (gradient.uniform * cotangent)[:, None], multiplier[:, None]

        hidden, results = operands["hidden"], {}
        matmul = functools.partial(jnp.matmul, precision=self.options.precision)
        if "d_hidden" in wanted:
            product = matmul(d_logits, operands["kernel"].T, preferred_element_type=jnp.float32)
            d_hidden = multiplier * product
            if has_rank_one:
                d_hidden -= uniform * operands["kernel_sums"][None]
            results["d_hidden"] = d_hidden.astype(hidden.dtype)
        # A bias is the weight of an input of 1. As such it needs no other pass over the logits.
        ones = jnp.ones_like(hidden, shape=(len(hidden), ALIGNED_COLUMNS))
        columns = STUDENT.inputs_of(operands) | {"bias": ones}
        if parts := [x for name, x in columns.items() if f"d_{name}" in wanted]:
            inputs = jnp.concatenate(parts, 1).astype(jnp.float32)
            scaled = (multiplier * inputs).astype(hidden.dtype)
            is_final = self.narrow_gradient and "d_bias" not in wanted and not has_rank_one
            dtype = hidden.dtype if is_final else jnp.float32
            results["d_kernel"] = matmul(scaled.T, d_logits, preferred_element_type=dtype)
            if has_rank_one:
                results["uniform_sums"] = (uniform * inputs).sum(0)
        return results
